"""EmbeddingGemma: Gemma 3, in which each token sees both ways."""

from dataclasses import replace

from pyengine.architectures.decoder import STACK
from pyengine.architectures.encoder import ENCODER, encoder
from pyengine.architectures.families import gemma2, gemma3
from pyengine.architectures.family import Family
from pyengine.architectures.layers.norms import rms_norm

MARKER = "use_bidirectional_attention"
OWN_STACK = STACK._replace(refused={MARKER: [True]})
LAYERS = [OWN_STACK if each is STACK else each for each in gemma3.GEMMA3.translations]
EMBEDDING_GEMMA = replace(
    gemma3.GEMMA3,
    translations=[*LAYERS, *ENCODER],
    wrapper=None,
    marker=MARKER,
)
FAMILY = Family(
    encoder(gemma3.block, embed=gemma2.embed, norm=rms_norm),
    [EMBEDDING_GEMMA],
    defaults=gemma3.FAMILY.defaults,
    bidirectional=True,
)
