"""Qwen3: each head's query and key is normalized before rope."""

from pyengine.architectures.decoder import decoder
from pyengine.architectures.families import qwen2
from pyengine.architectures.family import Family
from pyengine.architectures.layers import rope
from pyengine.architectures.layers.attention import attention
from pyengine.architectures.layers.feed_forward import gated_feed_forward
from pyengine.architectures.layers.norms import head_rms_norm, rms_norm
from pyengine.architectures.scope import Scope
from pyengine.architectures.translation import ModelType
from pyengine.native.graph import Value


def block(x: Value, scope: Scope) -> Value:
    x = x + attention(rms_norm(x, scope, "attn_norm"), scope, norm=head_rms_norm)
    return x + gated_feed_forward(rms_norm(x, scope, "ffn_norm"), scope)


QWEN3 = ModelType("qwen3", qwen2.LAYERS, defaults=qwen2.DEFAULTS | {"head_dim": 128})
FAMILY = Family(decoder(block), [QWEN3], defaults={rope.BASE: 1e6})
