"""`cp new old` truncates a file and then fills it, whoever has it mapped."""

import shutil
import signal
import subprocess
import sys

import pytest
from support.runtime import in_child

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="it cannot truncate a mapped file")

OVERWRITING = """
    import logging, pathlib, sys, pyengine
    from pyengine.runtime.runner import Runner
    from pyengine.runtime.speculation import NgramDrafter, StepCosts

    folder, draft, victim, refill = sys.argv[1:]
    path = pathlib.Path(victim, "model.safetensors")
    logging.basicConfig(stream=sys.stdout)
    NgramDrafter.chances = lambda self, tokens: ()
    StepCosts.record = lambda self, rows, seconds: setattr(self, "one_row_seconds", 1000.0)
    model = pyengine.load(folder, threads=2, draft=draft or None)
    options = {"max_tokens": 40, "seed": 1, "logprobs": 1, "ignore_eos": True, "cache": False}
    expected = model.generate([5], **options).logprobs
    step = Runner.step

    def overwriting(runner, segments, *rest):
        if segments[0].position >= 10:
            Runner.step = step
            path.write_bytes(path.read_bytes()[::-1] if refill == "True" else b"")
        return step(runner, segments, *rest)

    Runner.step = overwriting
    found = []
    try:
        for delta in model.generate_stream([5], **options).deltas:
            found += delta.logprobs
    except pyengine.ModelFileError as error:
        print(error)
    assert found == expected[: len(found)]
    print(len(found))
"""


@pytest.mark.parametrize("refill", [False, True])
def test_a_reply_ends_before_any_token_from_other_weights(folders, tmp_path, refill):
    copy = shutil.copytree(folders(), tmp_path / "copy")
    error, count = in_child(OVERWRITING, copy, "", copy, refill).splitlines()
    assert "truncated or overwritten" in error
    assert 0 < int(count) <= 10


def test_a_reply_goes_on_without_its_draft_model(folders, tmp_path):
    copy = shutil.copytree(folders(), tmp_path / "copy")
    warning, count = in_child(OVERWRITING, folders(), copy, copy, False).splitlines()
    assert "without the draft model" in warning
    assert count == "40"


def test_paging_in_and_arrays_that_outlive_their_checkpoint_survive(folders, tmp_path):
    program = """
        import os, sys, time, pyengine
        from pyengine.native.paging import PagingIn
        with pyengine.open_checkpoint(sys.argv[1]) as checkpoint:
            array = checkpoint.tensors["model.norm.weight"].numpy()
        paged = pyengine.open_checkpoint(sys.argv[1])
        arrays = [tensor.data for tensor in paged.tensors.values()]
        os.truncate(sys.argv[1], 0)
        with PagingIn(arrays):
            while not paged.files[0]._bytes.obj.faulted:
                time.sleep(0.001)
        print(array.any())
    """
    path = shutil.copy(folders() / "model.safetensors", tmp_path)
    assert in_child(program, path) == "False\n"


# Python's flags, what the program does after loading, and whether faulthandler is then on.
HANDLERS = [
    ([], "", False),
    (["-X", "faulthandler"], "", True),
    ([], "faulthandler.enable()", True),
    (["-X", "faulthandler"], "faulthandler.disable()", False),
    ([], "faulthandler.enable(); model.logits([5]); faulthandler.disable()", False),
]


@pytest.mark.parametrize(("flags", "change", "reports"), HANDLERS)
def test_only_our_own_faults_are_survived(folders, tmp_path, flags, change, reports):
    program = f"""if True:
        import faulthandler, mmap, os, pyengine
        model = pyengine.load("./copy", threads=2)
        {change}
        os.truncate("copy/model.safetensors", 0)
        try:
            model.logits([5, 6])
        except pyengine.ModelFileError:
            print("survived", flush=True)
        file = open("other", "r+b")
        theirs = mmap.mmap(file.fileno(), 0)
        file.truncate(0)
        theirs[0]
    """
    shutil.copytree(folders(), tmp_path / "copy")
    (tmp_path / "other").write_bytes(bytes(9999))
    command = [sys.executable, *flags, "-c", program]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, cwd=tmp_path)
    assert (done.stdout, done.returncode) == ("survived\n", -signal.SIGBUS)
    assert done.stderr.count("Bus error") == reports
