"""The settings of `load` and `inspect`, defined once for the API, the command and the ranks."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Literal, TypeAlias, TypedDict, get_args

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

    from pyengine.architectures import LoraSource
    from pyengine.checkpoints import Checkpoint, Source
    from pyengine.text import EndTokens

KvType: TypeAlias = Literal["F16", "Q8_0"]

MOST_THREADS = 256
_LONGEST_CONTEXT = 2**31 - 1


class InspectSettings(TypedDict, total=False):
    """The keywords of `inspect`, which `load` takes too."""

    file: Annotated[str | None, "Which file to take from a folder or hub repository"]
    revision: Annotated[str | None, "A branch, tag or commit of a hub repository"]
    context_length: Annotated[int | None, "Most tokens in a prompt and its reply together"]
    threads: Annotated[int | None, "Threads to compute with (default: the fast cores)"]
    quantize: Annotated[str | None, "Turn the weights into this type, such as Q8_0 or Q4_K_M"]
    kv_type: Annotated[KvType, "F16, or Q8_0 for a KV cache of about half the size"]
    memory_limit: Annotated[int | str | None, "Stay within this much memory, such as 900MB"]
    overrides: Annotated[
        Mapping[str, object] | None, "Hyperparameters that the file lacks or has wrong"
    ]


class LoadSettings(InspectSettings, total=False):
    """The keywords of `load`. None means unset."""

    tokenizer: Annotated["Source | None", "A path or hub id to take the tokenizer from"]
    chat_template: Annotated[str | None, "A Jinja template to use in place of the model's"]
    eos: Annotated["EndTokens | None", "The ids or spellings of the tokens that end a reply"]
    cache_dir: Annotated[
        str | os.PathLike[str] | None, "Keep computed prompts in this folder, for later runs"
    ]
    lora: Annotated["LoraSource | None", "A PEFT folder or GGUF adapter, and perhaps its scale"]
    draft: Annotated["Source | Checkpoint | None", "A smaller model that drafts tokens for this"]
    comm: Annotated["Intracomm | None", "An mpi4py communicator whose ranks share the layers"]
    split: Annotated[Sequence[float] | None, "Each rank's share of the weights (default: equal)"]
    rank_timeout: Annotated[float | None, "Seconds for which a rank may be silent (default: 30)"]


# Each setting's help, by its name.
LOAD_SETTINGS: Mapping[str, str] = {
    name: hint.__metadata__[0] for name, hint in LoadSettings.__annotations__.items()
}


def check_settings(settings: LoadSettings) -> None:
    """Raise for what is wrong whatever the model, before a file is opened or fetched."""
    check_count("context_length", settings.get("context_length"), _LONGEST_CONTEXT)
    check_count("threads", settings.get("threads"), MOST_THREADS)
    if (kv_type := settings.get("kv_type")) not in (None, *get_args(KvType)):
        raise ValueError(f"kv_type must be 'F16' or 'Q8_0', not {kv_type!r}")
    if settings.get("cache_dir") == "":
        raise ValueError("cache_dir is empty. Name a folder, or leave it out.")
    for name in ("split", "rank_timeout"):
        if settings.get(name) is not None and settings.get("comm") is None:
            raise ValueError(
                f"{name} is for a model on several ranks: it needs comm (or --pipeline)"
            )


def check_names(given: Mapping[str, object], known: Mapping[str, object]) -> None:
    for name in given:
        if name not in known:
            raise TypeError(f"unknown setting {name!r}; the settings are {', '.join(known)}")


def check_count(name: str, value: int | None, most: int, least: int = 1) -> None:
    if value is None:
        return
    if not isinstance(value, int) or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if not least <= value <= most:
        raise ValueError(f"{name} must be from {least} to {most}, not {value}")
