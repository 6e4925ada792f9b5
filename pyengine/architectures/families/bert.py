"""BERT and RoBERTa: learned positions, and a LayerNorm after each sum."""

from dataclasses import replace

from pyengine.architectures.encoder import ENCODER, encoder
from pyengine.architectures.family import Family
from pyengine.architectures.layers import embeddings, feed_forward, norms
from pyengine.architectures.layers.attention import attention
from pyengine.architectures.layers.embeddings import embed_positions, embed_tokens, embed_types
from pyengine.architectures.layers.feed_forward import plain_feed_forward
from pyengine.architectures.layers.norms import layer_norm
from pyengine.architectures.layers.pooled import project
from pyengine.architectures.scope import Scope
from pyengine.architectures.settings import MAX_POSITIONS, Settings
from pyengine.architectures.translation import Keys, ModelType, Translation
from pyengine.checkpoints import Tensor
from pyengine.errors import ModelFileError
from pyengine.native import ops
from pyengine.native.graph import Value

PROJECTIONS = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_up", "ffn_down")
UNUSED_POSITIONS = 2  # RoBERTa counts from after its padding token's id, which is 1


def embed(model: Scope) -> Value:
    x = embed_tokens(model) + embed_types(model) + embed_positions(model)
    return layer_norm(x, model, "token_embd_norm")


def block(x: Value, scope: Scope) -> Value:
    x = layer_norm(x + attention(x, scope, rotate=None), scope, "attn_output_norm")
    return layer_norm(x + plain_feed_forward(x, scope), scope, "layer_output_norm")


def classifier(x: Value, model: Scope) -> Value:
    if not model.has("cls.weight"):
        raise ModelFileError(
            "This reranker lacks its pooler (cls.weight), without which its scores mean nothing. "
            "llama.cpp's converter leaves it out: load the original model, or `convert` that."
        )
    return ops.activate(project(x, model, "cls"), "tanh")


def roberta_context(config: Settings) -> Keys:
    rows = config.count("max_position_embeddings", least=UNUSED_POSITIONS + 1, most=MAX_POSITIONS)
    return {"context_length": rows - UNUSED_POSITIONS}


def without_unused_positions(tensor: Tensor) -> Tensor:
    is_table = tensor.name == embeddings.POSITION_TABLE and len(tensor.shape) == 2
    return tensor[UNUSED_POSITIONS:] if is_table else tensor


EMBEDDINGS = Translation(
    names={
        "embeddings.word_embeddings": "token_embd",
        "embeddings.token_type_embeddings": "token_types",
        "embeddings.position_embeddings": "position_embd",
        "embeddings.LayerNorm": "token_embd_norm",
    }
)
BLOCKS = Translation(
    block_names={
        "attention.self.query": "attn_q",
        "attention.self.key": "attn_k",
        "attention.self.value": "attn_v",
        "attention.output.dense": "attn_output",
        "attention.output.LayerNorm": "attn_output_norm",
        "intermediate.dense": "ffn_up",
        "output.dense": "ffn_down",
        "output.LayerNorm": "layer_output_norm",
    },
    counts={"intermediate_size": feed_forward.WIDTH},
    refused={"position_embedding_type": ["absolute"]},
    promised=lambda config: [f"{name}.bias" for name in PROJECTIONS],
)
LAYERS = (*ENCODER, EMBEDDINGS, BLOCKS, norms.LAYER_NORM, feed_forward.activation("gelu"))
POOLER = Translation(names={"pooler.dense": "cls", "classifier": "cls.output"})
ROBERTA_OWN = Translation(
    names={"classifier.dense": "cls", "classifier.out_proj": "cls.output"},
    to_gguf=roberta_context,
    refused={"pad_token_id": [1]},
    imported=without_unused_positions,
)

BERT = ModelType(
    "bert",
    [*LAYERS, POOLER],
    root="bert",
    blocks="encoder.layer",
    ignored=r"embeddings\.(position|token_type)_ids|lm_head\.|pooler\.|qa_outputs\.",
    defaults={"layer_norm_eps": 1e-12, "max_position_embeddings": 512},
)
ROBERTA = replace(BERT, name="roberta", translations=[*LAYERS, ROBERTA_OWN], root="roberta")
FAMILY = Family(
    encoder(block, embed=embed),
    [BERT, ROBERTA, replace(ROBERTA, name="xlm-roberta"), replace(ROBERTA, name="camembert")],
    defaults={feed_forward.ACTIVATION: "gelu"},
    context=embeddings.learned_context,
    eps_key=norms.LAYER_EPS,
    bidirectional=True,
    classifier=classifier,
)
