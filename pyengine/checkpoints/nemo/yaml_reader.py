"""Reads NeMo's YAML, after a quick pass that measures it as if its aliases were written out."""

import re
from typing import Any

import yaml

from pyengine.checkpoints.files import Region, parsing

MOST_CONFIG_BYTES = 2**22
NODE_BYTES = 16  # what a key or value counts for, beside its text
MOST_DEPTH = 100
LONGEST_INTEGER = 20
# libyaml's parser is ten times as fast, and PyYAML's wheels have it.
SafeLoader: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class ConfigLoader(SafeLoader):  # type: ignore[misc]
    def short_integer(self, node: yaml.Node) -> Any:
        """Long ones take quadratic time: in base 60, or as keys whose hashes collide."""
        if len(self.construct_scalar(node)) > LONGEST_INTEGER:
            raise ValueError(f"it has an integer of more than {LONGEST_INTEGER} characters")
        return self.construct_yaml_int(node)


ConfigLoader.add_constructor("tag:yaml.org,2002:int", ConfigLoader.short_integer)
# PyYAML takes 1e-6 for a string, and NeMo takes it for a number.
ConfigLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), list("-+0123456789")
)


def read_config(region: Region) -> dict[str, Any]:
    if region.size > MOST_CONFIG_BYTES:
        raise region.damaged(f"it has {region.size:,} bytes, too many for a configuration")
    with parsing(region.name, yaml.YAMLError):
        text = str(region.view(), "utf-8-sig")
        if re.search(r"(?<![ -~])%TAG\s", text):  # libyaml compares each with all before it
            raise ValueError("it has a %TAG directive, which NeMo never writes")
        refuse_excess(text)
        config = yaml.load(text, ConfigLoader)
    if not isinstance(config, dict):
        raise region.damaged("it holds no settings")
    return config


def refuse_excess(text: str) -> None:
    """Builds nothing, and stops at a limit. Aliases can double a document at each line."""
    size = 0
    anchored: dict[str | None, int] = {}  # the size of what each anchor names
    unclosed: list[tuple[str | None, int]] = []  # a collection's anchor, and the size before it
    for event in yaml.parse(text, ConfigLoader):
        if isinstance(event, yaml.ScalarEvent):
            anchored[event.anchor] = NODE_BYTES + len(event.value)
            size += anchored[event.anchor]
        elif isinstance(event, yaml.AliasEvent):
            size += anchored.get(event.anchor, NODE_BYTES)
        elif isinstance(event, yaml.CollectionStartEvent):
            unclosed.append((event.anchor, size))
            anchored[event.anchor] = MOST_CONFIG_BYTES  # an alias within it would never end
            size += NODE_BYTES
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = unclosed.pop()
            anchored[anchor] = size - before
        if size > MOST_CONFIG_BYTES:
            raise ValueError("it holds too much for a configuration, counting its aliases")
        if len(unclosed) > MOST_DEPTH:  # libyaml's nodes are built on the C stack
            raise ValueError(f"it nests more than {MOST_DEPTH} deep")
