"""YAML as a tree that remembers its lines.

Scalars stay text, and each setting's own type reads them. So "8" and 8 are the same, and
neither a revision of 1.10 nor a time of 4:00:00 becomes a number.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import yaml

from pdmesh.config.settings import ALIASES
from pdmesh.recipes.findings import UnreadableError

MAX_NODES = 200_000
MAX_DEPTH = 32
LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)

Value: TypeAlias = "str | list[Node] | dict[str, Node] | None"


@dataclass(frozen=True)
class Node:
    value: Value
    line: int = 0
    key: str = ""
    """As it was written, where a mapping holds it."""

    @property
    def entries(self) -> dict[str, "Node"]:
        """None for anything but a mapping. A key whose value is null counts as absent."""
        found = self.value if isinstance(self.value, dict) else {}
        return {name: node for name, node in found.items() if node.value is not None}

    def get(self, *path: str) -> "Node":
        if not path:
            return self
        return self.entries.get(path[0], Node(None, self.line)).get(*path[1:])

    def plain(self) -> Any:
        if isinstance(self.value, dict):
            return {name: node.plain() for name, node in self.entries.items()}
        return [x.plain() for x in self.value] if isinstance(self.value, list) else self.value

    def leaves(self, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], "Node"]]:
        if not isinstance(self.value, dict):
            yield path, self
        for name, node in self.entries.items():
            yield from node.leaves((*path, name))

    def merged(self, other: "Node") -> "Node":
        """Mappings merge key by key, and anything else in `other` replaces. So null removes."""
        if not (isinstance(self.value, dict) and isinstance(other.value, dict)):
            return other
        changed = {
            name: self.value[name].merged(node) if name in self.value else node
            for name, node in other.value.items()
        }
        return replace(self, value=self.value | changed)

    def with_value(self, path: list[str], node: "Node") -> "Node":
        """A list on the way stands for each of its members."""
        if not path:
            return node
        if isinstance(self.value, list):
            return replace(self, value=[member.with_value(path, node) for member in self.value])
        name = canonical(path[0])
        inner = self.entries.get(name, Node({}, node.line)).with_value(path[1:], node)
        return replace(self, value=self.entries | {name: replace(inner, key=inner.key or path[0])})

    def without(self, *names: str) -> "Node":
        return replace(self, value={k: v for k, v in self.entries.items() if k not in names})


def canonical(key: str) -> str:
    name = key.replace("-", "_")
    return ALIASES.get(name, name)


def parse(data: bytes) -> Node:
    try:
        root = yaml.compose(data, LOADER)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        reason = getattr(error, "problem", None) or str(error).partition("\n")[0]
        remedy = "save it as YAML in UTF-8, indented with spaces"
        raise UnreadableError("syntax", mark.line + 1 if mark else 1, reason, remedy) from None
    if not isinstance(root, yaml.MappingNode):
        raise UnreadableError("syntax", 1, "it is not a mapping", "start with `version: 1`")
    return _convert(root, itertools.count(), 0)


def _convert(source: yaml.Node, counter: Iterator[int], depth: int) -> Node:
    line = source.start_mark.line + 1
    if next(counter) > MAX_NODES or depth > MAX_DEPTH:
        raise UnreadableError("syntax", line, "it expands without end", "check its anchors")
    if isinstance(source, yaml.ScalarNode):
        return Node(None if source.tag.endswith(":null") else source.value, line)
    if isinstance(source, yaml.SequenceNode):
        return Node([_convert(member, counter, depth + 1) for member in source.value], line)
    inherited: dict[str, Node] = {}
    own: dict[str, Node] = {}
    for key, value in source.value:
        at, node = key.start_mark.line + 1, _convert(value, counter, depth + 1)
        if not isinstance(key.value, str):
            raise UnreadableError("syntax", at, "a key is not text", "quote it")
        if key.tag.endswith(":merge"):
            for base in node.value if isinstance(node.value, list) else [node]:
                if not isinstance(base.value, dict):
                    raise UnreadableError("syntax", at, "<< has no mapping", "check its anchor")
                inherited = base.value | inherited
        elif first := own.get(canonical(key.value)):
            message = f"{key.value} was already given on line {first.line}"
            raise UnreadableError("duplicate-key", at, message, "remove one")
        else:
            own[canonical(key.value)] = replace(node, line=at, key=key.value)
    return Node(inherited | own, line)
