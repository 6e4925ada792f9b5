import pytest
from support.runtime import (
    EXACT,
    afresh,
    held,
    layout_of,
    load,
    outcome,
    page_bytes_of,
    random_tokens,
    record_steps,
)

from pyengine.runtime.loading import start


def say(role, text):
    return {"role": role, "content": text}


def test_interleaved_conversations_each_resume_from_their_last_turn(each_kind):
    chats = [[say("system", f"{name} speaks here. " * 9)] for name in ("Ann", "Bob", "Cy")]
    with load(each_kind) as model:
        for turn in range(3):
            for chat in chats:
                before = len(model.render(chat[:-1], add_generation_prompt=False)) if turn else 0
                chat.append(say("user", f"Question {turn}, and a few more words?"))
                reply = model.chat(chat, **EXACT)
                assert outcome(reply) == afresh(model, chat, **EXACT)
                assert before - 1 <= reply.usage.cached_tokens < reply.usage.prompt_tokens
                chat.append(say("assistant", "An answer that the caller wrote."))


def test_a_new_chat_resumes_after_the_system_message(each_kind):
    system = say("system", "Be brief. " * 30)
    with load(each_kind) as model:
        model.chat([system, say("user", "first " * 100)], **EXACT)
        chat = [system, say("user", "Another")]
        reply = model.chat(chat, **EXACT)
        assert outcome(reply) == afresh(model, chat, **EXACT)
        assert (
            reply.usage.cached_tokens
            >= len(model.render([system], add_generation_prompt=False)) - 1
        )


def test_questions_on_a_document_pay_for_it_once(each_kind):
    document = random_tokens(700)
    with load(each_kind) as model:
        prompts = [document + random_tokens(20, seed) for seed in (1, 2, 3)]
        replies = [model.generate(prompt, **EXACT) for prompt in prompts]
        assert list(map(outcome, replies)) == [afresh(model, each, **EXACT) for each in prompts]
    first, second, third = (reply.usage.cached_tokens for reply in replies)
    assert (first, third) == (0, 700)
    assert second >= 640


def test_calls_that_arrive_together_compute_their_common_start_once(each_kind, monkeypatch):
    prompts = [random_tokens(300) + random_tokens(10, seed) for seed in range(1, 5)]
    options = EXACT | {"max_tokens": 1}
    with load(each_kind) as model:
        expected = [afresh(model, prompt, **options) for prompt in prompts]
        steps = record_steps(monkeypatch)
        assert list(map(outcome, model.generate_batch(prompts, **options))) == expected
    assert sum(map(sum, steps)) == 300 + 4 * 10


def test_cache_false_neither_reuses_nor_keeps(model):
    prompt = random_tokens(100)
    model.generate(prompt, max_tokens=2, cache=False)
    assert held(model) == 0
    assert model.generate(prompt, max_tokens=2).usage.cached_tokens == 0
    assert model.generate(prompt, max_tokens=2, cache=False).usage.cached_tokens == 0
    assert model.generate(prompt, max_tokens=2).usage.cached_tokens == 99


@pytest.mark.parametrize(("pages", "kept"), [(0, [2]), (2, [1, 2]), (4, [0, 1, 2])])
def test_the_latest_prompt_is_kept_and_others_within_the_budget(folders, monkeypatch, pages, kept):
    with load(folders()) as model:
        page_bytes = page_bytes_of(model)
    monkeypatch.setattr(start, "PREFIX_BUDGET", pages * page_bytes)
    prompts = [[first, *random_tokens(99)] for first in (10, 11, 12)]
    with load(folders()) as model:
        for prompt in prompts:
            model.generate(prompt, max_tokens=1)
        assert held(model) == (pages + 2) * page_bytes
        replies = model.generate_batch(prompts, max_tokens=1)
    assert [index for index, reply in enumerate(replies) if reply.usage.cached_tokens] == kept


def test_windowed_layers_hold_only_their_window(folders):
    with load(folders("gemma3")) as model:
        sizes = {kind.window: size for kind, size in layout_of(model).block_bytes.items()}
        model.generate([5], max_tokens=1000, ignore_eos=True, speculate=False)
        assert held(model) <= 16 * sizes[0] + 3 * sizes[24]
