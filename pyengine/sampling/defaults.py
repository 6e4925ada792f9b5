"""The sampling that a model's makers recommend."""

import logging
import operator
from typing import TYPE_CHECKING, Any, cast

from pyengine.sampling.options import Options, check_option

if TYPE_CHECKING:
    from pyengine.checkpoints import Checkpoint

log = logging.getLogger(__name__)

GGUF_KEYS = {
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repeat_penalty": "general.sampling.penalty_repeat",
    "repeat_last_n": "general.sampling.penalty_last_n",
}
SUPPRESSED_KEY = "tokenizer.ggml.suppress_tokens"
_HUB_KEYS = {name: name for name in GGUF_KEYS} | {"repeat_penalty": "repetition_penalty"}
# A recommendation leaves out what transformers assumes, and GGUF files copy only what it states.
_UNSTATED = {"temperature": 1.0, "top_k": 50, "top_p": 1.0}


def recommended_options(checkpoint: "Checkpoint") -> Options:
    """What general.sampling.* or generation_config.json asks for; empty if they are silent."""
    stated = {name: checkpoint.metadata.get(key) for name, key in GGUF_KEYS.items()}
    if all(value is None for value in stated.values()):
        stated = _from_generation_config(checkpoint.read_json("generation_config.json"))
    options = {}
    for name, value in stated.items():
        if value is None:
            continue
        try:
            options[name] = check_option(name, 0 if (name, value) == ("top_k", -1) else value)
        except (TypeError, ValueError) as error:
            log.warning("Not following a recommendation of %s: %s", checkpoint.name, error)
    if options.keys() & _UNSTATED.keys():
        options = _UNSTATED | options
    if "repeat_penalty" in options:
        options.setdefault("repeat_last_n", -1)
    return cast(Options, options)


def suppressed_tokens(checkpoint: "Checkpoint", vocabulary_size: int) -> list[int]:
    """The tokens that the model must never write. Ids that it has no row for are passed over."""
    stated: Any = checkpoint.metadata.get(SUPPRESSED_KEY)
    if stated is None:
        stated = checkpoint.read_json("generation_config.json").get("suppress_tokens") or ()
    try:
        tokens = set(map(operator.index, stated))
    except TypeError:
        log.warning("Not following suppress_tokens of %s: it is no list of ids", checkpoint.name)
        return []
    return sorted(token for token in tokens if 0 <= token < vocabulary_size)


def _from_generation_config(config: dict[str, Any]) -> dict[str, Any]:
    stated = {name: config.get(key) for name, key in _HUB_KEYS.items()}
    if config.get("do_sample") is False:
        stated["temperature"] = 0.0
    elif config.get("do_sample") and stated["temperature"] is None:
        stated["temperature"] = _UNSTATED["temperature"]
    return stated
