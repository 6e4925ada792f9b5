from collections.abc import Iterable, Iterator

def end_of_strings(data: bytes | memoryview, position: int, count: int, width: int) -> int:
    """Where `count` strings end, each after a length of `width` bytes. Past the data if cut."""

def decode_strings(encoded: bytes, width: int) -> Iterator[str]: ...
def pack_strings(strings: Iterable[str]) -> bytes:
    """Each string in UTF-8, after its length in eight bytes."""
