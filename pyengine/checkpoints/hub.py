"""Models on the Hugging Face hub: the cache first, then only the files that are needed."""

import contextlib
import tempfile
from collections.abc import Collection, Iterator
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath

from pyengine.checkpoints.checkpoint import Checkpoint
from pyengine.checkpoints.files import IncompleteFileError, MappedFile, damaged
from pyengine.checkpoints.folders import (
    CONFIG,
    INDEX_SUFFIX,
    TOKENIZER_FILES,
    choose_weights,
    open_path,
    read_weight_map,
    weight_files,
)
from pyengine.checkpoints.gguf_reader import read_metadata, split_names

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
HEADER_STEP_BYTES = 2**21


def open_repository(
    repository: str, file: str | None, revision: str | None, weights: bool
) -> Checkpoint:
    snapshot = cached_snapshot(repository, revision or "main")
    cached = find_cached(snapshot, file, weights) if snapshot else None
    checkpoint = open_path(cached, weights) if cached else None
    if checkpoint is None or lacks_companions(checkpoint):
        try:
            with explaining(repository, revision):
                checkpoint = download(repository, file, revision, weights)
        except ConnectionError:
            if checkpoint is None:
                raise
    if checkpoint.dialect == "hub":  # and so named after its folder, which here is a commit
        return replace(checkpoint, name=repository.partition("/")[2])
    return checkpoint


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


def lacks_companions(checkpoint: Checkpoint) -> bool:
    """Another program may have fetched the weights and left the rest."""
    read = checkpoint.read_file
    if checkpoint.dialect != "hub" or not checkpoint.tensors or read("adapter_config.json"):
        return False
    return not (read(CONFIG) and any(map(read, TOKENIZER_FILES)))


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


def download(repository: str, file: str | None, revision: str | None, weights: bool) -> Checkpoint:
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
        return open_path([get(name) for name in wanted][-1], weights)
    file = file or choose_weights(repository, names)
    if file not in names:
        offered = ", ".join(weight_files(names)) or "no model"
        raise FileNotFoundError(f"{repository} has no file {file}. It has {offered}.")
    if not weights and file.lower().endswith(".gguf"):
        return download_header(repository, split_names(file)[0], revision)
    if not file.lower().endswith(SELF_CONTAINED):
        for name in companions(names, PurePosixPath(file).parent):
            get(name)
    snapshot = get(file)
    for name in parts(snapshot, file):
        if name != file:
            get(name)
    return open_path(snapshot / file, weights)


def download_header(repository: str, file: str, revision: str | None) -> Checkpoint:
    """Receive a GGUF file only until its metadata is whole. The hub's cache cannot keep a part."""
    from huggingface_hub import get_session, hf_hub_url
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

    url, name = hf_hub_url(repository, file, revision=revision), f"{file} of {repository}"
    request = get_session().stream(
        "GET", url, headers=build_hf_headers(), follow_redirects=True, timeout=TIMEOUT_SECONDS
    )
    with request as response, tempfile.TemporaryFile() as spool:
        hf_raise_for_status(response)
        for chunk in response.iter_bytes(HEADER_STEP_BYTES):
            spool.write(chunk)
            spool.flush()
            with contextlib.suppress(IncompleteFileError):
                return read_metadata(PurePosixPath(file).stem, MappedFile(name, spool))
    raise damaged(name, "it ends within its metadata")


@contextlib.contextmanager
def explaining(repository: str, revision: str | None) -> Iterator[None]:
    """Restate the hub's errors, which run to many lines, as Python's own."""
    from huggingface_hub import errors

    transport = errors.HTTPError  # type: ignore[attr-defined]  # of whichever client it uses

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
    except (transport, errors.OfflineModeIsEnabled, errors.LocalEntryNotFoundError) as error:
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise ConnectionError(
            f"{repository} is not a local path and is not in the cache, and the hub did not "
            f"deliver it: {reason}"
        ) from error
