"""Which file of a folder or repository is the model, judged by the files' names."""

import re
from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from typing import NamedTuple

from pyengine.checkpoints.gguf_reader import SPLIT_NAME, split_names
from pyengine.errors import ModelFileError

INDEX_SUFFIX = ".index.json"
WEIGHT_SUFFIXES = (".gguf", ".ggml", ".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".nemo")
TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
# What transformers looks for, in its order.
USUAL_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
USUAL_ADAPTERS = ("adapter_model.safetensors", "adapter_model.bin")
# Published beside a model, but none: vision projectors, drafting heads, importance matrices.
ACCESSORY = re.compile(
    r"mmproj|(^|/)(\.|training_args|(mtp|dflash|eagle3)[-/])|(^|/)imatrix[^/]*$"
    r"|^(?!.*q\d).*imatrix\.gguf$",
    re.IGNORECASE,
)
# Each of these is taken only where there is no ordinary file, and none that is listed before it.
LAST_RESORTS = (
    r"(^|/)consolidated",  # a second copy, under Mistral's or Meta's tensor names
    r"(?<![a-z])(lora|adapter)(?![a-z])",
    r"(^|/)(optimizer|scheduler|scaler|rng_state|random_states|value_head|openvino|tokenizer)"
    r"|_optim_states",
)
QUANTIZATION = re.compile(
    r"(?<![a-z0-9])(UD-)?([IT]?Q\d\w*|B?FP?(16|32)|[MN][XV]FP4\w*)(?![a-z0-9])", re.IGNORECASE
)
# Words that mark another recipe for the same model and type, as in Unsloth's UD-Q4_K_M.
RECIPE_WORDS = {"ud", "i", "i1", "imat", "imatrix"}


class Wanted(NamedTuple):
    """What the user has said about the file to open."""

    file: str | None = None  # a name or a glob
    tag: str | None = None  # the Q4_K_M of "owner/repo:Q4_K_M"
    weights: bool = True  # False where a tokenizer is enough
    adapter: bool = False


def choose(
    source: str, sizes: Mapping[str, int], wanted: Wanted, default_tags: Iterable[str] = ()
) -> str:
    """The name of the file to open, or "" if the tokenizer's own files are enough.

    `sizes` has every file, with 0 for a size that is unknown. For a tag that no GGUF has, the
    result is the original weights if there are any, from which the caller may make that type.
    """
    if wanted.file:
        return _only(source, sizes, matching(sizes, wanted.file), f"file {wanted.file}")
    if wanted.tag and (found := tagged(sizes, wanted.tag)):
        return _only(source, sizes, found, wanted.tag)
    if not wanted.weights and any(name in sizes for name in TOKENIZER_FILES):
        return ""
    if wanted.tag:
        originals = weight_files([name for name in sizes if not is_gguf(name)])
        return _only(source, sizes, originals, f"{wanted.tag} file")
    if wanted.adapter and (adapter := _first_of(USUAL_ADAPTERS, sizes)):
        return adapter
    found = weight_files(sizes)
    if not found:
        raise ModelFileError(
            f"{source} holds no model: it has no GGUF, GGML, safetensors, PyTorch or NeMo file."
        )
    defaults = (tagged(found, tag) for tag in default_tags)
    return _only(source, sizes, next(filter(None, defaults), _plainest(found)), "model")


def weight_files(names: Collection[str]) -> list[str]:
    """The files that have the best claim to be the model."""
    if usual := _first_of(USUAL_WEIGHTS, names):
        return [usual]
    candidates = model_files(names)
    best = min(map(_rank, candidates), default=None)
    found = [name for name in candidates if _rank(name) == best]
    adapter = _first_of(USUAL_ADAPTERS, found)
    return [adapter] if adapter else found


def model_files(names: Iterable[str]) -> list[str]:
    """All that may hold a model. A split GGUF counts once, as the first of its parts there."""
    firsts: dict[str, str] = {}
    for name in sorted(names):
        if name.lower().endswith((*WEIGHT_SUFFIXES, INDEX_SUFFIX)) and not ACCESSORY.search(name):
            firsts.setdefault(unsplit(name) + str(is_split(name)), name)
    return list(firsts.values())


def matching(names: Collection[str], pattern: str) -> list[str]:
    """The file of that name, or else the models that the glob matches, in any case or subfolder."""
    if pattern in names:
        return [pattern]

    def matches(name: str) -> bool:
        path = PurePosixPath(unsplit(name))
        spellings = (name, PurePosixPath(name).name, str(path), path.name)
        return any(fnmatchcase(each.lower(), pattern.lower()) for each in spellings)

    found = list(filter(matches, names))
    return sorted(found) if ACCESSORY.search(pattern) else _plainest(weight_files(found))


def tagged(names: Iterable[str], tag: str) -> list[str]:
    """The GGUF models with `tag` in their path as a whole word: Q6_K is not in Q6_K_L."""
    word = re.compile(rf"(?<![a-z0-9]){re.escape(tag)}(?!\w)", re.IGNORECASE)
    models = list(filter(is_gguf, model_files(names)))
    named = [name for name in models if PurePosixPath(name).name.lower() == tag.lower()]
    return named or _plainest([name for name in models if word.search(unsplit(name))])


def tag_of(name: str, names: Collection[str]) -> str:
    """A short tag that picks the GGUF file `name` among `names`."""
    short = (quantization_of(name), PurePosixPath(unsplit(name)).stem)
    picking = (tag for tag in short if tag and tagged(names, tag) == [name])
    return next(picking, PurePosixPath(name).name)


def quantization_of(name: str) -> str:
    """The type that a file's name states, or ""."""
    stated = [found[0] for found in QUANTIZATION.finditer(name)]
    return stated[-1].upper() if stated else ""


def is_last_resort(name: str) -> bool:
    return _rank(name)[0] > 0


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def is_split(name: str) -> bool:
    return SPLIT_NAME.fullmatch(name) is not None


def unsplit(name: str) -> str:
    """The name without its "-00001-of-00003"."""
    named = SPLIT_NAME.fullmatch(name)
    return named[1] + named[4] if named else name


def _rank(name: str) -> tuple[int, bool]:
    """Lower is better. An index comes before the shards that it lists."""
    resorts = (n for n, kind in enumerate(LAST_RESORTS, 1) if re.search(kind, name.lower()))
    return max(resorts, default=0), not name.endswith(INDEX_SUFFIX)


def _first_of(usual: Iterable[str], names: Collection[str]) -> str | None:
    return next((name for name in usual if name in names), None)


def _plainest(names: list[str]) -> list[str]:
    """One of `names` if the others are only its split form or other recipes for it, else all."""

    def words(name: str) -> set[str]:
        return set(re.split(r"[-./]", unsplit(name).lower()))

    if not names:
        return names
    plainest = min(names, key=lambda name: (len(words(name)), is_split(name)))
    alike = all(words(name) ^ words(plainest) <= RECIPE_WORDS for name in names)
    return [plainest] if alike else names


def _only(source: str, sizes: Mapping[str, int], found: list[str], what: str) -> str:
    if not found:
        offered = _offer(model_files(sizes), sizes) or "no model"
        raise FileNotFoundError(f"{source} has no {what}. It has {offered}.")
    if len(found) > 1:
        tag = f", or add :{tag_of(found[0], sizes)} to its name" if is_gguf(found[0]) else ""
        raise ValueError(
            f"{source} holds several models: {_offer(found, sizes)}. Choose a `file`{tag}."
        )
    return found[0]


def _offer(names: Iterable[str], sizes: Mapping[str, int]) -> str:
    totals = {name: sum(sizes.get(part, 0) for part in split_names(name)) for name in names}
    return ", ".join(
        f"{name} ({size / 1e6:,.0f} MB)" if size > 5e5 else name for name, size in totals.items()
    )
