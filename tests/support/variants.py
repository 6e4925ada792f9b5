"""Each family, and each setting that changes a forward pass, as a tiny model that tests can run."""

import json
from dataclasses import replace

import numpy as np

from pyengine.architectures import describe
from pyengine.architectures.export import as_gguf, as_hub
from pyengine.checkpoints import open_checkpoint
from pyengine.native import Executor, Plan
from support.models import FAMILIES, FULL, SLIDING, tiny_model, write_safetensors
from support.native import State

# Longer than a page, and than two windows.
TOKENS = [(7 * i * i + 3 * i + 5) % 288 for i in range(80)]
ORIGINAL = "original_max_position_embeddings"
YARN = {"rope_type": "yarn", "factor": 16.0, ORIGINAL: 64}
LONGROPE = {
    "type": "longrope",
    "short_factor": [1.0, 1.1, 1.3, 1.4, 1.7, 2.0],
    "long_factor": [1.2, 2.0, 3.0, 5.0, 8.0, 13.0],
}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
WINDOW = {"use_sliding_window": True, "sliding_window": 24}
VARIANTS = {family: {} for family in FAMILIES} | {
    "llama-biased-tied": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "llama-linear": {"rope_scaling": {"type": "linear", "factor": 4.0}},
    "llama-llama3": {"rope_scaling": LLAMA3 | {ORIGINAL: 64}},
    "llama-nested": {"rope_theta": None, "rope_parameters": LLAMA3 | {"rope_theta": 300.0}},
    "llama-mistral": {"model_type": "mistral", "sliding_window": 24},
    "llama-mixtral": {"model_type": "mixtral", "num_local_experts": 4, "rope_theta": None},
    "qwen2-window": WINDOW | {"max_window_layers": 1},
    "qwen3-yarn": {"rope_scaling": YARN},
    "qwen3-magnitude": {"rope_scaling": YARN | {"attention_factor": 1.1}},
    "qwen3-turns": {"rope_scaling": YARN | {"beta_fast": 4.0, "beta_slow": 0.25}},
    "qwen3moe-mixed": {"norm_topk_prob": None, "mlp_only_layers": [0]},
    "qwen35-interval": {"full_attention_interval": 2, "linear_num_value_heads": 2},
    "olmo2-olmo3": {
        "model_type": "olmo3",
        "num_hidden_layers": 4,
        "sliding_window": 24,
        "rope_scaling": YARN,
    },
    "gpt2-erf": {"activation_function": "gelu"},
    "gemma2-scaled": {"query_pre_attn_scalar": 12},
    "gemma3-linear": {
        "num_hidden_layers": 3,
        "sliding_window_pattern": 3,
        "rope_local_base_freq": 300.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "gemma4-dense": {
        "num_hidden_layers": 3,
        "layer_types": [SLIDING, SLIDING, FULL],
        "attention_k_eq_v": True,
        "final_logit_softcapping": None,
        "num_global_key_value_heads": 1,
        "num_kv_shared_layers": 0,
        "hidden_size_per_layer_input": 0,
    },
    "gemma4-experts": {
        "num_hidden_layers": 2,
        "layer_types": [SLIDING, FULL],
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "num_kv_shared_layers": 0,
        "hidden_size_per_layer_input": 0,
        "enable_moe_block": True,
        "num_experts": 6,
        "top_k_experts": 2,
        "moe_intermediate_size": 32,
    },
    "phi3-window": {"sliding_window": 24},
    "phi3-short": {"partial_rotary_factor": 0.75, "rope_scaling": LONGROPE, ORIGINAL: 256},
    "phi3-long": {"partial_rotary_factor": 0.75, "rope_scaling": LONGROPE, ORIGINAL: 64},
    "smollm3-interval": {"no_rope_layer_interval": 2},
    "lfm2-biased": {"conv_bias": True},
    "stablelm-biased": {"use_qkv_bias": True, "partial_rotary_factor": 1.0, "layer_norm_eps": 0.01},
    "nemotron-biased": {"attention_bias": True, "mlp_bias": True, "norm_eps": 0.01},
    "nemotron-wide": {"head_dim": 32, "partial_rotary_factor": 1.0},
    "exaone4-llama3": {"rope_scaling": LLAMA3 | {ORIGINAL: 64}, "tie_word_embeddings": True},
    "exaone4-hybrid": {  # llama.cpp gives windows only to a model of 64 layers
        "num_hidden_layers": 64,
        "sliding_window": 24,
        "sliding_window_pattern": "LLLG",
        "layer_types": [SLIDING, SLIDING, SLIDING, FULL] * 16,
        "rope_scaling": LLAMA3 | {ORIGINAL: 64},
    },
    "exaone4-period": {"sliding_window": 24, "sliding_window_pattern": 2, "layer_types": None},
}


def write_variant(variant, folder):
    return tiny_model(variant.partition("-")[0], folder, **VARIANTS[variant])


def network_of(source, **options):
    return describe(open_checkpoint(source), **options)


def hub_checkpoint(family, folder):
    return open_checkpoint(tiny_model(family, folder))


def gguf_checkpoint(family, folder):
    return open_checkpoint(write_gguf(network_of(tiny_model(family, folder)), folder / "m.gguf"))


def stating(checkpoint, keys):
    return replace(checkpoint, metadata=checkpoint.metadata | keys)


def logits_of(network, tokens=TOKENS, *, chunk=128, threads=1):
    """Drive the executor directly, so that only the description and the kernels are on trial."""
    plan = Plan([network.forward(len(tokens)).output], rows=chunk)
    executor = Executor(plan, threads)
    state = State(plan.layout)
    results = []
    for start in range(0, len(tokens), chunk):
        piece = tokens[start : start + chunk]
        results.append(executor.step([state.advance(piece)])[0].copy())
    return np.concatenate(results)


def write_gguf(network, path):
    """Write with the gguf package, as F32 and without a vocabulary."""
    import gguf

    network = as_gguf(network)
    writer = gguf.GGUFWriter(path, network.architecture)
    for key, value in network.metadata.items():
        if key != "general.architecture":
            kind = gguf.GGUFValueType.get_type(value)
            writer.add_key_value(
                key, value, gguf.GGUFValueType.UINT32 if type(value) is int else kind
            )
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(network.vocabulary_size)
    for name, tensor in network.tensors.items():
        writer.add_tensor(name, tensor.floats())
    return finish(writer, path)


def finish(writer, path):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_hub(network, folder):
    config, tensors = as_hub(network)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    arrays = {name: tensor.floats() for name, tensor in tensors.items()}
    write_safetensors(folder / "model.safetensors", arrays)
    return folder


def assert_close(logits, expected, tolerance=2e-3):
    """The error's RMS, as a share of the logits' spread. An F16 cache rounds by up to 2**-11."""
    error = np.sqrt(np.mean(np.square(logits - expected))) / np.std(expected)
    assert error < tolerance


def transformers_model(folder):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, Qwen3Config

    config = AutoConfig.from_pretrained(folder)
    if config.model_type == "qwen3_vl_text":  # it has no head of its own; on text it is a Qwen3
        config = Qwen3Config(**{k: v for k, v in config.to_dict().items() if k != "model_type"})
    model, report = AutoModelForCausalLM.from_pretrained(
        folder,
        config=config,
        dtype=torch.float32,
        attn_implementation="eager",
        output_loading_info=True,
    )
    assert not any(report.values()), report
    return model


def torch_logits(model, tokens=TOKENS):
    import torch

    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].numpy()


def llama_cpp_logits(path, tokens=TOKENS, **options):
    from llama_cpp import Llama

    model = Llama(
        str(path),
        n_ctx=256,
        n_threads=1,
        n_threads_batch=1,
        logits_all=True,
        verbose=False,
        **options,
    )
    model.eval(tokens)
    logits = model.scores[: len(tokens)].copy()
    model.close()
    return logits
