import mmap

class GuardedMap(mmap.mmap):
    @property
    def faulted(self) -> bool:
        """Whether a read has met a part of the file that is gone. All reads then give zeros."""

def renew_guard() -> None:
    """Take SIGBUS back if the program has since installed or removed a handler of its own."""

def map_file(descriptor: int) -> GuardedMap:
    """All of a file that is not empty, read-only, and guarded for as long as the map lives."""
