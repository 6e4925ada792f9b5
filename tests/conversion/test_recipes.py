"""Choices read from llama-quantize's files. test_oracles.py compares with it live."""

import pytest
from support.models import tiny_model

from pyengine.architectures import describe
from pyengine.checkpoints import open_checkpoint
from pyengine.conversion.recipes import matrix_types, recipe_named

WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}


def types(folder, family, quantize, **changes):
    with open_checkpoint(tiny_model(family, folder, **changes)) as checkpoint:
        return matrix_types(describe(checkpoint), recipe_named(quantize))


def test_a_mix_favours_the_head_and_some_layers(tmp_path):
    chosen = types(tmp_path, "llama", "Q4_K_M", num_hidden_layers=12, **WIDE)
    layers, roles = (0, 3, 6, 9, 10, 11), ("attn_v", "ffn_down")
    favoured = {f"blk.{layer}.{role}.weight" for layer in layers for role in roles}
    assert {name for name in chosen if chosen[name] == "Q6_K"} == {"output.weight", *favoured}
    assert set(chosen.values()) == {"Q4_K", "Q6_K"}


def test_a_tied_embedding_counts_as_the_head(tmp_path):
    assert types(tmp_path / "a", "llama", "Q4_0", **WIDE)["token_embd.weight"] == "Q4_0"
    assert types(tmp_path / "b", "qwen3", "Q4_0", **WIDE)["token_embd.weight"] == "Q6_K"


@pytest.mark.parametrize(
    ("quantize", "width", "expected"),
    [("Q4_K_M", 64, "Q5_0"), ("Q5_K_M", 64, "Q5_1"), ("Q6_K", 64, "Q8_0"), ("Q8_0", 48, "F16")],
)
def test_rows_that_do_not_fill_a_block_fall_back(tmp_path, quantize, width, expected):
    assert types(tmp_path, "llama", quantize, hidden_size=width)["blk.0.attn_q.weight"] == expected


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("gpt2", "position_embd.weight"),
        ("qwen3moe", "blk.0.ffn_gate_inp.weight"),
        ("lfm2", "blk.0.shortconv.conv.weight"),
        ("qwen35", "blk.0.ssm_conv1d.weight"),
        ("gemma4", "per_layer_model_proj.weight"),
    ],
)
def test_delicate_tensors_are_left_alone(tmp_path, family, name):
    with open_checkpoint(tiny_model(family, tmp_path)) as checkpoint:
        network = describe(checkpoint)
    assert len(network.tensors[name].shape) == 2
    assert name not in matrix_types(network, recipe_named("Q4_0"))
