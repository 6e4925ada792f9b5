import json
import os
import re
import shutil
import signal
import time
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import pytest
from support.cluster import PROGRAMS, PYENGINE, finished, needs_mpi, network, started
from support.models import FAMILIES
from support.runtime import EXACT, load, random_tokens

import pyengine

pytestmark = needs_mpi

FOUR_LAYERS = {
    "llama": {"num_hidden_layers": 4},
    "gemma3": {},
    "qwen35": {},
    "qwen3moe": {"num_hidden_layers": 4},
}


def results(ranks, program, *arguments):
    words = [
        each if isinstance(each, Path) else json.dumps(each, default=str) for each in arguments
    ]
    status, output, errors = finished("-n", ranks, *PROGRAMS, program, *words)
    assert (status, errors) == (0, ""), errors
    return [json.loads(line) for line in output.splitlines()]


def is_alive(process):
    try:
        return "\nState:\tZ" not in Path(f"/proc/{process}/status").read_text()
    except OSError:
        return False


def seconds_to_end(job, processes):
    began = time.monotonic()
    job.wait(20)
    while any(map(is_alive, processes)) and time.monotonic() < began + 20:
        time.sleep(0.05)
    return time.monotonic() - began


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_results_are_bit_equal_to_one_process(folders, ranks):
    cases = [{"folder": folders(family, **changes)} for family, changes in FOUR_LAYERS.items()]
    found = results(ranks, "compare", *cases)
    assert [each["differing"] for each in found] == [[]] * len(cases)
    assert all(len(each["layers"]) == ranks and all(each["layers"]) for each in found)


def test_every_family_and_setting(folders, tmp_path):
    pyengine.convert(folders(), tmp_path / "model.gguf", quantize="Q8_0")
    cases = [
        {"folder": folders("gemma3"), "split": [1, 5], "kv_type": "Q8_0", "quantize": "Q4_0"},
        {"folder": tmp_path / "model.gguf", "draft": folders(), "memory_limit": "200MB"},
        *({"folder": folders(family)} for family in sorted(FAMILIES.keys() - FOUR_LAYERS.keys())),
    ]
    found = results(2, "compare", *cases)
    assert [each["differing"] for each in found] == [[]] * len(cases)
    assert found[0]["layers"] == [[5], [0, 1, 2, 3, 4]]


def test_pictures_reach_the_rank_that_has_the_embedding():
    assert results(2, "pictures") == [True]


def test_all_ranks_have_a_step_to_work_on(folders):
    found = results(3, "overlap", folders(num_hidden_layers=4))
    assert found == [{"prefill": 4, "streams": 3, "same when tight": True, "left": 0}]


def test_refusals_name_the_rank_and_the_cause(folders, tmp_path):
    sound = {"folder": folders()}
    cases = {
        "Rank 1 on .* cannot load.*missing.gguf": [sound, {"folder": tmp_path / "missing.gguf"}],
        "Rank 1 on .* differs from rank 0 in its model": [sound, {"folder": folders(seed=1)}],
        "in its version of pyengine": [sound, sound | {"version": "0.0.0"}],
        "in its kv_type": [sound, sound | {"kv_type": "Q8_0"}],
        "2 ranks, but the model has 1 layers": [{"folder": folders(num_hidden_layers=1)}] * 2,
        "split needs a positive number for each of 2": [sound | {"split": [1, 0]}] * 2,
    }
    for expected, message in zip(cases, results(2, "refusals", *cases.values()), strict=True):
        assert re.search(expected, message)


def test_split_needs_ranks(folders):
    with pytest.raises(ValueError, match="needs comm"):
        load(folders(), split=[1, 1])


def test_a_program_may_finalize_mpi_with_its_model_open(folders):
    assert results(2, "finalize", folders()) == [EXACT["max_tokens"]]


def test_a_thread_level_that_is_too_low_is_refused(folders, monkeypatch):
    monkeypatch.setenv("MPI4PY_RC_THREAD_LEVEL", "serialized")
    status, _, errors = finished("-n", 2, *PYENGINE, "run", "--pipeline", "-m", folders(), "Hi")
    assert status and "thread level 'multiple'" in errors


def test_a_rank_that_never_loads_ends_the_job(folders):
    status, _, errors = finished("-n", 2, *PROGRAMS, "absent", folders())
    assert status and "not every rank called load within 1 s" in errors


