"""Mixtures of experts, in each of the ways that files hold them."""

import re
from dataclasses import replace

import numpy as np
import pytest
from support.models import write_safetensors
from support.references import reference, sample
from support.variants import (
    TOKENS,
    assert_close,
    llama_cpp_logits,
    logits_of,
    network_of,
    torch_logits,
    transformers_model,
    write_gguf,
    write_variant,
)

import pyengine
from pyengine.architectures import describe
from pyengine.checkpoints import Tensor, open_checkpoint

MIXTURES = ["llama-mixtral", "qwen3moe", "qwen35moe", "gemma4-experts"]
ROLES = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}


def fused(weights):
    """As transformers holds experts in memory."""
    weights = {name.replace("block_sparse_moe", "mlp"): array for name, array in weights.items()}
    for module in {name.partition(".experts.")[0] for name in weights if ".experts." in name}:
        stacks = []
        for names in ROLES.items():
            pattern = rf"{module}\.experts\.\d\.({'|'.join(names)})\."
            own = sorted(name for name in weights if re.match(pattern, name))
            stacks.append(np.stack([weights.pop(name) for name in own]))
        weights[f"{module}.experts.gate_up_proj"] = np.hstack(stacks[:2])
        weights[f"{module}.experts.down_proj"] = stacks[2]
    return weights


def apart(weights):
    weights = dict(weights)
    for module in [name.removesuffix(".gate_up_proj") for name in weights if "gate_up" in name]:
        gates, ups = np.split(weights.pop(f"{module}.gate_up_proj"), 2, axis=1)
        for role, stack in zip(
            ROLES, [gates, ups, weights.pop(f"{module}.down_proj")], strict=True
        ):
            weights |= {f"{module}.{i}.{role}.weight": each for i, each in enumerate(stack)}
    return weights


@pytest.mark.parametrize("variant", MIXTURES)
def test_the_hubs_other_layout_stays_mapped_and_converts(variant, tmp_path):
    folder = write_variant(variant, tmp_path / "hub")
    with open_checkpoint(folder) as stored:
        weights = {name: array.copy() for name, array in stored.state_dict().items()}
    rearrange = apart if variant == "gemma4-experts" else fused
    write_safetensors(folder / "model.safetensors", rearrange(weights))

    network = network_of(folder)
    assert all(each.mapped for each in network.tensors.values() if each.size > 1024)
    assert_close(sample(logits_of(network)), reference(variant))
    converted = network_of(pyengine.convert(folder, tmp_path / "model.gguf"))
    assert converted.tensors["blk.1.ffn_up_exps.weight"].shape[2] == 64
    assert_close(sample(logits_of(converted)), reference(variant))


@pytest.mark.parametrize("variant", MIXTURES)
def test_a_gguf_whose_gates_and_ups_are_fused(variant, tmp_path):
    file = open_checkpoint(write_gguf(network_of(write_variant(variant, tmp_path)), tmp_path / "a"))
    tensors = dict(file.tensors)
    for block in range(2):
        halves = [tensors.pop(f"blk.{block}.ffn_{role}_exps.weight") for role in ("gate", "up")]
        name = f"blk.{block}.ffn_gate_up_exps.weight"
        tensors[name] = Tensor.from_array(name, np.hstack([half.floats() for half in halves]))
    assert_close(sample(logits_of(describe(replace(file, tensors=tensors)))), reference(variant))


@pytest.mark.oracle
@pytest.mark.parametrize("variant", MIXTURES)
def test_other_programs_run_what_convert_writes(variant, tmp_path):
    folder = write_variant(variant, tmp_path / "hub")
    expected = torch_logits(transformers_model(folder))
    path = pyengine.convert(folder, tmp_path / "model.gguf")
    assert_close(llama_cpp_logits(path), expected)
    back = pyengine.convert(path, tmp_path / "back" / "model.safetensors").parent
    assert_close(torch_logits(transformers_model(back), TOKENS), expected, 1e-4)
