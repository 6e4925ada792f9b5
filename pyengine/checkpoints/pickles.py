"""Reads a pickle as data. `pickle` is not used, and nothing is imported or called."""

import pickletools
import re
from dataclasses import dataclass
from typing import Any

from pyengine.checkpoints.archives import reading
from pyengine.checkpoints.files import Region
from pyengine.errors import ModelFileError

MOST_OPERATIONS = 4_000_000
LITERAL = re.compile(r"(SHORT_)?BIN(UNICODE|BYTES|STRING)8?|BININT[12]?|LONG[14]|BINFLOAT")
LITERALS = {opcode.name for opcode in pickletools.opcodes if LITERAL.fullmatch(opcode.name)}
CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}


@dataclass(frozen=True)
class Global:
    """The dotted name of a class, function or constant."""

    name: str


@dataclass(eq=False)
class Call:
    """An object that Python would make by calling `name`, and then give `state`."""

    name: str
    arguments: tuple[Any, ...]
    state: Any = None


def read_pickle(region: Region, allowed: re.Pattern[str], start: int = 0) -> tuple[Any, int]:
    """The pickle at `start`, and where it ends. Persistent ids become calls of "persistent_id"."""
    machine = Machine(region.name, allowed)
    with reading(region) as stream:
        stream.seek(start)
        for opcode, argument, _ in pickletools.genops(stream):
            machine.step(opcode.name, argument)
        return machine.stack.pop(), stream.tell()


class Machine:
    """The part of pickle's stack machine that protocols 2 to 5 use for plain data."""

    def __init__(self, source: str, allowed: re.Pattern[str]) -> None:
        self.source, self.allowed = source, allowed
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: dict[int, Any] = {}
        self.operations = 0

    def count(self, operations: int) -> None:
        self.operations += operations
        if self.operations > MOST_OPERATIONS:
            raise ValueError(f"its pickle has more than {MOST_OPERATIONS:,} operations")

    def copy(self, items: Any) -> tuple[Any, ...]:
        """Each item counts as an operation: a pickle can refer to one list any number of times."""
        self.count(len(items))
        return tuple(items)

    def step(self, opcode: str, argument: Any) -> None:
        self.count(1)
        match opcode:
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                self.memo[len(self.memo) if argument is None else argument] = self.stack[-1]
            case "MARK":
                self.marks.append(len(self.stack))
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = self.pop(1 if opcode == "APPEND" else None)
                self.stack[-1].extend(items)
            case "SETITEM" | "SETITEMS":
                items = self.pop(2 if opcode == "SETITEM" else None)
                self.stack[-1].update(zip(map(key, items[::2]), items[1::2], strict=True))
            case "BUILD":
                state = self.stack.pop()
                if isinstance(self.stack[-1], Call):  # a state dict's own state is only versions
                    self.stack[-1].state = state
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                self.stack.append(argument if opcode in LITERALS else self.make(opcode, argument))

    def make(self, opcode: str, argument: Any) -> Any:
        match opcode:
            case "BINGET" | "LONG_BINGET":
                return self.memo[argument]
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                return self.pop(None if opcode == "TUPLE" else int(opcode[-1]))
            case "EMPTY_LIST" | "EMPTY_SET":
                return []
            case "EMPTY_DICT":
                return {}
            case "GLOBAL" | "INST":
                return self.name(argument.replace(" ", "."))
            case "STACK_GLOBAL":
                return self.name(".".join(self.pop(2)))
            case "BINPERSID":
                return Call("persistent_id", self.copy(self.stack.pop()))
            case "REDUCE" | "NEWOBJ":
                return self.call(*self.pop(2))
        if opcode not in CONSTANTS:
            raise ValueError(f"its pickle uses {opcode}, which is not found in checkpoints")
        return CONSTANTS[opcode]

    def pop(self, count: int | None) -> tuple[Any, ...]:
        """The top `count` items, or all those above the last mark."""
        start = self.marks.pop() if count is None else len(self.stack) - count
        if start < 0:
            raise ValueError("its pickle is out of order")
        items = tuple(self.stack[start:])
        del self.stack[start:]
        return items

    def name(self, name: str) -> Global:
        if not self.allowed.fullmatch(name):
            raise ModelFileError(
                f"{self.source} is refused: its pickle names {name[:200]!r}, which is no part of "
                "a plain checkpoint. Nothing was run. If you trust the file, load it with torch "
                "and save its state dict alone."
            )
        return Global(name)

    def call(self, function: Global, arguments: tuple[Any, ...]) -> Any:
        arguments = self.copy(arguments)
        if function.name == "collections.OrderedDict":  # Python 2 passes the items as a list
            return {key(name): value for items in arguments for name, value in self.copy(items)}
        if function.name == "torch.Size":
            return self.copy(*arguments)
        return Call(function.name, arguments)


def key(value: Any) -> Any:
    """Hashing nested tuples can take for ever, or overflow the C stack."""
    if isinstance(value, tuple) and any(isinstance(item, tuple) for item in value):
        raise ValueError("its pickle has nested tuples as keys")
    return value
