import dataclasses
import json
import logging
import shutil
from functools import partial

import numpy as np
import pytest
from support import real
from support.containers import read_hub
from support.models import tiny_model, write_safetensors
from support.runtime import EXACT, afresh, in_child, load, outcome, random_tokens, script

import pyengine


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_model("llama", tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def model(folder):
    with load(folder) as model:
        yield model


def test_every_exported_name_exists():
    assert [name for name in pyengine.__all__ if not hasattr(pyengine, name)] == []
    assert not hasattr(pyengine, "lode")


def test_info_is_plain_data_that_inspect_gives_too(folder, model):
    info = dataclasses.asdict(model.info)
    assert json.loads(json.dumps(info)) == info
    assert (info["architecture"], info["layers"], info["context_length"]) == ("llama", 2, 1024)
    assert pyengine.inspect(folder, threads=1) == model.info
    with load(folder, quantize="Q4_0") as small:
        assert pyengine.inspect(folder, threads=1, quantize="Q4_0") == small.info
    assert small.info.memory.weights < model.info.memory.weights / 2


def test_loading_logs_the_tensors_size_and_time(folder, caplog):
    with caplog.at_level(logging.INFO, "pyengine"):
        load(folder).close()
    assert "21 tensors" in caplog.text
    assert " MB, in " in caplog.text


@pytest.mark.parametrize(
    "setting",
    [
        {"threads": 0}, {"threads": "2"}, {"threads": 10**6}, {"context_length": 0},
        {"context_length": 2000}, {"kv_type": "Q3"}, {"quantize": "Q9"}, {"memory_limit": "much"},
        {"chat_template": "chatml"}, {"eos": "two words"}, {"thread": 1},
    ],
)  # fmt: skip
def test_a_bad_setting_is_named(folder, setting):
    with pytest.raises((TypeError, ValueError), match=next(iter(setting))):
        load(folder, **setting)


def test_chat_is_generate_on_the_rendered_messages(model):
    reply = model.chat("Hi", **EXACT)
    ids = model.render([{"role": "user", "content": "Hi"}])
    assert model.detokenize(ids, special=True).endswith("Hi<|im_end|>\n<|im_start|>assistant\n")
    assert outcome(reply) == afresh(model, ids, **EXACT)
    assert str(reply) == reply.text == model.detokenize(reply.tokens)
    assert reply.message == {"role": "assistant", "content": reply.text}
    assert reply.usage.prompt_tokens == len(ids)
    assert reply.timings.first_token_seconds > reply.timings.prefill_seconds > 0


def test_greedy_tokens_and_logprobs_follow_the_logits(model):
    prompt = random_tokens(140)
    reply = model.generate(prompt, **EXACT, temperature=0)
    logits = model.logits(prompt + reply.tokens)
    assert (logits.shape, logits.dtype) == ((148, 288), np.float32)
    rows = logits[139:-1].astype(np.float64)
    assert rows.argmax(axis=1).tolist() == reply.tokens
    expected = rows.max(axis=1) - np.log(np.exp(rows).sum(axis=1))
    assert [each.logprob for each in reply.logprobs] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("count", [0, 1, 5])
def test_max_tokens_is_exact(model, count):
    reply = model.generate("a", max_tokens=count, ignore_eos=True)
    assert len(reply.tokens) == reply.usage.completion_tokens == count
    assert reply.finish_reason == "length"


def test_a_reply_runs_to_the_end_of_the_context(model):
    reply = model.generate(random_tokens(1020), max_tokens=99, ignore_eos=True)
    assert (len(reply.tokens), reply.finish_reason) == (4, "length")


@pytest.mark.parametrize(("eos", "text"), [(None, "abc"), ("b", "a"), (["x", "c"], "ab")])
def test_an_end_token_ends_the_reply_unprinted(folder, monkeypatch, eos, text):
    with load(folder, eos=eos) as model:
        script(monkeypatch, [*model.tokenize("abc"), 2])
        reply = model.chat("Hi")
    assert (reply.text, len(reply.tokens), reply.finish_reason) == (text, len(text), "stop")


def test_reasoning_is_kept_apart_and_counted(folder, monkeypatch):
    with load(folder, chat_template="{{ messages[0].content }}<think>") as model:
        script(monkeypatch, [*model.tokenize("xyz</think>Yes"), 2])
        stream = model.chat_stream("Hi")
        assert "".join(stream) == "Yes"
    assert stream.reply.reasoning == stream.reply.message["reasoning_content"] == "xyz"
    assert 3 <= stream.reply.usage.reasoning_tokens < stream.reply.usage.completion_tokens


def test_a_tool_call_is_streamed_and_goes_back_into_the_history(model):
    def switch(on: bool):
        """Switch the lamp."""

    options = {"tools": [switch], "tool_choice": "required", "parallel_tool_calls": False}
    stream = model.chat_stream("Light!", **options, seed=0)
    calls = [call for delta in stream.deltas for call in delta.tool_calls]
    assert [(call.name, list(call.arguments)) for call in calls] == [("switch", ["on"])]
    assert (stream.reply.tool_calls, stream.reply.finish_reason) == (calls, "tool_calls")
    history = [{"role": "user", "content": "Light!"}, stream.reply.message]
    assert '"on"' in model.detokenize(model.render(history, add_generation_prompt=False))


def test_a_value_that_is_cut_off_is_not_parsed(model):
    reply = model.generate("a", schema={"const": [1, 2, 3]}, max_tokens=2)
    assert (len(reply.tokens), reply.finish_reason, reply.parsed) == (2, "length", None)
    assert model.generate("a", schema={"const": [1, 2, 3]}).parsed == [1, 2, 3]


@pytest.mark.parametrize(
    "option",
    [
        {"temperature": -1}, {"temperature": float("nan")}, {"top_p": 1.1}, {"max_token": 1},
        {"overflow": "trim"}, {"logit_bias": {288: 1}},
    ],
)  # fmt: skip
def test_a_bad_option_is_named_when_the_stream_is_made(model, option):
    with pytest.raises((TypeError, ValueError), match=next(iter(option))):
        model.generate_stream("a", **option)


def test_extreme_top_k(model):
    def tokens(**options):
        return model.generate("a", **EXACT, **options).tokens

    assert tokens(top_k=10**6) == tokens(top_k=0) != tokens(temperature=0)
    assert tokens(top_k=1, top_p=0.5) == tokens(temperature=0)


def test_a_repeat_penalty_changes_what_is_sampled(model):
    favoured = {"logit_bias": {70: 30.0}, "temperature": 0, "max_tokens": 5, "ignore_eos": True}
    assert model.generate("a", **favoured).tokens == [70] * 5
    assert model.generate("a", **favoured, repeat_penalty=100).tokens.count(70) == 1


@pytest.mark.parametrize("token", [-1, 288, 2**40])
@pytest.mark.parametrize("call", ["generate", "generate_stream", "detokenize", "logits"])
def test_an_id_outside_the_vocabulary_is_named(model, call, token):
    with pytest.raises(ValueError, match=f"id {token} "):
        getattr(model, call)([5, token, 6])


@pytest.mark.parametrize("prompt", [None, b"bytes", [1.5], [{"role": "user", "content": "Hi"}]])
def test_a_prompt_is_text_or_ids(model, prompt):
    with pytest.raises(TypeError, match="str or token ids"):
        model.generate(prompt)


def test_a_batch_is_not_one_string(model):
    assert model.chat_batch([]) == []
    with pytest.raises(TypeError, match="list"):
        model.generate_batch("abc")


@pytest.mark.parametrize("call", ["chat_batch", "generate_batch"])
def test_a_batch_says_which_item_is_at_fault(model, call):
    with pytest.raises(pyengine.ContextOverflowError, match="item 2 of the batch"):
        getattr(model, call)(["a", "b", "c " * model.info.context_length, "d"])


def test_an_empty_prompt_starts_from_bos(model):
    assert afresh(model, [0], **EXACT) == outcome(model.generate("", **EXACT))


def test_an_empty_prompt_without_bos_is_an_error(tmp_path):
    folder = tiny_model("llama", tmp_path, bos_token_id=None)
    (folder / "tokenizer_config.json").write_text("{}")
    with load(folder) as model, pytest.raises(ValueError, match="no BOS"):
        model.generate("")


@pytest.mark.parametrize(("length", "call"), [(1024, "generate"), (1025, "logits")])
def test_too_long_an_input_is_refused_with_both_numbers(model, length, call):
    with pytest.raises(pyengine.ContextOverflowError, match=f"{length} tokens.*holds 1024"):
        getattr(model, call)([5] * length)


@pytest.mark.parametrize("call", ["chat", "generate", "logits", "score", "embed"])
def test_a_hopeless_text_is_refused_before_it_is_all_tokenized(model, call):
    with pytest.raises(pyengine.ContextOverflowError, match=r"more than \d+ tokens.*holds 1024"):
        getattr(model, call)("a b\n" * 1_000_000)


def test_a_seed_repeats_in_any_process_and_no_seed_does_not(folder, model):
    program = """
        import sys, pyengine
        model = pyengine.load(sys.argv[1], threads=2)
        for seed in (None, 0):
            print(model.generate("a", max_tokens=30, ignore_eos=True, seed=seed).tokens)
    """
    fresh, seeded = zip(*(in_child(program, folder).splitlines() for _ in range(5)), strict=True)
    assert len(set(fresh)) == 5
    assert set(seeded) == {str(model.generate("a", max_tokens=30, ignore_eos=True, seed=0).tokens)}


def test_seed_0_repeats_after_and_beside_other_requests(model):
    options = {"max_tokens": 30, "ignore_eos": True, "seed": 0}
    first = model.generate("a", **options).tokens
    model.generate("ab", max_tokens=5)
    beside = model.generate_batch(["b", "a", "c"], **options)[1].tokens
    assert first == beside == model.generate("a", **options).tokens
    assert first != model.generate("a", **options | {"seed": 1}).tokens


def test_a_broken_template_spoils_only_chat(folder):
    with load(folder, chat_template="{{ oops") as model:
        assert len(model.generate("a", **EXACT).tokens) == 8
        with pytest.raises(ValueError, match="syntax error"):
            model.chat_stream("a")


def test_weights_that_are_not_finite_are_an_error(folder):
    with pyengine.open_checkpoint(folder) as checkpoint:
        damaged = checkpoint.with_state_dict({"model.norm.weight": np.full(64, np.nan, "float32")})
        with load(damaged) as model:
            for call in (model.generate, model.logits, model.embed):
                with pytest.raises(pyengine.ModelFileError, match="not finite"):
                    call("a")
        assert checkpoint.tensors["model.norm.weight"].numpy().shape == (64,)


@pytest.mark.parametrize("kept", [100, 10**9], ids=["cut", "overwritten"])
def test_a_file_that_changes_between_two_calls_is_an_error(folder, tmp_path, kept):
    program = """
        import pathlib, sys, pyengine
        path = pathlib.Path(sys.argv[1])
        model = pyengine.load(path.parent, threads=1)
        model.generate("a", max_tokens=1)
        path.write_bytes(path.read_bytes()[::-1][: int(sys.argv[2])])
        for call in (model.generate, model.logits, model.score, model.embed):
            try:
                call("abc")
            except pyengine.ModelFileError as error:
                print(error)
    """
    path = shutil.copytree(folder, tmp_path / "copy") / "model.safetensors"
    assert in_child(program, path, kept).count("truncated or overwritten") == 4


def test_a_saved_model_gives_the_same_reply(model, tmp_path):
    with load(model.save(tmp_path / "model.gguf")) as saved:
        assert saved.chat("Hi", **EXACT).tokens == model.chat("Hi", **EXACT).tokens


def test_a_profile_covers_the_steps_since_the_last(model):
    model.generate("a", max_tokens=3)
    phases = model.profile()
    assert sum(phase.seconds for phase in phases) > 0
    assert 0 < sum(phase.weight_bytes for phase in phases) < model.info.memory.weights
    assert sum(phase.seconds for phase in model.profile()) == 0


@pytest.mark.parametrize(
    "call", ["chat", "chat_stream", "generate", "tokenize", "render", "logits", "score", "embed"]
)
def test_any_call_after_close_says_so(folder, call):
    model = load(folder)
    model.close()
    model.close()
    with pytest.raises(ValueError, match="closed"):
        getattr(model, call)("a")


@pytest.mark.oracle
def test_a_real_chat_equals_transformers():
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    source = real.hub_folder("smollm2-135m")
    chat = [
        {"role": "user", "content": "Repeat this: The quick brown fox jumps over the lazy dog."}
    ]
    inputs = AutoTokenizer.from_pretrained(source).apply_chat_template(
        chat, add_generation_prompt=True, return_tensors="pt", return_dict=True
    )
    oracle = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    tokens = oracle.generate(**inputs, do_sample=False, max_new_tokens=24)[0].tolist()
    with load(real.gguf_file("smollm2-135m", "F16")) as model:
        reply = model.chat(chat, temperature=0, max_tokens=24)
        ends = [2] if reply.finish_reason == "stop" else []
        assert model.render(chat) + reply.tokens + ends == tokens


def test_a_tokenizer_with_more_words_than_the_model_is_refused(folder, tmp_path):
    with pytest.raises(pyengine.ModelFileError, match=r"has \d+ tokens, but .* rows for 128"):
        load(tiny_model("llama", tmp_path, vocab_size=128), tokenizer=folder)


def test_texts_may_come_from_a_generator_and_hopeless_ones_are_refused(model):
    assert np.array_equal(model.embed(text for text in "ab"), model.embed(["a", "b"]))
    with pytest.raises(pyengine.ContextOverflowError, match="more than"):
        model.classify("word " * 100_000, ["yes", "no"])


@pytest.mark.parametrize("one", ["Hi", {"role": "user", "content": "Hi"}])
def test_a_batch_refuses_a_single_item(model, one):
    for batch in model.chat_batch, model.generate_batch:
        with pytest.raises(TypeError, match=f"not one {type(one).__name__}"):
            batch(one)


def test_score_wants_a_loaded_model_to_compare_with(model, folder):
    with pytest.raises(TypeError, match="against must be a model"):
        model.score([1, 2, 3], against=str(folder))


def test_an_empty_tokenizer_path_is_not_ignored(folder, tmp_path):
    with pytest.raises(ValueError, match="empty"):
        load(folder, tokenizer="")
    with pytest.raises(ValueError, match="empty"):
        pyengine.convert(folder, tmp_path / "out.gguf", tokenizer="")


@pytest.mark.parametrize(
    ("keyword", "ours"),
    [
        ("model_path", "source"),
        ("n_ctx", "context_length"),
        ("n_threads", "use threads"),
        ("n_gpu_layers", "leave it out"),
        ("lora_path", r"lora=\(path"),
        ("context_len", "did you mean 'context_length'"),
    ],
)
@pytest.mark.parametrize("call", [pyengine.load, pyengine.inspect])
def test_another_librarys_keyword_is_answered_with_ours(call, keyword, ours):
    with pytest.raises(TypeError, match=f"{keyword}.*{ours}"):
        call(**{keyword: 1})


def test_verify_says_when_the_file_has_changed(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    with load(copy) as model:
        model.verify()
        with (copy / "model.safetensors").open("ab") as file:
            file.write(b"more")
        with pytest.raises(pyengine.ModelFileError, match="overwritten"):
            model.verify()


def test_stop_strings_have_a_limit(model):
    model.generate("a", max_tokens=1, stop=["x" * 1000] * 64)
    for stop in (["x"] * 65, "x" * 1001):
        with pytest.raises(ValueError, match=r"up to 64, each of 1 to 1000"):
            model.generate("a", stop=stop)


def test_a_started_message_is_continued_but_not_into_a_schema(model):
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well,"}]
    prompt = model.render(chat, continue_final_message=True)
    assert model.detokenize(prompt, special=True).endswith("assistant\nWell,")
    reply = model.chat(chat, continue_final_message=True, **EXACT)
    assert outcome(reply) == afresh(model, prompt, **EXACT)
    with pytest.raises(ValueError, match="cannot go with schema"):
        model.chat(chat, continue_final_message=True, schema=["yes"])


def test_a_model_with_no_head_embeds_and_says_why_it_cannot_predict(model, folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    tensors = read_hub(copy)[1]
    del tensors["lm_head.weight"]
    write_safetensors(
        copy / "model.safetensors", {k.removeprefix("model."): v for k, v in tensors.items()}
    )
    with load(copy) as headless:
        assert np.array_equal(headless.embed("A text"), model.embed("A text"))
        calls = ["chat", "chat_stream", "generate", "logits", "score", "score_job"]
        for call in [
            *(getattr(headless, name) for name in calls),
            partial(headless.classify, labels=["a", "b"]),
        ]:
            with pytest.raises(pyengine.UnsupportedModelError, match="only `embed` works"):
                call("A text")
    with pytest.raises(pyengine.UnsupportedModelError, match="head"):
        load(folder, draft=copy)


def test_a_reply_or_a_call_that_fails_its_check_shows_its_text(model):
    never = {"type": "string", "pattern": r"^a\bb$"}  # a grammar knows no word boundary
    with pytest.raises(pyengine.InvalidReplyError, match="pattern") as raised:
        model.chat("Hi", schema=never)
    assert json.loads(raised.value.text) == "ab"
    parameters = {"type": "object", "properties": {"ids": never}, "required": ["ids"]}
    tool = {"type": "function", "function": {"name": "pick", "parameters": parameters}}
    with pytest.raises(pyengine.InvalidReplyError, match="pattern") as raised:
        model.chat("Hi", tools=[tool], tool_choice="pick", parallel_tool_calls=False)
    assert "pick" in raised.value.text
