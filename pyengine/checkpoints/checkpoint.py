"""What every container becomes: metadata and lazy, named tensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pyengine.checkpoints.files import MappedFile, json_object
from pyengine.checkpoints.tensor import Tensor

Dialect = Literal["gguf", "hub", "ggml", "nemo"]


class Tensors(dict[str, Tensor]):
    """Tensors by name. Asking for one that is not there suggests the nearest names."""

    def __missing__(self, name: str) -> Tensor:
        import difflib

        nearest = difflib.get_close_matches(str(name), self)
        hint = f" The nearest names are {', '.join(nearest)}." if nearest else ""
        raise KeyError(f"The checkpoint has no tensor {name}.{hint}")


@dataclass(frozen=True, eq=False, repr=False)
class Checkpoint:
    """An open model file or folder, of any model. Also a context manager."""

    name: str
    container: str
    """For display only: "GGUF v3", "safetensors", "PyTorch"..."""
    dialect: Dialect
    """Whose keys and tensor names these are. `as_language_model` leaves only gguf and hub."""
    metadata: dict[str, Any]
    tensors: dict[str, Tensor]
    files: tuple[MappedFile, ...] = ()
    assumed: frozenset[str] = frozenset()
    """The keys of `metadata` that the file does not state."""
    read_file: Callable[[str], bytes | None] = field(default=lambda name: None)
    """Gives a companion, such as tokenizer.json, by its relative name; None if there is none."""
    replaced: frozenset[str] = frozenset()
    """The tensors that came from `with_state_dict` and not from `files`."""
    projector: Callable[[], Path] | None = None
    """Gives the mmproj file that goes with a GGUF, and fetches it first if need be."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "tensors", Tensors(self.tensors))

    def __repr__(self) -> str:
        return f"Checkpoint({self.name!r}, {self.container}, {len(self.tensors)} tensors)"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def read_json(self, name: str) -> dict[str, Any]:
        """A companion that holds a JSON object; empty if there is no such file."""
        text = self.read_file(name)
        return {} if text is None else json_object(f"{name} of {self.name}", text)

    def state_dict(self, prefix: str = "") -> dict[str, NDArray[Any]]:
        """`Tensor.numpy()` of each tensor whose name starts with `prefix`, under its full name."""
        tensors = {name: t for name, t in self.tensors.items() if name.startswith(prefix)}
        if prefix and not tensors:
            raise KeyError(f"No tensor of {self.name} has a name that starts with {prefix}.")
        return {name: tensor.numpy() for name, tensor in tensors.items()}

    def with_state_dict(self, arrays: Mapping[str, ArrayLike]) -> Checkpoint:
        """A checkpoint on the same open files in which these tensors have other values.

        Writable arrays are copied: a later change to one would leave cached prompts stale.
        """
        given = {name: np.asarray(array) for name, array in arrays.items()}
        tensors = {
            name: Tensor.from_array(name, array.copy() if array.flags.writeable else array)
            for name, array in given.items()
        }
        if unknown := [name for name in tensors if name not in self.tensors]:
            raise KeyError(f"{self.name} has no tensor {', '.join(unknown)}.")
        if misshapen := [
            f"{name} is {tensor.shape}, not {self.tensors[name].shape}"
            for name, tensor in tensors.items()
            if tensor.shape != self.tensors[name].shape
        ]:
            raise ValueError(f"The state dict does not fit {self.name}: {'; '.join(misshapen)}.")
        return replace(self, tensors=self.tensors | tensors, replaced=self.replaced.union(tensors))

    def verify(self) -> None:
        """Raise if a file was truncated or overwritten since it was opened. Takes microseconds."""
        for file in self.files:
            file.verify()

    def close(self) -> None:
        """Close the files. Arrays that were handed out stay valid."""
        for file in self.files:
            file.close()
