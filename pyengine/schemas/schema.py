"""A schema that is ready for use, by those who write its grammar and those who check a value."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from pyengine.errors import InvalidReplyError
from pyengine.schemas.json_schema import JsonSchema
from pyengine.schemas.standard import standard_form
from pyengine.schemas.time_limit import time_limit

_SECONDS_TO_COMPILE = 20
_SECONDS_TO_CHECK = 2


class Schema:
    """`root` is in standard form, and must not be changed."""

    def __init__(self, root: JsonSchema) -> None:
        self.root = root

    def target(self, reference: str) -> Any:
        return self.root["$defs"][reference.removeprefix("#/$defs/")]

    def fits(self, value: Any, parts: list[Any]) -> bool:
        """Whether a value is valid under all of these parts of the schema."""
        from pyengine.schemas.validation import first_error

        return first_error({"allOf": parts, "$defs": self.root["$defs"]}, value) is None

    def check(self, value: Any, what: str) -> None:
        """Raises InvalidReplyError, which calls the value `what`, unless it is valid."""
        from pyengine.schemas.validation import first_error

        try:
            with time_limit(_SECONDS_TO_CHECK):
                error = first_error(self.root, value)
        except (TimeoutError, RecursionError):
            raise InvalidReplyError(
                f"{what} cannot be checked: a 'pattern' or '$ref' of the schema takes too long"
            ) from None
        if error is not None:
            raise InvalidReplyError(
                f"{what} breaks the schema's {error.validator or 'false'!r} at "
                f"{error.json_path:.100}: {error.message:.200}"
            )


def schema_of(given: Mapping[str, Any], from_python: bool = False) -> Schema:
    """Equal schemas give the same object. `from_python` if it describes one of Python's types."""
    try:
        text = json.dumps(dict(given), allow_nan=from_python)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"the schema is not JSON: {error}") from None
    return _schema_of_text(text, from_python)


@lru_cache(maxsize=256)
def _schema_of_text(text: str, from_python: bool) -> Schema:
    with compiling():
        given = json.loads(text, parse_constant=lambda name: None)  # an infinite bound is none
        return Schema(standard_form(given, from_python))


@contextmanager
def compiling() -> Iterator[None]:
    """Turns endless work on a schema into a ValueError."""
    try:
        with time_limit(_SECONDS_TO_COMPILE):
            yield
    except TimeoutError:
        raise ValueError("the schema takes too long to compile; simplify it") from None
    except RecursionError:
        raise ValueError("the schema is too deep, or a $ref leads straight to itself") from None


def object_of(members: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """A grammar cannot keep a model from repeating a key that the model itself made up."""
    result: dict[str, Any] = {}
    for key, value in members:
        if result.setdefault(key, value) != value:
            raise InvalidReplyError(f"the reply gives the key {key!r:.80} two values")
    return result


def _finite(text: str) -> float:
    if math.isinf(number := float(text)):
        raise InvalidReplyError(f"the reply has a number that no float can hold: {text:.80}")
    return number


DECODER = json.JSONDecoder(object_pairs_hook=object_of, parse_float=_finite)
