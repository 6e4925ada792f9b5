"""Tiny encoders with random weights, as hub folders. Writing one needs no torch."""

import json
import string

import numpy as np

from support.models import write_safetensors

WIDTH = 64
HIDDEN = 96
BLOCKS = 4
CONTEXT = 160
SPECIALS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
LETTERS = string.ascii_lowercase + string.digits
PIECES = [
    *SPECIALS,
    *LETTERS,
    *string.punctuation,
    *(f"##{each}" for each in LETTERS),
    "the",
    "##ing",
]
COMMON = {
    "hidden_size": WIDTH,
    "intermediate_size": HIDDEN,
    "num_hidden_layers": BLOCKS,
    "num_attention_heads": 2,
    "max_position_embeddings": CONTEXT,
    "vocab_size": len(PIECES),
}
CONFIGS = {
    "bert": {"model_type": "bert", "architectures": ["BertModel"]},
    "bert-reranker": {
        "model_type": "bert",
        "architectures": ["BertForSequenceClassification"],
        "id2label": {"0": "LABEL_0"},
    },
}


def write_encoder(folder, name="bert"):
    """`name` is "bert" or "bert-reranker"."""
    folder.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(0)
    arrays = {}
    for module, shape in _bert_modules(scores=name == "bert-reranker").items():
        values = random.normal(size=shape)
        arrays[f"{module}.weight"] = 1 + values / 5 if len(shape) == 1 else values / shape[1] ** 0.5
        if not module.endswith("_embeddings"):
            arrays[f"{module}.bias"] = random.normal(size=shape[0]) / 10
    arrays = {key: each.astype(np.float32) for key, each in arrays.items()}
    write_safetensors(folder / "model.safetensors", arrays)
    write_json(folder / "config.json", COMMON | CONFIGS[name])
    (folder / "vocab.txt").write_text("\n".join(PIECES) + "\n")
    return folder


def write_json(path, document):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(document))


def write_modules(folder, pooling, *dense, width=WIDTH, prompts=None, **pooling_config):
    """What sentence-transformers saves. Each of `dense` is a width and an activation's class."""
    paths = {"": "Transformer", "1_Pooling": "Pooling"}
    config = {"word_embedding_dimension": width, "pooling_mode_mean_tokens": False}
    config |= {f"pooling_mode_{pooling}": True} | pooling_config
    write_json(folder / "1_Pooling/config.json", config)
    random = np.random.default_rng(1)
    for number, (rows, activation) in enumerate(dense, 2):
        path = f"{number}_Dense"
        paths[path] = "Dense"
        biased = activation != "Identity"
        config = {"in_features": width, "out_features": rows, "bias": biased}
        config["activation_function"] = f"torch.nn.{activation}"
        write_json(folder / path / "config.json", config)
        arrays = {"linear.weight": random.normal(size=(rows, width)).astype(np.float32) / 8}
        if biased:
            arrays["linear.bias"] = random.normal(size=rows).astype(np.float32)
        write_safetensors(folder / path / "model.safetensors", arrays)
        width = rows
    modules = [
        {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for i, (path, kind) in enumerate(paths.items())
    ]
    write_json(folder / "modules.json", modules)
    write_json(folder / "config_sentence_transformers.json", prompts or {})
    return folder


def _bert_modules(*, scores):
    body = {
        "embeddings.word_embeddings": (len(PIECES), WIDTH),
        "embeddings.position_embeddings": (CONTEXT, WIDTH),
        "embeddings.token_type_embeddings": (2, WIDTH),
        "embeddings.LayerNorm": (WIDTH,),
        "pooler.dense": (WIDTH, WIDTH),
    }
    block = {
        **{f"attention.self.{each}": (WIDTH, WIDTH) for each in ("query", "key", "value")},
        "attention.output.dense": (WIDTH, WIDTH),
        "attention.output.LayerNorm": (WIDTH,),
        "intermediate.dense": (HIDDEN, WIDTH),
        "output.dense": (WIDTH, HIDDEN),
        "output.LayerNorm": (WIDTH,),
    }
    for index in range(BLOCKS):
        body |= {f"encoder.layer.{index}.{name}": shape for name, shape in block.items()}
    if not scores:
        return body
    return {f"bert.{name}": shape for name, shape in body.items()} | {"classifier": (1, WIDTH)}
