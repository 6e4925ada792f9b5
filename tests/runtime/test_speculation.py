import json
import shutil

import pytest
from support.runtime import (
    EXACT,
    afresh,
    fix_costs,
    load,
    outcome,
    random_tokens,
    record_steps,
    script,
)

from pyengine.runtime.speculation import MOST_DRAFTED, NgramDrafter, Speculator, StepCosts


def costs_of(slope):
    """What a machine on which each further row costs `slope` has taught."""
    costs = StepCosts()
    for rows in [*range(2, 9)] * 40:
        costs.record(1, 0.002)
        costs.record(rows, 0.002 * (1 + slope * (rows - 1)))
    return costs


def drafted(prompt, reply, costs):
    """How long the draft is before each token of `reply`."""
    speculator = Speculator([NgramDrafter(prompt)], costs, replays=False)
    return [len(speculator.draft(prompt + reply[:end], 1, 99)) for end in range(1, len(reply))]


@pytest.mark.parametrize("slope", [0.05, 0.5, 1.0])
def test_costs_are_learned(slope):
    assert costs_of(slope).ratios[1:9] == pytest.approx([1 + slope * n for n in range(8)], 0.01)


def test_one_slow_step_hardly_changes_the_costs():
    costs = costs_of(0.1)
    for rows, seconds in [(0, 1), (1, 0.002), (4, 0.5), (1, 0.002)]:
        costs.record(rows, seconds)
    assert costs.ratios[4] < 1.2 * 1.3


def test_quoting_gets_long_drafts_unless_rows_are_dear():
    prompt = list(range(200))
    assert set(drafted(prompt, prompt[50:150], costs_of(0.1))[20:]) == {MOST_DRAFTED}
    assert set(drafted(prompt, prompt[50:150], costs_of(1.0))) == {0}


def test_matches_that_mislead_are_given_up():
    lengths = drafted(random_tokens(600), random_tokens(400, 1), costs_of(0.05))
    assert any(lengths[:20])
    assert sum(lengths[100:]) < 15


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([1, 2, 3, 4, 9, 3, 5, 8, 2, 3], [4, 9, 3]),  # the longest match
        ([1, 5, 1, 6, 7, 8, 1], [6, 7, 8]),  # of those, the latest
        ([9, 1, 2, 1, 2], [1, 2, 1]),  # a loop
    ],
)
def test_the_draft_is_what_followed_the_match(tokens, expected):
    drafter = NgramDrafter(tokens[:1])
    assert drafter.chances(tokens)
    assert drafter.draft(tokens, 3) == expected


def test_an_edit_takes_few_steps_and_has_the_same_logprobs(each_kind, monkeypatch):
    fix_costs(monkeypatch)
    prompt = random_tokens(200)
    edited = prompt[:60] + random_tokens(3, 1) + prompt[65:]
    script(monkeypatch, edited)
    options = EXACT | {"max_tokens": len(edited)}
    with load(each_kind) as model:
        steps = record_steps(monkeypatch)
        expected = afresh(model, prompt, **options)
        assert steps[2:] == [[1]] * (len(edited) - 1)
        steps.clear()
        assert outcome(model.generate(prompt, **options)) == expected
    assert len(steps) < len(edited) / 4


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_model_that_drafts_for_itself_is_always_right(each_kind, temperature, monkeypatch):
    fix_costs(monkeypatch)
    monkeypatch.setattr(NgramDrafter, "chances", lambda self, tokens: ())
    options = EXACT | {"max_tokens": 100, "temperature": temperature}
    with load(each_kind, draft=each_kind) as model:
        prompt = random_tokens(200)
        for _ in range(2):
            reply = model.generate(prompt, **options)
            assert outcome(reply) == afresh(model, prompt, **options)
            assert reply.timings.accepted_tokens == reply.timings.drafted_tokens > 60
            prompt += reply.tokens


def test_a_draft_model_that_is_always_wrong_falls_out_of_use(folders, monkeypatch):
    fix_costs(monkeypatch)
    monkeypatch.setattr(NgramDrafter, "chances", lambda self, tokens: ())
    with load(folders(), draft=folders(seed=1)) as model:
        reply = model.generate("a", max_tokens=400, seed=0, ignore_eos=True)
    assert 0 < reply.timings.drafted_tokens < 300


def test_a_draft_model_with_another_vocabulary_is_refused(folders, tmp_path):
    with pytest.raises(ValueError, match=r"draft.*320 tokens, against 288"):
        load(folders(), draft=folders(vocab_size=320))
    other = shutil.copytree(folders(), tmp_path / "other")
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary.update({text: 290 - token for text, token in vocabulary.items() if token > 2})
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(ValueError, match="draft must have the model's vocabulary"):
        load(folders(), draft=other)
