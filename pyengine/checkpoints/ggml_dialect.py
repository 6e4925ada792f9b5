"""Restates a legacy GGML model with GGUF's keys and tensor names."""

import re
from dataclasses import replace
from typing import Any

from pyengine.checkpoints.checkpoint import Checkpoint
from pyengine.checkpoints.files import damaged
from pyengine.checkpoints.layout import by_name
from pyengine.checkpoints.tensor import Tensor
from pyengine.errors import ModelFileError, UnsupportedModelError

LLAMA_NAMES = {
    "tok_embeddings": "token_embd",
    "norm": "output_norm",
    "output": "output",
    "attention_norm": "attn_norm",
    "attention.wq": "attn_q",
    "attention.wk": "attn_k",
    "attention.wv": "attn_v",
    "attention.wo": "attn_output",
    "ffn_norm": "ffn_norm",
    "feed_forward.w1": "ffn_gate",
    "feed_forward.w2": "ffn_down",
    "feed_forward.w3": "ffn_up",
}
GPT2_NAMES = {
    "wte": "token_embd",
    "wpe": "position_embd",
    "ln_f": "output_norm",
    "lm_head": "output",
    "ln_1": "attn_norm",
    "attn/c_attn": "attn_qkv",
    "attn/c_proj": "attn_output",
    "ln_2": "ffn_norm",
    "mlp/c_fc": "ffn_up",
    "mlp/c_proj": "ffn_down",
}
LLAMA_NAME = re.compile(r"(?:layers\.(?P<layer>\d+)\.)?(?P<role>.+)\.weight")
GPT2_NAME = re.compile(r"model/(?:h(?P<layer>\d+)/)?(?P<role>.+?)(?:/[gwb])?")
CODE_LLAMA_TOKENS = 32016
NORMAL = 1
UNKNOWN = 2
CONTROL = 3
UNUSED = 5
BYTE = 6
# GPT-2 spells a byte as its Latin-1 character if that is visible, else as one from U+0100 on.
INVISIBLE_BYTES = [*range(33), *range(127, 161), 173]
BYTE_LETTERS = {byte: 256 + rank for rank, byte in enumerate(INVISIBLE_BYTES)}


def restate_ggml(checkpoint: Checkpoint) -> Checkpoint:
    gpt2 = "n_ctx" in checkpoint.metadata
    pattern, roles = (GPT2_NAME, GPT2_NAMES) if gpt2 else (LLAMA_NAME, LLAMA_NAMES)
    renamed = (t.renamed(gguf_name(t.name, pattern, roles)) for t in checkpoint.tensors.values())
    tensors = by_name(checkpoint.name, renamed)
    if tensors and "token_embd.weight" not in tensors and "blk.0.ffn_up.weight" not in tensors:
        raise UnsupportedModelError(
            f"{checkpoint.name} is neither Llama nor GPT-2, the legacy GGML models that can run."
        )
    stated, assumed, vocabulary = (gpt2_facts if gpt2 else llama_facts)(checkpoint, tensors)
    architecture = "gpt2" if gpt2 else "llama"
    stated |= {
        "block_count": checkpoint.metadata["n_layer"],
        "embedding_length": checkpoint.metadata["n_embd"],
        "attention.head_count": checkpoint.metadata["n_head"],
    }
    if "blk.0.ffn_up.weight" in tensors:
        stated["feed_forward_length"] = tensors["blk.0.ffn_up.weight"].shape[0]
    metadata = {
        "general.architecture": architecture,
        **{f"{architecture}.{key}": value for key, value in (stated | assumed).items()},
        **{f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()},
    }
    guesses = frozenset(f"{architecture}.{key}" for key in assumed)
    return replace(checkpoint, dialect="gguf", metadata=metadata, tensors=tensors, assumed=guesses)


def gguf_name(name: str, pattern: re.Pattern[str], roles: dict[str, str]) -> str:
    """An unknown name stays as it is, for the architecture to report."""
    parts = pattern.fullmatch(name)
    if not parts or parts["role"] not in roles:
        return name
    layer = f"blk.{parts['layer']}." if parts["layer"] else ""
    return f"{layer}{roles[parts['role']]}.{'bias' if name.endswith('/b') else 'weight'}"


