"""YAML as a tree that remembers its lines.

Scalars stay text, and each setting's own type reads them. So "8" and 8 are the same, and
neither a revision of 1.10 nor a time of 4:00:00 becomes a number.
"""

import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import yaml

from pdmesh.config.names import WEAK_ALIASES, canonical, canonical_value
from pdmesh.recipes.findings import UnreadableError

MAX_NODES = 200_000
MAX_DEPTH = 32
LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
JSON_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,99})(\.[0-9]+)?([eE][-+]?[0-9]{1,2})?")
UNSEEN_CHARACTERS = {
    rb" *\t": "it is indented with a tab",
    rb" *([\w.-]+:|-)?\xc2\xa0": "it has a no-break space where YAML needs a space",
}

Value: TypeAlias = "str | list[Node] | dict[str, Node] | None"


@dataclass(frozen=True)
class Node:
    value: Value
    line: int = 0
    key: str = ""
    """The key as it was written, if the node is a value in a mapping."""
    is_quoted: bool = False

    @property
    def entries(self) -> dict[str, "Node"]:
        """A mapping's entries, without those that are null. Any other node has no entries."""
        found = self.value if isinstance(self.value, dict) else {}
        return {name: node for name, node in found.items() if node.value is not None}

    @property
    def items(self) -> list["Node"]:
        """A list's items. Any other node stands for a list of itself alone."""
        return self.value if isinstance(self.value, list) else [self]

    @property
    def first_item(self) -> "Node":
        return next(iter(self.items), Node(None, self.line))

    @property
    def is_on(self) -> bool:
        return str(self.value).lower() not in ("0", "false", "no", "off", "none", "")

    def get(self, *path: str) -> "Node":
        """Returns the node at that path, or else a null node with the nearest known line."""
        if not path:
            return self
        return self.entries.get(path[0], Node(None, self.line)).get(*path[1:])

    def plain(self) -> Any:
        if isinstance(self.value, dict):
            return {name: node.plain() for name, node in self.entries.items()}
        if isinstance(self.value, list):
            return [item.plain() for item in self.value]
        return self.value

    def as_json(self) -> Any:
        """Returns the value for another program: keys as written, and scalars with their types."""
        if isinstance(self.value, dict):
            return {node.key or name: node.as_json() for name, node in self.value.items()}
        if isinstance(self.value, list):
            return [item.as_json() for item in self.value]
        if self.value is None or self.is_quoted:
            return self.value
        if JSON_NUMBER.fullmatch(self.value):
            return json.loads(self.value)
        return BOOLEANS.get(self.value.lower(), self.value)

    def leaves(self, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], "Node"]]:
        if not isinstance(self.value, dict):
            yield path, self
        for name, node in self.entries.items():
            yield from node.leaves((*path, name))

    def merged(self, other: "Node") -> "Node":
        """Merges mappings key by key. Any other value in `other` wins, so null removes a key."""
        if not (isinstance(self.value, dict) and isinstance(other.value, dict)):
            return other
        changed = {
            name: self.value[name].merged(node) if name in self.value else node
            for name, node in other.value.items()
        }
        return replace(self, value=self.value | changed)

    def with_value(self, path: list[str], node: "Node") -> "Node":
        """Returns a copy with `node` at that path. A list on the path has every item changed."""
        if not path:
            return node
        if isinstance(self.value, list):
            return replace(self, value=[item.with_value(path, node) for item in self.value])
        name = canonical(path[0])
        inner = self.entries.get(name, Node({}, node.line)).with_value(path[1:], node)
        return replace(self, value=self.entries | {name: replace(inner, key=inner.key or path[0])})

    def without(self, *names: str) -> "Node":
        kept = {name: node for name, node in self.entries.items() if name not in names}
        return replace(self, value=kept)


def parse(data: bytes) -> Node:
    try:
        root = yaml.compose(data, LOADER)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        reason = getattr(error, "problem", None) or str(error).partition("\n")[0]
        remedy = "save it as YAML in UTF-8, indented with spaces"
        line = mark.line + 1 if mark else 1
        line, reason = _unseen(data, line) or (line, reason)
        raise UnreadableError("syntax", line, reason, remedy) from None
    if not isinstance(root, yaml.MappingNode):
        raise UnreadableError("syntax", 1, "it is not a mapping", "start with `version: 1`")
    return _convert(root, itertools.count(), 0)


def _unseen(data: bytes, error_line: int) -> tuple[int, str] | None:
    """Names a cause that an editor doesn't show. The parser may stumble only a line later."""
    numbered = list(enumerate(data.splitlines(), 1))
    for line, text in numbered[max(0, error_line - 2) : error_line]:
        for pattern, reason in UNSEEN_CHARACTERS.items():
            if re.match(pattern, text):
                return line, reason
    return None


def _convert(source: yaml.Node, counter: Iterator[int], depth: int) -> Node:
    line = source.start_mark.line + 1
    if next(counter) > MAX_NODES or depth > MAX_DEPTH:
        raise UnreadableError("syntax", line, "it expands without end", "check its anchors")
    if isinstance(source, yaml.ScalarNode):
        text = None if source.tag.endswith(":null") else source.value
        return Node(text, line, is_quoted=bool(source.style))
    if isinstance(source, yaml.SequenceNode):
        return Node([_convert(item, counter, depth + 1) for item in source.value], line)
    inherited: dict[str, Node] = {}
    own: dict[str, Node] = {}
    for key, value in source.value:
        key_line = key.start_mark.line + 1
        node = _convert(value, counter, depth + 1)
        if not isinstance(key.value, str):
            raise UnreadableError("syntax", key_line, "a key is not text", "quote it")
        if key.tag.endswith(":merge"):
            for base in node.items:
                if not isinstance(base.value, dict):
                    raise UnreadableError(
                        "syntax", key_line, "<< has no mapping", "check its anchor"
                    )
                inherited = base.value | inherited
        else:
            if isinstance(node.value, str):
                node = replace(node, value=canonical_value(key.value, node.value))
            _add(own, replace(node, line=key_line, key=key.value))
    return Node(inherited | own, line)


def _add(entries: dict[str, Node], node: Node) -> None:
    """Beside another spelling of its setting, a weak alias goes by its own name."""
    name = canonical(node.key)
    first = entries.setdefault(name, node)
    if first is node:
        return
    for weak, other in [(node, first), (first, node)]:
        own_name = weak.key.replace("-", "_")
        is_repeated = own_name in entries or own_name == other.key.replace("-", "_")
        if own_name in WEAK_ALIASES and not is_repeated:
            entries.update({name: other, own_name: weak})
            return
    message = f"{node.key} was already given on line {first.line}"
    raise UnreadableError("duplicate-key", node.line, message, "remove one")
