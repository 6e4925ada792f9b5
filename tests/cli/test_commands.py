"""Each command's result, against the Python API's, and each kind of mistake."""

import dataclasses
import io
import json
import math
import re
import shlex
import signal
import socket
from contextlib import nullcontext

import pytest
from support.models import tiny_model
from tokenizers import Tokenizer
from tokenizers.processors import TemplateProcessing

import pyengine
from pyengine.cli import parsing, terminal
from pyengine.cli.chat import Chat
from pyengine.cli.commands import COMMANDS

SHORT = ["--threads", 1, "--seed", 1, "--max-tokens", 12]
TEXT = "The sky is blue because the air scatters light.\nSunsets are red.\n" * 3


def figures(out):
    return {name: float(value) for name, value in map(str.split, out.splitlines())}


def test_run_prints_the_reply_and_keeps_statistics_apart(command, model):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why so?"}]
    reply = model.chat(messages, seed=1, max_tokens=12, top_k=5)
    status, out, err = command("run", "--system", "Be brief.", *SHORT, "--top-k", 5, "Why", "so?")
    assert (status, out) == (0, reply.text + "\n")
    assert re.fullmatch(rf"prompt: {reply.usage.prompt_tokens} tokens.*reply: 12 tokens.*\n", err)


def test_every_eos_flag_counts(command, model):
    first = model.generate("Once", seed=1, max_tokens=1).tokens[0]
    assert (
        "reply: 0 tokens" in command("run", "--raw", *SHORT, "--eos", first, "--eos", 0, "Once")[2]
    )


def test_a_dash_names_the_pipe_and_is_no_part_of_the_prompt(command, monkeypatch):
    expected = command("run", "-q", *SHORT, "Once")
    monkeypatch.setattr("sys.stdin", io.StringIO())
    monkeypatch.setattr("pyengine.cli.values.read_text", {"-": "Once\n"}.get)
    assert command("run", "-q", *SHORT, "-") == expected


def test_raw_skips_the_template(command, model):
    reply = model.generate("Once", seed=1, max_tokens=12)
    assert command("run", "--raw", "-q", *SHORT, "Once") == (0, reply.text + "\n", "")


@pytest.mark.parametrize(("count", "said"), [(0, "0 tokens"), (1, "1 token"), (5, "5 tokens")])
def test_max_tokens_is_exact(command, count, said):
    err = command("run", "--threads", 1, "--ignore-eos", "--max-tokens", count, "hi")[2]
    assert re.search(f"reply: {said}(, .*)?; cut off", err)


def test_a_file_in_place_of_the_prompt_is_pointed_out(command, folder):
    status, _, err = command("run", "-q", *SHORT, folder / "model.safetensors", "hi")
    assert status == 0 and "with -m" in err
    for name in folder / "config.json", f"@{folder}/config.json":
        assert "pipe a text in" in command("run", "-m", folder, *SHORT, name)[2]
        assert "$(cat FILE)" in command("run", "--system", name, *SHORT, "hi")[2]


def test_a_blank_prompt_is_refused_unless_it_is_raw(command):
    for blank in "", " \n":
        status, out, err = command("run", *SHORT, blank)
        assert (status, out) == (1, "") and "no prompt" in err
        assert command("run", "--raw", *SHORT, blank)[0] == 0


def test_structured_options_come_from_files_as_users_save_them(command, tmp_path):
    (tmp_path / "s.json").write_bytes('[\r\n"né"\r\n]'.encode("utf-8-sig"))
    assert command("run", "--schema", f"@{tmp_path}/s.json", "hi")[:2] == (0, "né\n")


def test_tool_calls_and_logprobs_are_shown(command):
    nothing = {"type": "object", "properties": {}, "additionalProperties": False}
    tools = json.dumps([{"type": "function", "function": {"name": "f", "parameters": nothing}}])
    _, out, _ = command(
        "run", "--tools", tools, "--tool-choice=f", "--no-parallel-tool-calls", "hi"
    )
    assert json.loads(out)["function"] == {"name": "f", "arguments": "{}"}
    assert command("run", "-q", *SHORT, "--logprobs", 0, "hi")[2].count("\n") == 12