def test_a_rank_that_fails_says_why(folders, tmp_path):
    copy = shutil.copytree(folders(), tmp_path / "copy")
    rank = ["-n", 1, *PROGRAMS, "hold"]
    with started(*rank, folders(), 30, 64, ":", *rank, copy, 30, 64) as job:
        job.stdout.readline()
        os.truncate(copy / "model.safetensors", 100)
        _, errors = job.communicate("go on\n", timeout=20)
    assert job.returncode and re.search("rank 1 failed: .* was truncated", errors)


def test_each_rank_holds_its_share_and_sleeps_while_it_waits(folders):
    def status(process, field):
        return int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{process}/status").read_text())[1])

    def cpu_seconds(process):
        ticks = Path(f"/proc/{process}/stat").read_text().split()[13:15]
        return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")

    def resident(folder):
        with started("-n", 3, *PROGRAMS, "hold", folder, 30, 64) as job:
            report = json.loads(job.stdout.readline())
            processes = report["processes"]
            before = sum(map(cpu_seconds, processes))
            time.sleep(0.5)
            assert sum(map(cpu_seconds, processes)) - before < 0.25  # spinning would take 1
            sizes = [1024 * status(process, "VmRSS") for process in processes]
            assert (job.communicate(timeout=20)[1], job.returncode) == ("", 0)
        return sizes, [memory["weights"] + memory["state"] for memory in report["memory"]]

    large = folders(num_hidden_layers=6, hidden_size=1024, intermediate_size=2048)
    interpreters, _ = resident(folders(num_hidden_layers=6))
    for size, share, interpreter in zip(*resident(large), interpreters, strict=True):
        assert share == pytest.approx((large / "model.safetensors").stat().st_size / 3, rel=0.1)
        assert size - interpreter == pytest.approx(share, rel=0.15)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("killed", "BAD TERMINATION|lost touch"),
        ("stopped", "rank 1 has been silent for 2 s"),
        ("unplugged", "has been silent for 2 s"),
    ],
)
def test_across_network_namespaces_a_lost_rank_ends_the_job(folders, tmp_path, fault, message):
    folder = folders(num_hidden_layers=4)
    with load(folder) as alone:
        expected = alone.generate(random_tokens(992), **EXACT).tokens
    with (
        network(3, tmp_path) as lan,
        started("-n", 3, *PROGRAMS, "hold", folder, 2, 1000, launcher=lan.launcher) as job,
    ):
        report = json.loads(job.stdout.readline())
        assert report["tokens"] == expected
        [link] = json.loads(lan.ip(lan.hosts[1], "-json -statistics link show eth0"))
        assert link["stats64"]["tx"]["bytes"] > 992 * 64 * 4
        print("go on", file=job.stdin, flush=True)
        if fault == "unplugged":
            lan.ip("switch", "link set port1 down")
        else:
            os.kill(report["processes"][1], signal.SIGKILL if fault == "killed" else signal.SIGSTOP)
        assert seconds_to_end(job, report["processes"]) < 2 + 3
        assert job.returncode and re.search(message, job.stdout.read() + job.stderr.read())


def test_run_and_chat_commands(folders, tmp_path):
    copy = shutil.copytree(folders(), tmp_path / "copy")
    flags = ["--pipeline", "--max-tokens", 8, "--seed", 1, "-m"]
    with load(folders()) as alone:
        expected = alone.chat("Hello", max_tokens=8, seed=1).text
    run = [*PYENGINE, "run", "Hello", "-q", *flags]
    with started("-n", 1, *run, folders(), ":", "-n", 1, *run, copy) as job:
        assert (job.wait(60), job.stderr.read()) == (0, "")  # although its input stays open
        assert expected.split() == job.stdout.read().split()
    status, output, _ = finished("-n", 2, *PYENGINE, "chat", *flags, copy, given="Hello\n")
    assert status == 0 and all(word in output for word in expected.split())
    status, _, errors = finished("-n", 3, *run, copy)
    assert status == 1 and errors.count("Use at most 2 ranks") == 1


def test_serve_command(folders):
    with load(folders()) as alone:
        expected = alone.generate("Hello", max_tokens=8, seed=1).text
    with started("-n", 2, *PYENGINE, "serve", "--pipeline", "--port", 0, "-m", folders()) as job:
        url = re.search(r"http://\S+/v1", job.stderr.readline())[0]
        body = json.dumps({"model": "any", "prompt": "Hello", "max_tokens": 8, "seed": 1})
        request = Request(f"{url}/completions", body.encode(), {"Content-Type": "application/json"})
        with build_opener(ProxyHandler({})).open(request) as response:
            assert json.load(response)["choices"][0]["text"] == expected
        job.terminate()
        assert job.wait(20) == 0
