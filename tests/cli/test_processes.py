"""The command among pipes, signals and terminals."""

import json
import os
import signal
import subprocess
import sys

import pexpect
import pytest
from support.frontends import COMMAND, environment

import pyengine

HOSTILE = "a\x1b]0;title\x07\x1b[2J\x9b1m\r\bz"
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}


@pytest.fixture
def env(tmp_path, folder):
    return environment(tmp_path, PYENGINE_MODEL=str(folder), OMP_NUM_THREADS="1")


def terminal(env, *arguments):
    command = [*COMMAND[1:], *arguments, "--threads", "1"]
    return pexpect.spawn(sys.executable, command, env=env, encoding="utf-8", timeout=30)


def test_piped_input_comes_before_the_prompt_and_imports_stay_few(env, folder, model, tmp_path):
    options = ["-m", pyengine.convert(folder, tmp_path / "m.gguf"), "--seed=1", "--max-tokens=12"]
    result = subprocess.run(
        [*COMMAND, "run", *options, "Sum up."],
        input="né\r\ntwo\r\n".encode("utf-8-sig"),
        env=env | {"PYTHONPROFILEIMPORTTIME": "1"},
        **PIPES,
    )
    reply = model.chat("né\ntwo\n\nSum up.", seed=1, max_tokens=12)
    assert result.stdout.decode() == reply.text + "\n"
    imported = {line.split("|")[-1].strip() for line in result.stderr.decode().splitlines()}
    assert "numpy" in imported
    assert not imported & {"asyncio", "gguf", "huggingface_hub", "llguidance", "pydantic", "tqdm"}


@pytest.mark.parametrize(
    ("end", "status"),
    [
        (lambda child: child.stdout.close(), 141),
        (lambda child: child.send_signal(signal.SIGINT), 130),
    ],
    ids=["closed pipe", "Ctrl-C"],
)
def test_an_endless_reply_ends_quietly(env, end, status):
    command = [*COMMAND, "run", "--ignore-eos", "--threads=1", "hi"]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, env=env, **PIPES) as child:
        try:
            assert child.stdout.read(10)
            end(child)
            assert (child.wait(20), child.stderr.read()) == (status, b"")
        finally:
            child.kill()


def test_a_reply_cannot_command_the_terminal_but_reaches_a_pipe_unchanged(env, command):
    arguments = ["run", "--schema", json.dumps([HOSTILE]), "hi"]
    with terminal(env | {"NO_COLOR": "1"}, *arguments) as child:
        shown = child.read()
    assert shown.startswith("a␛]0;title␇␛[2J�1m␈z\r\n") and "tokens/s" in shown
    assert shown.replace("\r\n", "").isprintable()
    assert command(*arguments)[1] == HOSTILE + "\n"


def test_a_pipe_gets_utf8_whatever_the_locale(env):
    ascii_locale = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    command = [*COMMAND, "run", "--threads=1", "--schema", json.dumps(["Zürich"]), "hi"]
    result = subprocess.run(command, stdin=subprocess.DEVNULL, env=env | ascii_locale, **PIPES)
    assert result.stdout.decode() == "Zürich\n"


def test_chat_in_a_terminal(env, tmp_path):
    saved, taken = tmp_path / "chat.json", tmp_path / "taken.json"
    taken.write_text("precious")
    with terminal(env, "chat", "--schema", '["Hello."]') as child:
        child.delaybeforesend = None

        def enter(keys, answer):
            child.expect_exact(">>> ")
            child.send(keys + "\r")
            child.expect(answer)

        def save():
            enter(f"/save {saved}", "Saved")
            return [message["content"] for message in json.loads(saved.read_text())]

        enter("/system Be brief.", "System message")
        enter("orld\x01w", r"Hello\.\r\n\x1b\[2mprompt: .*? tokens/s; reply")  # Ctrl-A goes home
        enter("\x1b[A!", "cached")  # the up arrow recalls the line
        enter("\x1b[200~pasted\rlines\x1b[201~", "tokens/s")
        enter("/sytsem", "not a command")
        enter(f"/save {taken}", "exists")
        said = ["world", "Hello.", "world!", "Hello.", "pasted\nlines", "Hello."]
        assert save() == ["Be brief.", *said]
        enter("/reset", "forgotten")
        assert save() == ["Be brief."]
        child.expect_exact(">>> ")
        child.sendeof()
        child.expect(pexpect.EOF)
    assert (child.exitstatus, taken.read_text()) == (0, "precious")
    assert "world!\n" in (tmp_path / "pyengine" / "history").read_text()


def test_ctrl_c_stops_the_reply_but_not_the_chat(env):
    with terminal(env, "chat", "--ignore-eos") as child:
        for _ in range(2):
            child.expect_exact(">>> ")
            child.sendline("go on")
            child.expect(r"(?s)go on.{100}")
            child.sendintr()
            child.expect_exact("tokens/s; stopped")
        child.expect_exact(">>> ")
        child.sendline("/exit")
        child.expect(pexpect.EOF)
    assert child.exitstatus == 0


def test_ctrl_c_ends_a_scripted_chat(env):
    command = [*COMMAND, "chat", "--ignore-eos", "--threads=1"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, env=env, **PIPES) as child:
        try:
            with child.stdin:
                child.stdin.write(b"one\ntwo\n")
            assert child.stdout.read(10)
            child.send_signal(signal.SIGINT)
            assert child.wait(20) == 130
        finally:
            child.kill()


def test_a_scripted_chat_prints_only_replies_and_says_what_it_drops(env):
    command = [*COMMAND, "chat", "--schema", '["Hello."]', "--context-length=64", "--threads=1"]
    result = subprocess.run(command, input="a question\n" * 4, text=True, env=env, **PIPES)
    assert (result.returncode, result.stdout) == (0, "Hello.\n" * 4)
    assert "no longer fit" in result.stderr


@pytest.mark.oracle
def test_the_first_run_fetches_the_default_model_and_the_second_is_offline(tmp_path):
    from huggingface_hub.constants import HF_HOME

    env = environment(tmp_path, HF_HOME=HF_HOME)
    command = [
        *COMMAND,
        "run",
        "--temperature=0",
        "--max-tokens=24",
        "What is the capital of France?",
    ]
    first, second = (
        subprocess.check_output(command, stdin=subprocess.DEVNULL, text=True, env=env | hub)
        for hub in ({"HF_HUB_OFFLINE": "0"}, {"HF_HOME": os.devnull})
    )
    assert "Paris" in first and second == first