@pytest.mark.parametrize("name", COMMANDS)
def test_help_starts_with_an_example_and_fits_a_screen(command, name, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    status, out, _ = command(name, "--help")
    assert status == 0 and out.startswith(f"Example: pyengine {name}")
    assert len(out.splitlines()) < 24
    assert all(flag in out for flag in COMMANDS[name].common_flags.split())
    for example in COMMANDS[name].examples:
        parsing.parse(shlex.split(example.partition("<")[0]))


@pytest.mark.parametrize("name", ["run", "chat"])
def test_help_all_has_every_option(command, name):
    out = command(name, "--help-all")[1]
    assert all(f"--{option.replace('_', '-')}" in out for option in pyengine.OPTIONS)


def test_info(command, folder):
    info = pyengine.inspect(folder, context_length=128)
    _, out, _ = command("info", folder, "--json", "--context-length", 128)
    assert json.loads(out) == dataclasses.asdict(info)
    _, out, _ = command("info")
    for pattern in ["architecture +llama", "F32", r"memory .* MB", info.target, r"threads +\d"]:
        assert re.search(pattern, out)


def test_bench(command):
    sizes = ["--prompt-tokens", 40, "--reply-tokens", 8, "--repeats", 1]
    status, out, _ = command("bench", "--threads", 1, *sizes, "--profile")
    assert status == 0
    assert re.search(r"prefill +40 tokens +[\d.]+ tokens/s\ndecode +8 tokens .* GB/s", out)
    assert sum(map(float, re.findall(r"([\d.]+)%", out))) == pytest.approx(200, abs=1)
    assert re.search(r"this machine: [\d.]+ GB/s from memory, [1-9]\d* GOP/s in int8", out)


def test_convert_and_compare(command, folder, model, tmp_path):
    out, text = tmp_path / "small.gguf", tmp_path / "text.txt"
    text.write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    assert command("convert", folder, out, "--quantize", "q4_0")[0] == 0
    assert "--force" in command("convert", folder, out)[2]
    with pyengine.load(out, threads=1) as small:
        assert "Q4_0" in small.info.tensor_types
        score = small.score(TEXT, against=model)
    expected = {"tokens": len(score.tokens), "perplexity": score.perplexity, "KL": score.kl}
    printed = figures(command("perplexity", "-m", out, text, "--against", folder)[1])
    assert printed == pytest.approx(expected, rel=1e-3)


def test_perplexity_scores_each_token_of_a_long_text_once(command, model, tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    tokens = model.tokenize(TEXT)
    windows = [tokens[start : start + 32] for start in range(0, len(tokens) - 1, 31)]
    logprobs = [value for window in windows for value in model.score(window).logprobs]
    printed = figures(command("perplexity", tmp_path / "text.txt", "--context-length", 32)[1])
    mean = sum(logprobs) / len(logprobs)
    assert printed == pytest.approx({"tokens": len(tokens) - 1, "perplexity": math.exp(-mean)})


def test_each_window_of_perplexity_starts_with_bos_if_the_model_wants_it(command, tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    source = tiny_model("llama", tmp_path / "model")
    tokenizer = Tokenizer.from_file(str(source / "tokenizer.json"))
    bos = "<|endoftext|>"
    tokenizer.post_processor = TemplateProcessing(f"{bos} $A", special_tokens=[(bos, 0)])
    tokenizer.save(str(source / "tokenizer.json"))
    with pyengine.load(source, threads=1) as model:
        tokens = model.tokenize(TEXT)
        logprobs = model.score(tokens[:100]).logprobs
        logprobs += model.score(tokens[100:], context=[0, tokens[99]]).logprobs
    _, out, _ = command("perplexity", "-m", source, tmp_path / "text.txt", "--window", 100)
    assert figures(out)["perplexity"] == pytest.approx(math.exp(-sum(logprobs) / len(logprobs)))


@pytest.fixture(scope="module")
def mistakes(folder, tmp_path_factory):
    files = tmp_path_factory.mktemp("mistakes")
    whole = pyengine.convert(folder, files / "whole.gguf").read_bytes()
    (files / "cut.gguf").write_bytes(whole[:-1000])
    (files / "page.gguf").write_text("<!DOCTYPE html><html></html>")
    (files / "latin.txt").write_bytes(b"caf\xe9 au lait")
    (files / "huge.txt").write_text("a" * (2**22 + 1))
    (files / "empty.txt").touch()
    (files / "wide.txt").write_text("plain words", "utf-16-le")
    return files


@pytest.mark.parametrize(
    ("line", "status", "cause"),
    [
        ("run -m missing.gguf hi", 1, "missing.gguf"),
        ("run -m cut.gguf hi", 1, "incomplete"),
        ("info page.gguf", 1, "HTML"),
        ("run --context-length 16 " + "word " * 20, 1, r"\d+ tokens.* 16"),
        ("run", 1, "no prompt"),
        ("run -", 1, "no prompt"),
        ("run --raw -", 1, "no prompt"),
        ("run --temperature -1 hi", 2, "--temperature.* at least 0"),
        ("run --temperature nan hi", 2, "--temperature"),
        ("run --temprature 1 hi", 2, "--temprature"),
        ("run --threads 0 hi", 2, "--threads"),
        ("run --schema { hi", 2, "--schema.* JSON"),
        ("run --schema empty.txt hi", 2, "write @empty.txt"),
        ("run --schema @empty.txt hi", 2, "empty.txt is not JSON"),
        ("run --lora a.gguf --lora b.gguf hi", 2, "--lora.* only once"),
        ("run --logit-bias {} --logit-bias {} hi", 2, "--logit-bias.* only once"),
        ("run --raw --system x hi", 2, "--raw"),
        ("run --raw --chat-template empty.txt hi", 1, "--chat-template does nothing"),
        ("run --rank-timeout 5 hi", 1, "rank_timeout.*--pipeline"),
        ("run --draft whole.gguf --no-speculate hi", 1, "--draft does nothing"),
        ("chat --cache-dir kept --no-cache", 1, "--cache-dir does nothing"),
        ("run --no-parallel-tool-calls hi", 1, "need --tools"),
        ("serve --port 0 --api-key k --allow-anyone-without-key", 1, "does nothing with a key"),
        ("run --quantize Q9 hi", 1, "Q9"),
        ("run --memory-limit lots hi", 1, "lots"),
        ("run --max_tokens=3 hi", 2, "did you mean --max-tokens.*pyengine run --help"),
        ("chat model.gguf", 2, "put -m before a model"),
        ("-m model.gguf run hi", 2, "the command comes first"),
        ("run --cache-dir= hi", 1, "cache_dir is empty"),
        ('run -q --max-tokens 3 --schema {"type":"string","minLength":99} hi', 1, "cut off"),
        ("convert whole.gguf Q4_K_M", 1, "--quantize Q4_K_M"),
        ("perplexity page.gguf --context-length 4 --window 9", 1, "--window is 9"),
        ("serve --port 0 --stop=", 1, "stop must be"),
        ('serve --port 0 --schema {"type":"nothing"}', 1, "nothing"),
        ('serve --port 0 --tools [{"name":1}]', 1, "tool"),
        ("rnu", 2, "rnu"),
        ("", 2, "COMMAND"),
        ("bench --prompt-tokens 300000", 1, "context"),
        ("perplexity missing.txt", 1, "missing.txt"),
        ("perplexity latin.txt", 1, "latin.txt is not UTF-8.*save it as"),
        ("perplexity wide.txt", 1, "wide.txt has NUL.*UTF-16"),
        ("run --schema @wide.txt hi", 2, "UTF-16"),
        ("pull whole.gguf", 1, "takes a hub id"),
        ("rm ./whole.gguf", 1, "Only cached models"),
        ("perplexity huge.txt", 1, "limit"),
        ("perplexity empty.txt", 1, "too short"),
        ("serve --port 70000", 1, "port"),
    ],
)
def test_a_mistake_is_one_line(command, mistakes, monkeypatch, line, status, cause):
    monkeypatch.chdir(mistakes)
    monkeypatch.setattr("pyengine.server.app.serve", lambda *_: pytest.fail("it began to serve"))
    result = command(*line.split())
    assert result[0] == status
    assert re.fullmatch(f"pyengine: .*{cause}.*\n", result[2])


def test_serve_refuses_another_address_before_making_a_socket(command, monkeypatch):
    monkeypatch.delenv("PYENGINE_API_KEY", raising=False)
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("it tried to bind"))
    status, _, err = command("serve", "--host", "0.0.0.0")
    assert status == 1 and "--api-key" in err


def test_serve_names_a_port_in_use(command):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        status, _, err = command("serve", "--port", taken.getsockname()[1])
    assert status == 1 and "in use" in err


def test_a_closed_input_and_a_folder_to_convert_into_are_named(command, folder, tmp_path):
    assert command("chat") == (1, "", "pyengine: standard input is closed\n")
    assert "is a folder" in command("convert", folder, tmp_path)[2]


def test_serve_takes_a_key_as_saved_and_a_choice_among_tools_to_come(command, monkeypatch):
    served = []
    monkeypatch.setattr(
        "pyengine.server.app.serve", lambda _, settings, __: served.append(settings)
    )
    monkeypatch.setenv("PYENGINE_API_KEY", "\ufeffsecret\r")
    assert command("serve", "--port", 0, "--tool-choice", "required")[0] == 0
    assert served[0].api_key == "secret"


def test_a_chat_is_saved_under_a_quoted_name_and_a_failed_save_keeps_the_last(model, tmp_path):
    chat, path = Chat(model, "Be brief.", {}, interactive=True), tmp_path / "my chat.json"
    chat.take(f'/save "{path}"')
    chat.take("/system caf\udce9")
    with pytest.raises(ValueError, match="encode"):
        chat.take(f"/save {path}")
    assert json.loads(path.read_text()) == [{"role": "system", "content": "Be brief."}]


def test_a_conversion_that_is_terminated_leaves_nothing(command, folder, tmp_path, monkeypatch):
    def terminate(done, total):
        if list(tmp_path.iterdir()):
            assert callable(signal.getsignal(signal.SIGTERM)), "this would end the tests"
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(terminal, "progress_bar", lambda _: nullcontext(terminate))
    assert command("convert", folder, tmp_path / "out.gguf") == (143, "", "")
    assert not list(tmp_path.iterdir())
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
