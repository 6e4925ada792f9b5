from collections.abc import Collection, Mapping
from typing import Any

MAX_NESTING: int

class Suspects:
    """What could serve in a control token, for one template and its tokenizer's `controls`."""

    def __init__(self, controls: Collection[str], template: str) -> None: ...

class Quoting:
    """One call's `values`, as `quoted`: a copy with every string marked, keys included."""

    mark: str
    quoted: dict[str, Any]

    def __init__(self, suspects: Suspects, values: Mapping[str, Any]) -> None: ...
    def unquote(self, text: str) -> str: ...
