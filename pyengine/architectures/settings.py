"""Checked reading of hyperparameters, from GGUF metadata or a config. Files are untrusted."""

from __future__ import annotations

import reprlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from pyengine.errors import ModelFileError, UnsupportedModelError

# Far above any real model, and low enough that describing a false one is quick and small.
MAX_LAYERS = 512
MAX_HEADS = 1024
MAX_TAPS = 16
MAX_WIDTH = 2**18
MAX_POSITIONS = 2**31 - 1

Choice = TypeVar("Choice")


@dataclass(frozen=True, eq=False)
class Settings:
    """The keys under `prefix`. A key without a default is required; null counts as absent."""

    values: Mapping[str, Any]
    prefix: str = ""
    overridden: Collection[str] = ()
    """The caller set these, so a fault is not the file's."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """For absent keys. A function among them is called with these settings."""
    spellings: Mapping[str, str] = field(default_factory=dict)
    """The file's own names for some keys."""
    read: dict[str, Any] = field(default_factory=dict)
    """Each key that was asked for, and what the file said."""

    def get(self, key: str, default: Any = None) -> Any:
        key = self.spellings.get(key, key)
        value = self.values.get(self.prefix + key)
        if isinstance(value, np.ndarray | np.generic):
            value = value.tolist()
        self.read[key] = value
        if value is None:
            value = self.defaults.get(key, default)
        return value(self) if callable(value) else value

    def count(
        self, key: str, default: int | None = None, *, least: int = 1, most: int = MAX_WIDTH
    ) -> int:
        """An integer. A default of 0 means "off", and lets the file say 0 as well."""
        return self._count(key, self.get(key, default), 0 if default == 0 else least, most)

    def count_in_block(
        self, key: str, block: int, default: int | None = None, least: int = 1
    ) -> int:
        """One block's integer, of a key that is stated either for each block or once for all."""
        value = self.get(key, default)
        if isinstance(value, list):
            value = self.items(key, self.count("block_count"))[block]
        return self._count(key, value, least, MAX_WIDTH)

    def number(self, key: str, default: float | None = None) -> float:
        """A positive float. A default of 0 means "off", and lets the file say 0 as well."""
        value = self.get(key, default)
        return 0.0 if value == default == 0 else self._number(key, value)

    def numbers(self, key: str, length: int) -> list[float]:
        return [self._number(key, each) for each in self.items(key, length)]

    def flag(self, key: str, default: bool) -> bool:
        value = self.get(key, default)
        if value not in (True, False):
            raise self.fault(key, value, "true or false")
        return bool(value)

    def items(self, key: str, length: int) -> list[Any]:
        value = self.get(key)
        if not isinstance(value, list) or len(value) != length:
            raise self.fault(key, value, f"a list of {length}")
        return value

    def texts(self, key: str) -> list[str]:
        value = self.get(key, [])
        is_list = isinstance(value, Sequence) and not isinstance(value, str)
        if not is_list or not all(isinstance(each, str) for each in value):
            raise self.fault(key, value, "a list of strings")
        self.read[key] = list(value) or None  # a GGUF's are lazy, and would not show in a digest
        return list(value)

    def pattern(self, key: str, layers: int, period: int, *, first: bool = False) -> list[bool]:
        """A flag for each layer, stated as a list or as the period of `periodic`."""
        value = self.get(key, period)
        if isinstance(value, list):
            return [bool(each) for each in self.items(key, layers)]
        return periodic(self._count(key, value, 0, MAX_WIDTH), layers, first=first)

    def choice(self, key: str, meanings: Mapping[Any, Choice], default: Any = None) -> Choice:
        """The meaning of a value, which is refused if it has none here."""
        value = self.get(key, default)
        if isinstance(value, str | int) and value in meanings:
            return meanings[value]
        raise unsupported(self.prefix + self.spellings.get(key, key), value, meanings)

    def section(self, key: str) -> dict[str, Any]:
        value = self.get(key, {})
        if not isinstance(value, dict):
            raise self.fault(key, value, "an object")
        return value

    def refuse(self, features: Mapping[str, Sequence[Any]]) -> None:
        """Refuse what is not built: each key must be absent or have one of its harmless values."""
        for key, harmless in features.items():
            if (value := self.get(key)) is not None and value not in harmless:
                raise unsupported(self.prefix + key, value, harmless or ["models without it"])

    def fault(self, key: str, value: object, wanted: str) -> Exception:
        key = self.spellings.get(key, key)
        found = "missing" if value is None else reprlib.repr(value)
        if key in self.overridden:
            return ValueError(f"The override of {key} is {found}; it must be {wanted}.")
        problem = f"The model's {self.prefix}{key} is {found}; it must be {wanted}."
        if value is None and self.prefix:  # a GGUF's key, so an override can supply it
            problem += f' If you know it, pass overrides={{"{key}": ...}}.'
        return ModelFileError(problem)

    def _count(self, key: str, value: object, least: int, most: int) -> int:
        if type(value) is not int or not least <= value <= most:
            raise self.fault(key, value, f"an integer from {least} to {most}")
        return value

    def _number(self, key: str, value: Any) -> float:
        if type(value) not in (int, float) or not 1e-30 <= value <= 1e30:
            raise self.fault(key, value, "a positive number")
        return float(value)


def unsupported(what: str, value: object, supported: Collection[object]) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"The model's {what} is {reprlib.repr(value)}, which pyengine does not support. "
        f"Supported: {', '.join(map(str, supported))}."
    )


def periodic(period: int, layers: int, *, first: bool = False) -> list[bool]:
    """True for all layers but the last, or the `first`, of each period. One of 0 never ends."""
    return [period == 0 or (i if first else i + 1) % period != 0 for i in range(layers)]


def shortest_pattern(flags: list[bool], *, first: bool = False) -> int | list[bool]:
    """The flags as a period where they have one, since llama.cpp reads little else."""
    periods = range(len(flags) + 1)
    return next(
        (each for each in periods if flags == periodic(each, len(flags), first=first)), flags
    )
