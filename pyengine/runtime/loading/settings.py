"""The settings of `load` and `inspect`, defined once for the API, the command and the ranks."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import wraps
from typing import (
    TYPE_CHECKING,
    Annotated,
    Literal,
    ParamSpec,
    TypeAlias,
    TypedDict,
    TypeVar,
    get_args,
)

from pyengine.arguments import check_count, hint_for

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

    from pyengine.architectures import LoraSource
    from pyengine.checkpoints import Checkpoint, Source
    from pyengine.text import EndTokens

P = ParamSpec("P")
R = TypeVar("R")
KvType: TypeAlias = Literal["F16", "Q8_0"]

MOST_THREADS = 256
_LONGEST_CONTEXT = 2**31 - 1

# The keywords of llama-cpp-python's Llama and Llama.from_pretrained, and what to do here.
_ELSEWHERE = {
    "model_path repo_id model": "pass the path or hub id first, as `source`",
    "filename": "use file",
    "n_ctx": "use context_length, or leave it out for the model's own",
    "n_threads n_threads_batch": "use threads",
    "type_k type_v": "use kv_type='Q8_0'",
    "lora_path lora_scale": "use lora=(path, scale)",
    "draft_model": "prompt lookup is on by default, and draft takes a smaller model",
    "chat_format chat_handler": "the model's template is used, or Jinja text as chat_template",
    "clip_model_path mmproj mmproj_path": "use projector",
    "rope_freq_base": "use overrides={'rope_base': ...}",
    "kv_overrides rope_freq_scale rope_scaling_type yarn_ext_factor yarn_attn_factor "
    "yarn_beta_fast yarn_beta_slow yarn_orig_ctx": "use overrides",
    "seed": "give seed to chat or generate",
    "last_n_tokens_size": "give repeat_last_n to chat or generate",
    "pooling_type": "give pooling to embed",
    "embedding": "leave it out: every model has embed",
    "logits_all": "leave it out: every model has logits and score",
    "verbose no_perf": "leave it out: nothing is printed, and the logger is named pyengine",
    "local_dir local_dir_use_symlinks": "leave it out: HF_HOME says where downloads are kept",
    "n_gpu_layers main_gpu split_mode tensor_split offload_kqv op_offload": (
        "leave it out: pyengine runs on the CPU"
    ),
    "n_batch n_ubatch use_mmap use_mlock flash_attn swa_full numa lora_base spm_infill "
    "attention_type additional_files": "leave it out: pyengine needs no such setting",
    "vocab_only": "call pyengine.load_tokenizer",
}


class InspectSettings(TypedDict, total=False):
    """The keywords of `inspect`, which `load` takes too."""

    file: Annotated[str | None, "Which file to take from a folder or hub repository"]
    revision: Annotated[str | None, "A branch, tag or commit of a hub repository"]
    projector: Annotated[
        "Source | None", "The mmproj file, for pictures (default: the one beside it)"
    ]
    context_length: Annotated[int | None, "Most tokens in a prompt and its reply together"]
    threads: Annotated[int | None, "Threads to compute with (default: the fast cores)"]
    quantize: Annotated[str | None, "Turn the weights into this type, such as Q8_0 or Q4_K_M"]
    kv_type: Annotated[KvType, "F16, or Q8_0 for a KV cache of about half the size"]
    memory_limit: Annotated[int | str | None, "Stay within this much memory, such as 900MB"]
    reserved_memory: Annotated[int | str | None, "Leave this much of it to the rest of the program"]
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


def without_choice_of_file(settings: LoadSettings) -> LoadSettings:
    """For a checkpoint that has been opened by them."""
    return settings | {"file": None, "revision": None}


def taking(known: Collection[str]) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Refuse other keywords. It is a decorator so as to speak before a missing `source` does."""

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        @wraps(function)
        def checked(*arguments: P.args, **keywords: P.kwargs) -> R:
            for name in keywords:
                if name != "source" and name not in known:
                    hint = hint_for(name, known, _ELSEWHERE)
                    raise TypeError(f"{function.__name__} has no setting {name!r}; {hint}")
            return function(*arguments, **keywords)

        listing = "".join(f"        {name}: {LOAD_SETTINGS[name]}.\n" for name in known)
        checked.__doc__ = f"{(function.__doc__ or '').rstrip()}\n\n    Keyword Args:\n{listing}"
        return checked

    return decorate
