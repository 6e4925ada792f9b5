"""What goes wrong with the hub, in one line each."""

import contextlib
import errno
from collections.abc import Iterator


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
