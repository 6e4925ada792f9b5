"""A fast LLM inference engine for CPU-only devices.

>>> model = pyengine.load("model.gguf")
>>> print(model.chat("Why is the sky blue?"))
"""

import logging
from importlib import import_module
from importlib.machinery import PathFinder
from typing import TYPE_CHECKING

from pyengine.errors import (
    ContextOverflowError,
    Error,
    InvalidReplyError,
    ModelFileError,
    UnsupportedModelError,
)
from pyengine.version import __version__

if TYPE_CHECKING:
    from pyengine.checkpoints import Checkpoint, Tensor, open_checkpoint
    from pyengine.conversion import convert
    from pyengine.library.fetching import pull
    from pyengine.library.inventory import CachedModel, list_models, remove_model
    from pyengine.model import Model, inspect, load
    from pyengine.native.limits import MachineLimits, machine_limits
    from pyengine.runtime.calls.job import Job
    from pyengine.runtime.calls.stream import Stream
    from pyengine.runtime.info import MemoryEstimate, ModelInfo, PhaseProfile
    from pyengine.runtime.loading.settings import LOAD_SETTINGS, LoadSettings
    from pyengine.runtime.reply import Delta, Reply, Timings, Usage
    from pyengine.sampling import OPTIONS, Grammar, Logprob, Option, Options
    from pyengine.tasks.scoring import Score
    from pyengine.text import Tokenizer, load_tokenizer
    from pyengine.text.tools import ToolCall

__all__ = [
    "LOAD_SETTINGS",
    "OPTIONS",
    "CachedModel",
    "Checkpoint",
    "ContextOverflowError",
    "Delta",
    "Error",
    "Grammar",
    "InvalidReplyError",
    "Job",
    "LoadSettings",
    "Logprob",
    "MachineLimits",
    "MemoryEstimate",
    "Model",
    "ModelFileError",
    "ModelInfo",
    "Option",
    "Options",
    "PhaseProfile",
    "Reply",
    "Score",
    "Stream",
    "Tensor",
    "Timings",
    "Tokenizer",
    "ToolCall",
    "UnsupportedModelError",
    "Usage",
    "__version__",
    "convert",
    "inspect",
    "list_models",
    "load",
    "load_tokenizer",
    "machine_limits",
    "open_checkpoint",
    "pull",
    "remove_model",
]

# Imported on first use, so that a program pays only for the parts that it needs.
_HOMES = {
    "checkpoints": ("Checkpoint", "Tensor", "open_checkpoint"),
    "conversion": ("convert",),
    "library.fetching": ("pull",),
    "library.inventory": ("CachedModel", "list_models", "remove_model"),
    "model": ("Model", "inspect", "load"),
    "native.limits": ("MachineLimits", "machine_limits"),
    "runtime.calls.job": ("Job",),
    "runtime.info": ("MemoryEstimate", "ModelInfo", "PhaseProfile"),
    "runtime.loading.settings": ("LOAD_SETTINGS", "LoadSettings"),
    "runtime.reply": ("Delta", "Reply", "Timings", "Usage"),
    "tasks.scoring": ("Score",),
    "runtime.calls.stream": ("Stream",),
    "sampling": ("OPTIONS", "Grammar", "Logprob", "Option", "Options"),
    "text": ("Tokenizer", "load_tokenizer"),
    "text.tools": ("ToolCall",),
}

if PathFinder.find_spec("kernels", [f"{__path__[0]}/native"]) is None:
    raise ImportError(
        "This copy of pyengine is an uncompiled checkout. Start Python in another folder to use "
        "the installed one, or compile this one with `pip install -e .`."
    )

logging.getLogger(__name__).addHandler(logging.NullHandler())

if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> object:
        for home, names in _HOMES.items():
            if name in names:
                globals()[name] = getattr(import_module(f"pyengine.{home}"), name)
                return globals()[name]
        raise AttributeError(f"module 'pyengine' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
