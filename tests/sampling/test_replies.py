"""Options, schemas and tools through the public API."""

import json
import re
import typing
from dataclasses import dataclass
from typing import Annotated, Literal

import jsonschema
import pytest
from support import real
from support.grammars import TEMPLATES, VOCABULARY_SIZE, add_tool_tokens
from support.models import tiny_model
from support.schemas import DIGIT, SCHEMAS, record, text

import pyengine

ADDRESS = record(**{"postal code": text(pattern=r"^\d{5}$"), "floor of the building": DIGIT})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    config = {"vocab_size": VOCABULARY_SIZE, "max_position_embeddings": 2048}
    return add_tool_tokens(tiny_model("llama", folder, **config))


@pytest.fixture(scope="module")
def model(folder):
    with pyengine.load(folder, threads=1) as model:
        yield model


@pytest.mark.parametrize("schema", [ADDRESS, record(size={"enum": ["s", 2, None]})])
def test_a_schema_holds_when_white_space_is_strongly_favoured(model, schema):
    spaces = {model.tokenize(space, add_special=False)[0]: 100 for space in " \n\t"}
    reply = model.chat("Where?", schema=schema, logit_bias=spaces, max_tokens=100)
    assert reply.finish_reason == "stop" and reply.parsed == json.loads(reply.text)
    jsonschema.validate(reply.parsed, schema)


def test_a_reply_that_is_cut_off_is_not_parsed(model):
    reply = model.chat("Where?", schema=ADDRESS, max_tokens=5)
    assert (reply.finish_reason, reply.parsed, len(reply.tokens)) == ("length", None, 5)


def test_forced_tokens_take_no_step_of_their_own_and_change_nothing(model, monkeypatch):
    from pyengine.sampling import Sampler

    sample, samples = Sampler.sample, []
    monkeypatch.setattr(Sampler, "sample", lambda *given: samples.append(1) or sample(*given))
    quick = model.chat("Where?", schema=ADDRESS, seed=1)
    assert len(samples) < len(quick.tokens) / 3
    one_by_one = model.chat("Where?", schema=ADDRESS, seed=1, logprobs=0, speculate=False)
    assert quick.tokens == one_by_one.tokens == [entry.token for entry in one_by_one.logprobs]


def test_a_value_that_fails_its_check_is_never_returned(model):
    twins = {"items": {"enum": [1]}, "prefixItems": [{"const": 1}], "uniqueItems": True}
    schema = record(pair={"type": "array", "minItems": 2, "maxItems": 2, **twins})
    with pytest.raises(pyengine.InvalidReplyError, match=r"'uniqueItems' at \$\.pair") as failure:
        model.chat("Which?", schema=schema)
    assert failure.value.text == '{"pair": [1, 1]}'
    with pytest.raises(pyengine.InvalidReplyError, match="call of f"):
        model.chat("Which?", tools=[{"name": "f", "parameters": schema}], tool_choice="f")


def test_patterns_and_choices_give_their_text(model):
    assert model.generate("Is it?", schema=["yes", "no"]).parsed in ("yes", "no")
    assert re.fullmatch(r"\d{5}", model.chat("Where?", schema=re.compile(r"\d{5}")).parsed)


def test_a_list_of_dataclasses_is_a_schema(model):
    @dataclass
    class Lamp:
        on: Literal[True]

    never_empty = dict.fromkeys(model.tokenize("]", add_special=False), -50)
    brief = dict.fromkeys(model.tokenize(",", add_special=False), -100)
    reply = model.chat("Which?", schema=list[Lamp], logit_bias=never_empty | brief, seed=0)
    assert reply.parsed == [Lamp(True)]


@pytest.mark.parametrize(
    ("schema", "values"),
    [
        (typing.Tuple[bool], [(True,), (False,)]),  # noqa: UP006
        (Literal["a", 2], ["a", 2]),
        (bool | None, [True, False, None]),
    ],
)
def test_a_type_is_a_schema_in_any_spelling(model, schema, values):
    reply = model.chat("Hi", schema=schema)
    assert reply.finish_reason == "stop" and reply.parsed in values


def test_a_stop_string_matches_an_end_token_that_is_ignored(model):
    options = {"ignore_eos": True, "logit_bias": {2: 100}, "max_tokens": 3}
    reply = model.generate([5], stop="<|im_end|>", **options)
    assert (reply.tokens, reply.text, reply.finish_reason) == ([2], "", "stop")
    assert model.generate([5], **options).text == ""


