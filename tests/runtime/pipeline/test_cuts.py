import pytest
from support.models import FAMILIES

from pyengine import open_checkpoint
from pyengine.architectures import describe
from pyengine.native import WEIGHT_TYPES
from pyengine.runtime.pipeline.cuts import cut


def spans(folder, shares):
    with open_checkpoint(folder) as checkpoint:
        return cut(describe(checkpoint).forward(), shares)


@pytest.mark.parametrize(
    ("vocabulary", "shares", "layers"),
    [
        (288, [1, 1, 1], [4, 4, 4]),
        (288, [3, 1], [9, 3]),
        (288, [1000, 1, 1], [10, 1, 1]),
        (2016, [1, 1, 1], [3, 6, 3]),  # the embedding and the head each weigh three layers
    ],
)
def test_bytes_follow_the_shares(folders, vocabulary, shares, layers):
    folder = folders(num_hidden_layers=12, vocab_size=vocabulary)
    assert [len(span.layers) for span in spans(folder, shares)] == layers


def test_only_the_residual_crosses(folders):
    first, last = spans(folders("gemma3"), [1, 1])
    assert (first.inputs, first.outputs) == ([], last.inputs)
    assert [value.width for value in last.inputs] == [64]


@pytest.mark.parametrize("family", FAMILIES)
def test_no_rounding_crosses_since_it_depends_on_the_target(folders, family, monkeypatch):
    monkeypatch.setitem(WEIGHT_TYPES, "F32", WEIGHT_TYPES["Q8_0"])
    _, last = spans(folders(family), [1, 1])
    assert {value.operation.kernel for value in last.inputs} <= {"add", "scale"}


def test_layers_that_share_a_cache_stay_together(folders):
    assert spans(folders("gemma4"), [1, 1, 1])[-1].layers == range(2, 6)
    with pytest.raises(ValueError, match=r"share their state\. Use at most 3 ranks"):
        spans(folders("gemma4"), [1] * 4)
