"""Models on the Hugging Face hub: the cache first, then only the files that are needed."""

import contextlib
import errno
import glob
import json
import logging
import tempfile
from collections.abc import Collection, Iterator
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath

from pyengine.checkpoints.checkpoint import Checkpoint
from pyengine.checkpoints.files import IncompleteFileError, MappedFile, damaged
from pyengine.checkpoints.folders import (
    INDEX_SUFFIX,
    TOKENIZER_FILES,
    choose_weights,
    open_path,
    read_weight_map,
    weight_files,
)
from pyengine.checkpoints.gguf_reader import read_metadata, split_names

logger = logging.getLogger(__name__)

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
# The library lists a commit's files only in `hf download` and `snapshot_download`.
OUR_LISTINGS = ".pyengine"
LIBRARY_LISTINGS = "trees"
TIMEOUT_SECONDS = 10
HEADER_STEP_BYTES = 2**21


def open_repository(
    repository: str, file: str | None, revision: str | None, weights: bool
) -> Checkpoint:
    snapshot = cached_snapshot(repository, revision or "main")
    cached = find_cached(repository, snapshot, file, weights) if snapshot else None
    if snapshot is None or cached is None:
        checkpoint = download(repository, file, revision, weights)
    elif doubt := doubt_about(snapshot, cached, file):
        try:
            checkpoint = download(repository, file, snapshot.name, weights)
        except OSError as error:
            cause = error.__cause__ or error
            logger.warning("Using the cached %s, although %s: %s", repository, doubt, gist(cause))
            checkpoint = open_path(snapshot / cached, weights)
    else:
        checkpoint = open_path(snapshot / cached, weights)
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
    return snapshot if commit and snapshot.is_dir() else None


def listing_path(snapshot: Path, folder: str) -> Path:
    return snapshot.parents[1] / folder / f"{snapshot.name}.json"


def listed_files(snapshot: Path) -> set[str] | None:
    """All that the commit has on the hub, if a download has recorded that."""
    for folder in OUR_LISTINGS, LIBRARY_LISTINGS:
        with contextlib.suppress(FileNotFoundError, ValueError, KeyError):
            return set(json.loads(listing_path(snapshot, folder).read_bytes())["files"])
    return None


def find_cached(repository: str, snapshot: Path, file: str | None, weights: bool) -> str | None:
    """The name of what to open, if it is there. The empty name is the folder, for its tokenizer."""
    held = {path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()}
    names = listed_files(snapshot) or held
    if not weights and not file and names.intersection(TOKENIZER_FILES):
        return "" if held.intersection(TOKENIZER_FILES) else None
    if not file and weight_files(names):
        file = choose_weights(repository, names)
    return file if file in held and held.issuperset(parts(snapshot, file)) else None


def doubt_about(snapshot: Path, cached: str, file: str | None) -> str | None:
    """Another program, or an interrupted download, may have left out files that change replies."""
    if file and file.lower().endswith(SELF_CONTAINED):
        return None
    if (names := listed_files(snapshot)) is None:
        return "it may be incomplete"
    missing = [name for name in companions(names, cached) if not (snapshot / name).is_file()]
    return f"it lacks {', '.join(missing)}" if missing else None


def parts(snapshot: Path, name: str) -> list[str]:
    """The files that hold the weights behind `name`, which is already in the snapshot."""
    if not name.endswith(INDEX_SUFFIX):
        return split_names(name)
    shards = set(read_weight_map(snapshot / name).values())
    return sorted(str(PurePosixPath(name).parent / shard) for shard in shards)


def companions(names: Collection[str], file: str) -> list[str]:
    if file.lower().endswith(SELF_CONTAINED):
        return []
    folder = PurePosixPath(file).parent
    return sorted(
        name
        for name in names
        for pattern in (*COMPANIONS, *COMPANION_FOLDERS)
        if fnmatch(name, glob.escape(f"{folder}/").removeprefix("./") + pattern)
        and name.count("/") == str(folder / pattern).count("/")
    )


def download(repository: str, file: str | None, revision: str | None, weights: bool) -> Checkpoint:
    from huggingface_hub import model_info

    with explaining(repository, revision):
        info = model_info(repository, revision=revision, timeout=TIMEOUT_SECONDS)
        names = {sibling.rfilename for sibling in info.siblings or ()}
        if weights or file or names.isdisjoint(TOKENIZER_FILES):
            file = file or choose_weights(repository, names)
            if file not in names:
                offered = ", ".join(weight_files(names)) or "no model"
                raise FileNotFoundError(f"{repository} has no file {file}. It has {offered}.")
            if not weights and file.lower().endswith(".gguf"):
                return download_header(repository, split_names(file)[0], info.sha)
        path = download_files(repository, revision, info.sha, names, file or "")
    return open_path(path, weights)


def download_files(
    repository: str, revision: str | None, commit: str | None, names: set[str], file: str
) -> Path:
    """All come from one commit, even if the branch moves meanwhile."""
    from huggingface_hub import hf_hub_download

    def get(name: str) -> Path:
        """Download a file, and return the snapshot that it is in."""
        return Path(hf_hub_download(repository, name, revision=commit)).parents[name.count("/")]

    wanted = companions(names, file) + ([file] if file else [])
    snapshot = [get(name) for name in wanted][-1]
    for name in parts(snapshot, file) if file else ():
        get(name)
    listing = listing_path(snapshot, OUR_LISTINGS)
    listing.parent.mkdir(exist_ok=True)
    listing.write_text(json.dumps({"files": sorted(names)}))
    # This points the cache's branch at the commit: last, so that it never leads to half a model.
    hf_hub_download(repository, wanted[0], revision=revision)
    return snapshot / file


def download_header(repository: str, file: str, revision: str | None) -> Checkpoint:
    """Receive a GGUF file only until its metadata is whole. The hub's cache cannot keep a part."""
    from huggingface_hub import get_session, hf_hub_url
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

    url = hf_hub_url(repository, file, revision=revision)
    name = f"{file} of {repository}"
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
    from huggingface_hub import constants, errors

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
        # The library reports a refusal of a file as a fault of the network.
        cause = error.__cause__ if isinstance(error.__cause__, transport) else error
        if getattr(getattr(cause, "response", None), "status_code", None) in (401, 403):
            raise PermissionError(
                f"The hub refuses your token for {repository}. Check the spelling; then run "
                "`hf auth login` or set HF_TOKEN, with one that may read it."
            ) from error
        raise ConnectionError(
            f"{repository} is not a local path and is not in the cache, and the hub did not "
            f"deliver it: {gist(cause)}"
        ) from error
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise
        advice = f"Free some in {constants.HF_HUB_CACHE}, or set HF_HOME to a larger disk."
        raise OSError(errno.ENOSPC, f"There is no space for {repository}. {advice}") from error


def gist(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
