"""Reads a pickle as data. `pickle` is not used, and nothing is imported or called.

A pickle can refer to one value any number of times, so no value may be slow to hash or to compare.
Tuples become lists, which have no hash, and equal strings become one object.
"""

import pickletools
import re
from dataclasses import dataclass
from typing import Any

from pyengine.checkpoints.archives import reading
from pyengine.checkpoints.files import Region
from pyengine.errors import ModelFileError

MOST_OPERATIONS = 4_000_000
OPERATIONS_A_BYTE = 4
LONGEST_GLOBAL = 200
LITERAL = re.compile(r"(SHORT_)?BIN(UNICODE|BYTES|STRING)8?|BININT[12]?|LONG1|BINFLOAT")
LITERALS = {opcode.name for opcode in pickletools.opcodes if LITERAL.fullmatch(opcode.name)}
CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}


@dataclass(frozen=True)
class Global:
    """The dotted name of a class, function or constant."""

    name: str


@dataclass(eq=False, repr=False)
class Call:
    """An object that Python would make by calling `name`, and then give `state`."""

    name: str
    arguments: list[Any]
    state: Any = None


def read_pickle(region: Region, allowed: re.Pattern[str], start: int = 0) -> tuple[Any, int]:
    """The pickle at `start`, and where it ends. Persistent ids become calls of "persistent_id"."""
    machine = Machine(region, allowed)
    with reading(region) as stream:
        stream.seek(start)
        for opcode, argument, _ in pickletools.genops(stream):
            machine.step(opcode.name, argument)
        return machine.stack.pop(), stream.tell()


class Machine:
    """The part of pickle's stack machine that protocols 2 to 5 use for plain data."""

    def __init__(self, region: Region, allowed: re.Pattern[str]) -> None:
        self.source = region.name
        self.allowed = allowed
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: dict[str, Any] = {}  # a file can choose integers whose hashes collide
        self.strings: dict[str, str] = {}
        self.operations = 0
        self.most_operations = min(MOST_OPERATIONS, OPERATIONS_A_BYTE * region.size)

    def count(self, operations: int) -> None:
        self.operations += operations
        if self.operations > self.most_operations:
            raise ValueError(f"its pickle has more than {self.most_operations:,} operations")

    def step(self, opcode: str, argument: Any) -> None:
        self.count(1)
        if opcode in LITERALS:
            if isinstance(argument, str):
                argument = self.strings.setdefault(argument, argument)
            self.stack.append(argument)
            return
        match opcode:
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                self.memo[str(len(self.memo) if argument is None else argument)] = self.stack[-1]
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
                self.stack.append(self.make(opcode, argument))

    def make(self, opcode: str, argument: Any) -> Any:
        match opcode:
            case "BINGET" | "LONG_BINGET":
                return self.memo[str(argument)]
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                return self.pop(None if opcode == "TUPLE" else int(opcode[-1]))
            case "EMPTY_LIST" | "EMPTY_SET" | "EMPTY_TUPLE":
                return []
            case "EMPTY_DICT":
                return {}
            case "GLOBAL" | "INST":
                return self.name(argument.replace(" ", "."))
            case "STACK_GLOBAL":
                return self.name(".".join(self.pop(2)))
            case "BINPERSID":
                return Call("persistent_id", self.stack.pop())
            case "REDUCE" | "NEWOBJ":
                return self.call(*self.pop(2))
        if opcode not in CONSTANTS:
            raise ValueError(f"its pickle uses {opcode}, which is not found in checkpoints")
        return CONSTANTS[opcode]

    def pop(self, count: int | None) -> list[Any]:
        """The top `count` items, or all those above the last mark."""
        start = self.marks.pop() if count is None else len(self.stack) - count
        if start < 0:
            raise ValueError("its pickle is out of order")
        items = self.stack[start:]
        del self.stack[start:]
        return items

    def name(self, name: str) -> Global:
        if len(name) > LONGEST_GLOBAL or not self.allowed.fullmatch(name):
            raise ModelFileError(
                f"{self.source} is refused: its pickle names {name[:LONGEST_GLOBAL]!r}, which is "
                "no part of a plain checkpoint. Nothing was run. If you trust the file, load it "
                "with torch and save its state dict alone."
            )
        return Global(name)

    def call(self, function: Global, arguments: list[Any]) -> Any:
        if function.name == "collections.OrderedDict":  # Python 2 passes the items as a list
            items = arguments[0] if arguments else []
            self.count(len(items))
            return {key(name): value for name, value in items}
        if function.name == "torch.Size":
            return arguments[0]
        return Call(function.name, arguments)


def key(value: Any) -> str | Call:
    """Any key but a string becomes a `Call`, hashed by identity and named by its number or type."""
    if isinstance(value, str | Call):
        return value
    return Call(str(value) if isinstance(value, int) else type(value).__name__, [value])
