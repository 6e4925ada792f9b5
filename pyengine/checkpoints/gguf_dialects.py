"""GGUF as other programs write it, restated as llama.cpp's converter writes it today.

Each writer has one function here, and nothing else in pyengine knows of its habits. A file does
not name its writer, so each habit is recognised by its own traces. Unsloth exports through
llama.cpp's converter.
"""

import math
import re
from dataclasses import replace
from typing import Any

import numpy as np

from pyengine.checkpoints.checkpoint import Checkpoint
from pyengine.checkpoints.gguf_reader import StringArray

# Ollama keeps a model's other senses, and its drafting head, in the same file as its text part.
OLLAMA_OTHER_TENSORS = ("v.", "a.", "mm.", "mtp.", "model.vision_tower.")
OLLAMA_OTHER_KEYS = re.compile(r"(vision|audio|mm|image|video)[._]|spatial_merge_size|.*mrope_")
OLLAMA_KEYS = {
    "norm_top_k_prob": "expert_weights_norm",
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.extrapolation_factor": "rope.scaling.yarn_ext_factor",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
}
OLLAMA_TENSORS = {
    ".ssm_dt": ".ssm_dt.bias",
    ".ffn_gate_inp.per_expert_scale": ".ffn_down_exps.scale",
}
# Go writes a zero value for what a config does not state.
OLLAMA_UNSTATED = {
    "rope.scaling.type": ("", "default"),
    "rope.scaling.yarn_beta_fast": (0,),
    "rope.scaling.yarn_beta_slow": (0,),
}
TOKENS = "tokenizer.ggml.tokens"
PRE_TOKENIZER = "tokenizer.ggml.pre"
LLAMA3_END_OF_TURN = 128009
# Ollama keeps a model's template outside its file.
GEMMA3_TEMPLATE = (
    "{% for m in messages if m.role in ('user', 'assistant') %}"
    "<start_of_turn>{{ 'user' if m.role == 'user' else 'model' }}\n"
    "{{ m.content | trim }}<end_of_turn>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
)


class Draft:
    """A file's contents while they are restated. Files are untrusted, so no type is assumed."""

    def __init__(self, checkpoint: Checkpoint, architecture: str) -> None:
        self.architecture = architecture
        self.keys: dict[str, Any] = {}  # the architecture's own, without its prefix
        self.other_keys: dict[str, Any] = {}
        for key, value in checkpoint.metadata.items():
            own = key.removeprefix(f"{architecture}.")
            (self.other_keys if own == key else self.keys)[own] = value
        self.tensors = dict(checkpoint.tensors)

    def metadata(self) -> dict[str, Any]:
        own = {f"{self.architecture}.{key}": value for key, value in self.keys.items()}
        return self.other_keys | {"general.architecture": self.architecture} | own

    def number(self, key: str) -> float:
        """0 for a key that is absent or holds something else."""
        value = self.keys.get(key)
        return value if isinstance(value, int | float) and abs(value) < 1e30 else 0

    def counts(self, key: str) -> list[int]:
        """Empty for a key that is absent or holds something else."""
        value = self.keys.get(key)
        items = value.tolist() if isinstance(value, np.ndarray) else value
        return items if isinstance(items, list) and {*map(type, items)} == {int} else []

    def says(self, key: str, *values: object) -> bool:
        value = self.keys.get(key, self.other_keys.get(key))
        return isinstance(value, str | int | float | None) and value in values

    def shape(self, name: str) -> tuple[int, ...]:
        return self.tensors[name].shape if name in self.tensors else ()

    def rename(self, name: str, new_name: str) -> None:
        if name in self.tensors and new_name not in self.tensors:
            self.tensors[new_name] = self.tensors.pop(name).renamed(new_name)

    def split(self, name: str, upper: str, lower: str, lower_rows: int) -> None:
        """Replace a block's matrix by views of its upper and lower rows, under these names."""
        if len(self.shape(name)) != 2:
            return
        whole = self.tensors.pop(name)
        block = name.rsplit(".", 2)[0]
        for role, rows in (upper, whole[:-lower_rows]), (lower, whole[-lower_rows:]):
            self.tensors[f"{block}.{role}.weight"] = rows.renamed(f"{block}.{role}.weight")


def restate_gguf(checkpoint: Checkpoint) -> Checkpoint:
    """On the same files. Restating the result again changes nothing."""
    architecture = checkpoint.metadata.get("general.architecture")
    if not isinstance(architecture, str) or checkpoint.metadata.get("general.type") == "adapter":
        return checkpoint
    draft = Draft(checkpoint, architecture)
    _from_llama_cpp(draft)
    _from_ollama(draft)
    return replace(checkpoint, metadata=draft.metadata(), tensors=draft.tensors)


