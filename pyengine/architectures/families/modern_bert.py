"""ModernBERT: norms before each branch, rope, a gate, and a window in two blocks of three."""

from pyengine.architectures import usage
from pyengine.architectures.encoder import ENCODER, encoder
from pyengine.architectures.family import Family
from pyengine.architectures.layers import feed_forward, hub_rope, norms, rope, windows
from pyengine.architectures.layers.attention import attention
from pyengine.architectures.layers.embeddings import embed_tokens
from pyengine.architectures.layers.pooled import project
from pyengine.architectures.scope import Scope
from pyengine.architectures.settings import Settings, periodic, shortest_pattern
from pyengine.architectures.translation import Keys, ModelType, Translation, hub_block_count
from pyengine.native import ops
from pyengine.native.graph import Value

PERIOD = 3
HEAD_ACTIVATION = "classifier.activation"


def norm(x: Value, scope: Scope, name: str) -> Value:
    """LayerNorm, whose bias most of these models lack."""
    gain = scope.floats(f"{name}.weight", x.width)
    return scope.biased(ops.layer_norm(x, gain, scope.settings.number(norms.LAYER_EPS)), name)


def embed(model: Scope) -> Value:
    return norm(embed_tokens(model), model, "token_embd_norm")


def block(x: Value, scope: Scope) -> Value:
    x = x + attention(norm(x, scope, "attn_norm") if scope.index else x, scope)
    width = scope.count(feed_forward.WIDTH)
    gate, up = scope.linear(norm(x, scope, "ffn_norm"), "ffn_up", 2 * width).split(width, width)
    return x + scope.linear(feed_forward.activate(gate, scope) * up, "ffn_down", x.width)


def classifier(x: Value, model: Scope) -> Value:
    activation = model.settings.choice(HEAD_ACTIVATION, feed_forward.ACTIVATIONS, "gelu")
    return norm(ops.activate(project(x, model, "cls"), activation), model, "cls.norm")


def to_gguf(config: Settings) -> Keys:
    blocks = hub_block_count(config)
    period = config.count("global_attn_every_n_layers", PERIOD)
    sliding = windows.blocks_of_type(config, windows.SLIDING, periodic(period, blocks, first=True))
    poolings = {"cls": usage.FIRST, "mean": usage.MEAN}
    return {
        windows.LENGTH: config.count("local_attention"),
        windows.PATTERN: shortest_pattern(sliding, first=True),
        usage.SCORE_POOLING: config.choice("classifier_pooling", poolings, "cls"),
        HEAD_ACTIVATION: config.get("classifier_activation", "gelu"),
    }


OWN = Translation(
    names={
        "embeddings.tok_embeddings": "token_embd",
        "embeddings.norm": "token_embd_norm",
        "final_norm": "output_norm",
        "head.dense": "cls",
        "head.norm": "cls.norm",
        "classifier": "cls.output",
    },
    block_names={
        "attn_norm": "attn_norm",
        "attn.Wqkv": "attn_qkv",
        "attn.Wo": "attn_output",
        "mlp_norm": "ffn_norm",
        "mlp.Wi": "ffn_up",
        "mlp.Wo": "ffn_down",
    },
    counts={"intermediate_size": feed_forward.WIDTH},
    numbers={"norm_eps": norms.LAYER_EPS},
    to_gguf=to_gguf,
)
MODERN_BERT = ModelType(
    "modernbert",
    [
        *ENCODER,
        OWN,
        feed_forward.activation("gelu"),
        hub_rope.translation(by_layer=True, kinds={"default": hub_rope.KINDS["default"]}),
    ],
    ignored=r"decoder\.",
    spellings={"hidden_act": "hidden_activation"},
    synonyms={"global_rope_theta": "rope_theta", "local_rope_theta": "rope_local_base_freq"},
    # The tensors show which biases there are.
    unread={"attention_bias", "norm_bias", "position_embedding_type"},
    defaults={
        "local_attention": 128,
        "max_position_embeddings": 8192,
        "norm_eps": 1e-5,
        "rope_local_base_freq": 10000.0,
        "rope_theta": 160000.0,
    },
)
FAMILY = Family(
    encoder(block, embed=embed, norm=norm),
    [MODERN_BERT],
    defaults={
        feed_forward.ACTIVATION: "gelu",
        # llama.cpp's converter takes `norm_eps` for that of an RMSNorm.
        norms.LAYER_EPS: lambda settings: settings.number(norms.RMS_EPS, 1e-5),
        rope.BASE: 160000.0,
        rope.WINDOW_BASE: 10000.0,
        usage.SCORE_POOLING: usage.MEAN,
        windows.PATTERN: PERIOD,
        windows.FULL_FIRST: True,
    },
    eps_key=norms.LAYER_EPS,
    bidirectional=True,
    classifier=classifier,
)
