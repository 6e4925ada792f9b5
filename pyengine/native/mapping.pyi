import mmap

class GuardedMap(mmap.mmap):
    @property
    def faulted(self) -> bool:
        """Whether a read has met a part of the file that is gone. All reads then give zeros."""

def map_file(descriptor: int) -> GuardedMap:
    """All of a file that is not empty, read-only, and guarded for as long as the map lives."""
