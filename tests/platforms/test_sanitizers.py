"""The compiled code, under AddressSanitizer and UndefinedBehaviorSanitizer."""

import pytest
from support.builds import build_with_sanitizers

from pyengine.native.kernels import TARGETS

pytestmark = pytest.mark.emulated


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    return build_with_sanitizers(tmp_path_factory.mktemp("sanitized"), TARGETS[0], "portable")


def test_the_kernels_and_the_gguf_reader(build):
    assert set(build.targets()) == {TARGETS[0], "portable"}
    tests = ["tests/native", "tests/checkpoints/test_gguf_reader.py"]
    # A sanitizer's report would be lost with the process if pytest captured the descriptors.
    report = build.python("-m", "pytest", "-q", "--capture=sys", "-p", "no:cacheprovider", *tests)
    assert " passed" in report.splitlines()[-1]


def test_a_bad_read_is_caught(build):
    script = (
        "import numpy as np; from pyengine.native import all_finite; "
        "all_finite(np.lib.stride_tricks.as_strided(np.zeros(1024, np.float32), [1040]))"
    )
    with pytest.raises(AssertionError, match="AddressSanitizer: heap-buffer-overflow"):
        build.python("-c", script)