Facts = tuple[dict[str, Any], dict[str, Any], dict[str, Any]]  # stated, assumed, the tokenizer's


def llama_facts(checkpoint: Checkpoint, tensors: dict[str, Tensor]) -> Facts:
    header = checkpoint.metadata
    width = header["n_embd"]
    heads = header["n_head"]
    if not 0 < heads <= width or width % heads:
        raise damaged(checkpoint.name, f"its width of {width} does not divide into {heads} heads")
    table = tensors.get("token_embd.weight")
    keys = tensors.get("blk.0.attn_k.weight")
    if table and table.shape[-1] < width:
        raise ModelFileError(
            f"{checkpoint.name} is one slice of a model that an early llama.cpp cut into several "
            "files. Such sets cannot be read; use a single file of this model."
        )
    kv_heads = keys.shape[0] // (width // heads) if keys else heads
    # n_rot is left out, because llama.cpp turned the whole head of every such file.
    stated = {"attention.head_count_kv": kv_heads}
    if header["n_vocab"] == CODE_LLAMA_TOKENS:
        context = 16384
        eps = 1e-5
        base = 1e6
    elif kv_heads != heads:  # grouped queries came with Llama 2
        context = 4096
        eps = 1e-5
        base = 1e4
    else:  # between LLaMA's 1e-6 and Llama 2's 1e-5, whose files look alike
        context = 2048
        eps = 5e-6
        base = 1e4
    assumed = {
        "context_length": context,
        "attention.layer_norm_rms_epsilon": eps,
        "rope.freq_base": base,
    }
    return stated, assumed, sentencepiece_vocabulary(header["tokens"], header.get("scores"))


def sentencepiece_vocabulary(pieces: list[bytes], scores: list[float] | None) -> dict[str, Any]:
    spelled = [spell_piece(token, piece) for token, piece in enumerate(pieces)]
    return {
        "model": "llama",
        "tokens": [spelling for spelling, _ in spelled],
        "token_type": [kind for _, kind in spelled],
        # SentencePiece numbers its pieces by falling score, but for those of spaces alone.
        "scores": scores
        or [-1e9 if not p.strip(b" ") and p[1:] else -float(t) for t, p in enumerate(pieces)],
        "unknown_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }


def spell_piece(token: int, piece: bytes) -> tuple[str, int]:
    if token < 3:
        return (("<unk>", UNKNOWN), ("<s>", CONTROL), ("</s>", CONTROL))[token]
    if token < 259 and piece == bytes([token - 3]):
        return f"<0x{piece[0]:02X}>", BYTE
    if not piece:
        return f"[PAD{token}]", UNUSED
    return piece.decode(errors="replace").replace(" ", "▁"), NORMAL


def gpt2_facts(checkpoint: Checkpoint, tensors: dict[str, Tensor]) -> Facts:
    """Also turns the matrices in `tensors` that early converters left as [in, out]."""
    header = checkpoint.metadata
    fused = tensors.get("blk.0.attn_qkv.weight")
    if fused and fused.shape == (header["n_embd"], 3 * header["n_embd"]):
        for name, tensor in tensors.items():
            if name.endswith(("attn_qkv.weight", "attn_output.weight", "ffn_up.weight")):
                tensors[name] = tensor.transposed()
    for name, tensor in tensors.items():
        if name.endswith(".bias") or "_norm" in name:  # TensorFlow's may have further axes of 1
            tensors[name] = tensor.reshaped(tensor.size)
    tokens = [piece.decode("latin-1").translate(BYTE_LETTERS) for piece in header["tokens"]]
    end = tokens.index("<|endoftext|>") if "<|endoftext|>" in tokens else None
    vocabulary = {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": tokens,
        "token_type": [CONTROL if token == end else NORMAL for token in range(len(tokens))],
        **({} if end is None else {"bos_token_id": end, "eos_token_id": end}),
    }
    return {"context_length": header["n_ctx"]}, {"attention.layer_norm_epsilon": 1e-5}, vocabulary