def test_a_schema_applies_after_the_reasoning(tmp_path):
    folder = add_tool_tokens(tiny_model("llama", tmp_path, vocab_size=320), ["</think>"])
    source = TEMPLATES["hermes"] + "{{ '<think>' }}"
    with pyengine.load(folder, chat_template=source, threads=1) as model:
        # Once the first is written, the penalty takes its bias away and the second has its turn.
        thought, closer = model.tokenize("H</think>", add_special=False)
        script = {"logit_bias": {thought: 200, closer: 100}, "repeat_penalty": 100}
        reply = model.chat("So?", schema=DIGIT, **script)
    assert reply.reasoning == "H" and reply.parsed in range(10)


def dim(room: Literal["hall", "den"], level: Annotated[int, {"minimum": 1, "maximum": 5}]):
    """Dim a light."""


@pytest.mark.parametrize("family", TEMPLATES)
def test_a_call_and_its_result_make_a_round_trip(family, folder):
    messages = [{"role": "user", "content": "Too bright."}]
    options = {"tools": [dim], "tool_choice": "dim", "seed": 0}
    with pyengine.load(folder, chat_template=TEMPLATES[family], threads=1) as model:
        stream = model.chat_stream(messages, **options)
        assert "".join(stream) == ""
        reply = stream.reply
        [call] = reply.tool_calls
        assert (reply.finish_reason, call.name) == ("tool_calls", "dim")
        assert call.arguments["room"] in ("hall", "den") and 1 <= call.arguments["level"] <= 5
        assert model.chat(messages, **options).tool_calls[0].arguments == call.arguments

        messages += [reply.message, {"role": "tool", "tool_call_id": call.id, "content": "Dimmed!"}]
        prompt = model.detokenize(model.render(messages, tools=[dim]))
        asked, answered = prompt.split("Too bright.")[1].split("Dimmed!")[0], "Dimmed!" in prompt
        assert answered and "dim" in asked and call.arguments["room"] in asked
        answer = model.chat(messages, tools=[dim], tool_choice="none", max_tokens=8, seed=0)
        assert not answer.tool_calls and answer.usage.cached_tokens > 0


# Llama 3 makes one call, and the generic form drops the repeats that this counts.
@pytest.mark.parametrize("family", [n for n in TEMPLATES if not n.startswith(("llama", "generic"))])
def test_whole_calls_survive_a_later_one_that_is_cut_off(family, folder):
    with pyengine.load(folder, chat_template=TEMPLATES[family], threads=1) as model:
        never_ending = dict.fromkeys([0, 2, *model.tokenize("]", add_special=False)], -100)
        options = {"tools": [dim], "tool_choice": "required", "logit_bias": never_ending}
        reply = model.chat("Dark!", **options, seed=0, max_tokens=250)
        begun = model.detokenize(reply.tokens).count("dim")
    assert (reply.finish_reason, reply.text) == ("length", "")
    assert len(reply.tool_calls) in (begun - 1, begun) and begun >= 3
    assert all(1 <= call.arguments["level"] <= 5 for call in reply.tool_calls)


@pytest.mark.oracle
def test_a_real_model_satisfies_every_schema():
    assert len(SCHEMAS) > 50
    options = {"temperature": 1, "top_k": 0, "top_p": 1, "max_tokens": 60}
    finished = 0
    with pyengine.load(real.gguf_file("smollm2-135m", "Q8_0")) as model:
        for index, schema in enumerate(SCHEMAS.values()):
            # Where a schema sets no bound, the model may ramble; it gets a few tries.
            for seed in range(index, 400, 100):
                reply = model.chat(
                    "Make up a short JSON value.", schema=schema, seed=seed, **options
                )
                if reply.finish_reason == "stop":
                    checker = jsonschema.FormatChecker()
                    jsonschema.validate(json.loads(reply.text), schema, format_checker=checker)
                    finished += 1
                    break
    assert finished > 50


@pytest.mark.parametrize("name", [None, "model.gguf", "model.safetensors"])
def test_suppressed_tokens_are_never_written(name, tmp_path):
    source = tiny_model("llama", tmp_path / "source")
    (source / "generation_config.json").write_text('{"suppress_tokens": [70, 71, -1, 9999999999]}')
    if name:
        source = pyengine.convert(source, tmp_path / "out" / name)
    with pyengine.load(source, threads=1) as model:
        reply = model.generate([5], logit_bias={70: 300, 71: 200, 72: 100}, max_tokens=3)
        assert reply.tokens == [72] * 3
        with pytest.raises(pyengine.Error, match="suppress_tokens"):
            model.generate([5], schema=[model.detokenize([72, 70])])


@pytest.mark.parametrize("stated", [7, "ab", [1.5], [[1]]])
def test_suppress_tokens_that_are_no_ids_are_logged(stated, tmp_path, caplog):
    source = tiny_model("llama", tmp_path)
    (source / "generation_config.json").write_text(json.dumps({"suppress_tokens": stated}))
    pyengine.load(source, threads=1).close()
    assert "suppress_tokens" in caplog.text
