"""From logits to a token: the options, the sampler, and grammars that constrain it."""

from pyengine.sampling.defaults import (
    GGUF_KEYS,
    SUPPRESSED_KEY,
    recommended_options,
    suppressed_tokens,
)
from pyengine.sampling.grammars import Grammars
from pyengine.sampling.logprobs import Logprob, token_logprob
from pyengine.sampling.options import (
    OPTIONS,
    Grammar,
    Option,
    Options,
    check_option,
    resolve_options,
)
from pyengine.sampling.sampler import Sampler

__all__ = [
    "GGUF_KEYS",
    "OPTIONS",
    "SUPPRESSED_KEY",
    "Grammar",
    "Grammars",
    "Logprob",
    "Option",
    "Options",
    "Sampler",
    "check_option",
    "recommended_options",
    "resolve_options",
    "suppressed_tokens",
    "token_logprob",
]