def _from_llama_cpp(draft: Draft) -> None:
    """Its converter's past and present oddities."""
    for name, tensor in list(draft.tensors.items()):
        if name.endswith(".attn_rot_embd"):  # rope's frequencies, which follow from the base
            del draft.tensors[name]
        elif name.endswith(".ffn_gate_inp_shexp.weight") and len(tensor.shape) == 1:
            draft.tensors[name] = tensor.reshaped(1, tensor.size)
        elif name.endswith(".attn_qkv_gate.weight"):  # two of Qwen3.5's matrices, joined
            draft.split(name, "attn_qkv", "attn_gate", int(draft.number("ssm.inner_size")))
        elif name.endswith(".ssm_beta_alpha.weight"):
            draft.split(name, "ssm_beta", "ssm_alpha", int(draft.number("ssm.time_step_rank")))
    if draft.says("rope.scaling.type", "yarn") and draft.number("rope.scaling.factor") > 1:
        _yarn_magnitude(draft)


def _yarn_magnitude(draft: Draft) -> None:
    """`attn_factor` multiplies YaRN's usual magnitude, and `yarn_attn_factor` replaces it."""
    usual = 1 + 0.1 * math.log(draft.number("rope.scaling.factor"))
    # A config's `attn_factor`, which only vLLM reads, is written as if it were the magnitude.
    if math.isclose(draft.number("rope.scaling.yarn_attn_factor") * usual, 1, rel_tol=1e-4):
        del draft.keys["rope.scaling.yarn_attn_factor"]
    # For OLMo 3, llama.cpp and Ollama wrote the whole magnitude as `attn_factor`. pyengine's own
    # files hold a true multiplier there, and always state the betas.
    stated = draft.number("rope.scaling.attn_factor")
    if stated and draft.architecture in ("olmo2", "olmo3"):
        has_betas = "rope.scaling.yarn_beta_fast" in draft.keys
        if not has_betas or math.isclose(stated, usual, rel_tol=1e-3):
            del draft.keys["rope.scaling.attn_factor"]
            draft.keys.setdefault("rope.scaling.yarn_attn_factor", stated)


def _from_ollama(draft: Draft) -> None:
    """The files of its library, and those that `ollama create` makes of a hub folder."""
    if mend := OLLAMA_FAMILIES.get(draft.architecture):
        mend(draft)  # first, while the traces are there
    keys = draft.keys
    for key in list(keys):
        if OLLAMA_OTHER_KEYS.match(key):
            del keys[key]
        elif key in OLLAMA_KEYS:
            keys.setdefault(OLLAMA_KEYS[key], keys.pop(key))
    for key, zero_values in OLLAMA_UNSTATED.items():
        if draft.says(key, *zero_values):
            del keys[key]
    if draft.says("rope.scaling.mscale", 1):
        del keys["rope.scaling.mscale"]
    for name in list(draft.tensors):
        if name.startswith(OLLAMA_OTHER_TENSORS):
            del draft.tensors[name]
        for ending, usual in OLLAMA_TENSORS.items():
            if name.endswith(ending):
                draft.rename(name, name.removesuffix(ending) + usual)


def _ollama_gemma3(draft: Draft) -> None:
    """Ollama's engine has Gemma 3's settings built in, so its files need not be right."""
    keys = draft.keys
    lacks_eps = "attention.layer_norm_rms_epsilon" not in keys
    has_vision = "vision.block_count" in keys or any(n.startswith("v.") for n in draft.tensors)
    if not (lacks_eps or has_vision or "rope.local.freq_base" in keys):
        return
    lacks_base = not keys.keys() & {"rope.freq_base", "rope.global.freq_base"}
    if "rope.freq_base" not in keys:  # the first converter wrote Gemma 2's cap, and never used it
        keys.pop("final_logit_softcapping", None)
    keys.setdefault("attention.layer_norm_rms_epsilon", 1e-6)
    # The models from 4B up are scaled. Their first files understate the context.
    is_large = draft.number("context_length") >= 131072 or (lacks_eps and lacks_base and has_vision)
    if is_large and "rope.scaling.type" not in keys:
        keys["rope.scaling.type"] = "linear"
        keys.setdefault("rope.scaling.factor", 8.0)
    draft.other_keys.setdefault("tokenizer.chat_template", GEMMA3_TEMPLATE)
    # The vocabulary may end in a token for pictures, which has no embedding.
    rows = next(iter(draft.shape("token_embd.weight")), 0)
    for key in (TOKENS, "tokenizer.ggml.scores", "tokenizer.ggml.token_type"):
        if 0 < rows < _length(draft.other_keys.get(key)):
            draft.other_keys[key] = draft.other_keys[key][:rows]


