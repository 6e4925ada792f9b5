import numpy as np
import pytest
from support import real
from support.runtime import in_child, load, pool_of, random_tokens

import pyengine
from pyengine.runtime.loading.memory import parse_size


@pytest.mark.parametrize(
    ("limit", "size"), [(4096, 4096), ("512MB", 512e6), ("1.5 GiB", 1.5 * 2**30), ("900m", 9e8)]
)
def test_sizes(limit, size):
    assert parse_size("memory_limit", limit) == size


@pytest.mark.parametrize("limit", ["lots", "", -1, True, "5 MBit"])
def test_what_is_no_size_is_refused(limit):
    with pytest.raises(ValueError, match="memory_limit"):
        parse_size("memory_limit", limit)


def test_a_limit_that_cannot_be_kept_is_refused_with_the_numbers(folders):
    with pytest.raises(ValueError, match=r"is 10 MB.*needs \d+ MB.*of weights"):
        load(folders(), memory_limit="10MB")


def test_a_default_context_gives_way_to_the_limit_and_a_chosen_one_does_not(folders):
    limit = pyengine.inspect(folders(), context_length=512).memory.total
    with load(folders(), memory_limit=limit) as model:
        assert (model.info.context_length, model.info.memory.total) == (512, limit)
        assert any("memory_limit" in note for note in model.info.notes)
    with pytest.raises(ValueError, match="context of 600 tokens"):
        load(folders(), memory_limit=limit, context_length=600)


def test_a_full_context_fits_the_estimate_whatever_was_cached(each_kind):
    info = pyengine.inspect(each_kind)
    with load(each_kind, memory_limit=info.memory.total) as model:
        assert pool_of(model).limit == info.memory.state
        for length in (900, 1000, 950):
            reply = model.generate(random_tokens(length), ignore_eos=True, temperature=0)
            assert len(reply.tokens) == 1024 - length


def test_rows_that_must_be_padded_count_twice(folders):
    whole, odd = (
        pyengine.inspect(folders(hidden_size=width, vocab_size=4000), context_length=8)
        for width in (64, 63)
    )
    assert whole.memory.weights < 0.7 * 4 * whole.parameters  # most embeddings are never read
    assert 1.9 < odd.memory.weights / (4 * odd.parameters) < 2.02


def test_grammars_are_paid_for_once_out_of_the_limit(folders):
    with load(folders(), memory_limit="200MB") as model:
        limits = [pool_of(model).limit]
        for _ in range(2):
            assert model.generate("a", schema=["yes"]).parsed == "yes"
            limits.append(pool_of(model).limit)
    assert limits[0] > limits[1] == limits[2]
    least = pyengine.inspect(folders(), context_length=256).memory.total
    with load(folders(), memory_limit=least) as model:
        with pytest.raises(MemoryError, match="memory_limit leaves no room"):
            model.generate("a", schema=["yes"])
        assert len(model.generate("a", max_tokens=3, ignore_eos=True).tokens) == 3


def test_an_8_bit_cache_is_about_half_the_size_and_close(folders, model):
    with load(folders(), kv_type="Q8_0") as small:
        assert small.info.memory.state < 0.6 * model.info.memory.state
        exact, rough = (each.logits(random_tokens(150)) for each in (model, small))
    assert 0 < np.abs(rough - exact).mean() < 0.02 * exact.std()


@pytest.mark.oracle
def test_the_estimate_is_within_a_tenth_of_the_peak():
    program = """
        import re, sys, pyengine
        model = pyengine.load(sys.argv[1], context_length=1024)
        model.chat("Count on: " + "one two three four " * 240, ignore_eos=True, seed=0)
        print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
    """
    path = real.gguf_file("smollm2-135m", "Q8_0")
    peak = 1024 * int(in_child(program, path))
    assert pyengine.inspect(path, context_length=1024).memory.total == pytest.approx(peak, 0.1)
