"""A job whose thread is gone must raise, and not be waited for."""

import os

import pytest
from support.runtime import in_child


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_job_raises_in_a_forked_child(folders):
    program = """
        import os, sys, warnings, pyengine
        warnings.simplefilter("ignore", DeprecationWarning)  # about forking with threads
        job = pyengine.load(sys.argv[1], threads=1).embed_job(["word " * 20] * 100_000)
        if os.fork() == 0:
            try:
                job.result()
            except pyengine.Error as error:
                print(error, flush=True)
            os._exit(0)
        job.close()
        os.wait()
    """
    assert "forked" in in_child(program, folders())


def test_a_job_raises_in_an_exit_handler(folders):
    program = """
        import atexit, sys, pyengine

        @atexit.register
        def embed():
            try:
                model.embed_job(["word"]).result()
            except (pyengine.Error, RuntimeError):  # some Pythons start no thread at exit
                print("raised")

        model = pyengine.load(sys.argv[1], threads=1)
    """
    assert in_child(program, folders()) == "raised\n"