def _ollama_gemma4(draft: Draft) -> None:
    if draft.says("tokenizer.ggml.model", "llama") and "tokenizer.ggml.merges" in draft.other_keys:
        draft.other_keys["tokenizer.ggml.model"] = "gemma4"


def _ollama_lfm2(draft: Draft) -> None:
    if "output_norm.weight" not in draft.tensors:
        return
    draft.rename("output_norm.weight", "token_embd_norm.weight")
    draft.other_keys[PRE_TOKENIZER] = "lfm2"
    if shape := draft.shape("blk.0.ffn_gate.weight"):  # the key is the width before its rounding
        draft.keys["feed_forward_length"] = shape[0]


def _ollama_llama(draft: Draft) -> None:
    if head_size := draft.number("attention.head_dim"):
        # With that key, rope's size is the width over the heads, whatever a head's size is.
        draft.keys["rope.dimension_count"] = head_size
        del draft.keys["attention.head_dim"]
    # Mixtral's up and down projections may have each other's names.
    width = draft.number("embedding_length")
    for up in [name for name in draft.tensors if name.endswith("ffn_up_exps.weight")]:
        down = up.replace("_up_", "_down_")
        if draft.shape(up)[2:] != (width,) and draft.shape(down)[2:] == (width,):
            misnamed = draft.tensors.pop(up)
            draft.rename(down, up)
            draft.tensors[down] = misnamed.renamed(down)
    tokens = draft.other_keys.get(TOKENS, [])
    unnamed = draft.says(PRE_TOKENIZER, None, "default") and _length(tokens) > LLAMA3_END_OF_TURN
    if unnamed and tokens[LLAMA3_END_OF_TURN] == "<|eot_id|>":
        draft.other_keys[PRE_TOKENIZER] = "llama-bpe"


def _ollama_mistral3(draft: Draft) -> None:
    if draft.says(PRE_TOKENIZER, None, "default") and draft.says("tokenizer.ggml.model", "gpt2"):
        draft.other_keys[PRE_TOKENIZER] = "tekken"


def _ollama_olmo3(draft: Draft) -> None:
    draft.architecture = "olmo2"


def _ollama_qwen3moe(draft: Draft) -> None:
    if len(shape := draft.shape("blk.0.ffn_down_exps.weight")) == 3:
        draft.keys.setdefault("expert_feed_forward_length", shape[2])


def _ollama_qwen35(draft: Draft) -> None:
    keys = draft.keys
    if counts := draft.counts("attention.head_count_kv"):  # with 0 for each recurrent block
        keys["attention.head_count_kv"] = max(counts)
        if "full_attention_interval" not in keys and 0 in counts:
            keys.setdefault("attention.recurrent_layers", [count == 0 for count in counts])
    _ollama_rope_sections(draft)
    if draft.says("ssm.v_head_reordered", True):  # which is llama.cpp's order
        del keys["ssm.v_head_reordered"]


def _ollama_qwen3vl(draft: Draft) -> None:
    _ollama_rope_sections(draft)
    if taps := _length(draft.keys.get("vision.deepstack_visual_indexes")):
        draft.keys.setdefault("n_deepstack_layers", taps)


def _ollama_rope_sections(draft: Draft) -> None:
    """It has three names for them, and leaves out llama.cpp's empty fourth section."""
    for key in ("mrope_sections", "rope.mrope_section", "rope.dimension_sections"):
        if len(sections := draft.counts(key)) == 3:
            draft.keys["rope.dimension_sections"] = [*sections, 0]


def _length(value: object) -> int:
    """Of an array; 0 for anything else."""
    return len(value) if isinstance(value, list | np.ndarray | StringArray) else 0


OLLAMA_FAMILIES = {
    "gemma3": _ollama_gemma3,
    "gemma4": _ollama_gemma4,
    "lfm2": _ollama_lfm2,
    "llama": _ollama_llama,
    "mistral3": _ollama_mistral3,
    "olmo3": _ollama_olmo3,
    "qwen3moe": _ollama_qwen3moe,
    "qwen3vl": _ollama_qwen3vl,
    "qwen35": _ollama_qwen35,
    "qwen35moe": _ollama_qwen35,
}
