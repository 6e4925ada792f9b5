"""Configs that say too much or too little mean what they mean to transformers."""

import json

import numpy as np
import pytest
from support.models import FULL, SLIDING
from support.variants import (
    ORIGINAL,
    assert_close,
    logits_of,
    network_of,
    torch_logits,
    transformers_model,
    write_variant,
)

ALTERNATING = {"layer_types": [SLIDING, FULL]}
# A variant, keys to add to its config, and plainer keys that come to the same.
EQUIVALENTS = [
    ("mistral3", {"rope_parameters": None}, {}),
    ("gemma4", {"rope_parameters": None}, {}),
    ("gemma4", {"rope_theta": 300.0, "rope_local_base_freq": 300.0}, {}),
    ("gemma4", {"query_pre_attn_scalar": 7}, {}),
    ("gemma2", {"rope_local_base_freq": 300.0}, {}),
    ("llama-mistral", {"rope_local_base_freq": 300.0}, {}),
    ("olmo2-olmo3", {"rope_local_base_freq": 300.0, ORIGINAL: 256}, {}),
    ("lfm2", {"hidden_act": "gelu"}, {}),
    ("phi3-window", ALTERNATING, {}),
    ("mistral3", {"sliding_window": 24} | ALTERNATING, {"sliding_window": 24}),
    (
        "smollm3",
        {"sliding_window": 24, "layer_types": [FULL, FULL, FULL, SLIDING]},
        {"sliding_window": 24, "use_sliding_window": True},
    ),
]


def written(variant, folder, keys):
    path = write_variant(variant, folder) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))
    return folder


@pytest.mark.parametrize(("variant", "odd", "plain"), EQUIVALENTS)
def test_an_odd_config_gives_the_logits_of_its_plain_form(variant, odd, plain, tmp_path):
    folders = written(variant, tmp_path / "odd", odd), written(variant, tmp_path / "plain", plain)
    assert np.array_equal(*(logits_of(network_of(folder)) for folder in folders))


@pytest.mark.oracle
@pytest.mark.parametrize(("variant", "odd"), [each[:2] for each in EQUIVALENTS])
def test_an_odd_config_against_transformers(variant, odd, tmp_path):
    folder = written(variant, tmp_path, odd)
    assert_close(logits_of(network_of(folder)), torch_logits(transformers_model(folder)))


def test_a_null_window_is_not_given_ggufs_default(tmp_path):
    windowless = network_of(written("gemma2", tmp_path, {"sliding_window": None}))
    assert windowless.metadata["gemma2.attention.sliding_window"] == 0
