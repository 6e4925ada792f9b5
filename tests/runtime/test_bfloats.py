"""Whole models in BF16, which some targets multiply as int16, against the same weights in F32."""

import numpy as np
import pytest
from support.adapters import random_factors, write_peft
from support.variants import assert_close, logits_of, network_of, write_hub

import pyengine

ODD = {"hidden_size": 72, "intermediate_size": 40}


@pytest.mark.parametrize(
    ("family", "changes", "adapted"),
    [
        ("llama", {}, False),
        ("llama", ODD, True),
        ("qwen3moe", {}, False),
        ("qwen3moe", {"hidden_size": 72, "moe_intermediate_size": 40}, False),
    ],
)
def test_logits_are_those_of_the_widened_weights(folders, family, changes, adapted, tmp_path):
    path = tmp_path / "short.gguf"
    pyengine.convert(folders(family, **changes), path, quantize="BF16")
    lora = write_peft(tmp_path / "lora", random_factors(family, **changes)) if adapted else None
    short = network_of(path, lora=lora)
    wide = network_of(write_hub(network_of(path), tmp_path / "wide"), lora=lora)
    assert [each.tensors["blk.0.attn_q.weight"].dtype for each in (short, wide)] == ["BF16", "F32"]
    logits = logits_of(short)
    assert_close(logits, logits_of(wide), 1e-3)
    for chunk, threads in [(1, 1), (7, 2)]:
        assert np.array_equal(logits_of(short, chunk=chunk, threads=threads), logits)
