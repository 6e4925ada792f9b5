"""Models on the Hugging Face hub: the cache first, then only the files that are needed."""

import contextlib
from collections.abc import Collection, Iterator
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath

from pyengine.checkpoints.folders import (
    CONFIG,
    INDEX_SUFFIX,
    TOKENIZER_FILES,
    choose_weights,
    read_weight_map,
    weight_files,
)
from pyengine.checkpoints.gguf_reader import split_names

COMPANIONS = (
    *TOKENIZER_FILES,
    "*config.json",
    "added_tokens.json",
    "chat_template.j*",
    "config_sentence_transformers.json",
    "merges.txt",
    "modules.json",
    "special_tokens_map.json",
)
COMPANION_FOLDERS = ("additional_chat_templates/*.jinja", "[0-9]_*/config.json")
SELF_CONTAINED = (".gguf", ".ggml", ".nemo")
TIMEOUT_SECONDS = 10


def fetch(repository: str, file: str | None, revision: str | None, weights: bool) -> Path:
    """The local path of the model's file, or of its folder if that has no need of weights."""
    snapshot = cached_snapshot(repository, revision or "main")
    cached = find_cached(snapshot, file, weights) if snapshot else None
    if cached and has_companions(cached):
        return cached
    try:
        with explaining(repository, revision):
            return download(repository, file, revision, weights)
    except ConnectionError:
        if cached:
            return cached
        raise


def cached_snapshot(repository: str, revision: str) -> Path | None:
    # The library's own look-up would import its HTTP client, which is slow to load.
    from huggingface_hub.constants import HF_HUB_CACHE

    root = Path(HF_HUB_CACHE, "--".join(["models", *repository.split("/")]))
    reference = root / "refs" / revision
    commit = reference.read_text().strip() if reference.is_file() else revision
    snapshot = root / "snapshots" / commit
    return snapshot if snapshot.is_dir() else None


def find_cached(snapshot: Path, file: str | None, weights: bool) -> Path | None:
    names = {
        path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()
    }
    if not weights and not file and names.intersection(TOKENIZER_FILES):
        return snapshot
    found = [file] if file else weight_files(names)
    if len(found) == 1 and found[0] in names and names.issuperset(parts(snapshot, found[0])):
        return snapshot / found[0]
    return None


def has_companions(cached: Path) -> bool:
    """Another program may have fetched the weights and left the rest."""
    if cached.is_dir() or cached.name.lower().endswith(SELF_CONTAINED):
        return True
    beside = {path.name for path in cached.parent.iterdir()}
    return "adapter_config.json" in beside or (
        CONFIG in beside and not beside.isdisjoint(TOKENIZER_FILES)
    )


def parts(snapshot: Path, name: str) -> list[str]:
    """The files that hold the weights behind `name`, which is already in the snapshot."""
    if not name.endswith(INDEX_SUFFIX):
        return split_names(name)
    shards = set(read_weight_map(snapshot / name).values())
    return sorted(str(PurePosixPath(name).parent / shard) for shard in shards)


def companions(names: Collection[str], folder: PurePosixPath) -> list[str]:
    return [
        name
        for name in names
        for pattern in (*COMPANIONS, *COMPANION_FOLDERS)
        if fnmatch(name, str(folder / pattern))
        and name.count("/") == str(folder / pattern).count("/")
    ]


def download(repository: str, file: str | None, revision: str | None, weights: bool) -> Path:
    from huggingface_hub import hf_hub_download, model_info

    info = model_info(repository, revision=revision, timeout=TIMEOUT_SECONDS)
    names = {sibling.rfilename for sibling in info.siblings or ()}

    def get(name: str) -> Path:
        """Download a file, and return the snapshot that it is in."""
        path = Path(hf_hub_download(repository, name, revision=revision))
        return path.parents[name.count("/")]

    if not weights and not file and names.intersection(TOKENIZER_FILES):
        # The tokenizer comes last, so that a cache which has it has the rest.
        wanted = sorted(companions(names, PurePosixPath()), key=TOKENIZER_FILES.__contains__)
        return [get(name) for name in wanted][-1]
    file = file or choose_weights(repository, names)
    if file not in names:
        offered = ", ".join(weight_files(names)) or "no model"
        raise FileNotFoundError(f"{repository} has no file {file}. It has {offered}.")
    if not file.lower().endswith(SELF_CONTAINED):
        for name in companions(names, PurePosixPath(file).parent):
            get(name)
    snapshot = get(file)
    for name in parts(snapshot, file):
        if name != file:
            get(name)
    return snapshot / file


@contextlib.contextmanager
def explaining(repository: str, revision: str | None) -> Iterator[None]:
    """Restate the hub's errors, which run to many lines, as Python's own."""
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError as error:
        raise PermissionError(
            f"{repository} is gated. Accept its terms on its hub page, then run `hf auth login`."
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise FileNotFoundError(
            f"{repository} is neither a local path nor a model on the hub. Check the spelling; "
            "for a private model, run `hf auth login`."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise FileNotFoundError(f"{repository} has no revision {revision}.") from error
    except (errors.HTTPError, errors.OfflineModeIsEnabled, errors.LocalEntryNotFoundError) as error:
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise ConnectionError(
            f"{repository} is not a local path and is not in the cache, and the hub did not "
            f"deliver it: {reason}"
        ) from error
