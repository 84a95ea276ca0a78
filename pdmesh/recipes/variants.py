"""Expands a file's overrides and sweeps into its variants, and fills in its variables."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping, Set
from dataclasses import replace

from pdmesh.config.names import canonical
from pdmesh.recipes.build import TOP_LEVEL_KEYS
from pdmesh.recipes.findings import Findings, UnreadableError
from pdmesh.recipes.tree import Node

MAX_VARIANTS = 1024
VARIABLE = re.compile(r"\$(\$?)\{(\w+)(?::-([^}]*))?\}")

Variant = tuple[str, Node]
"""A variant's label and its tree. The label is empty if the file has only one variant."""


def of_pdmesh(root: Node, fixed: Set[str]) -> Iterator[Variant]:
    """Yields each override, or else the file itself, at each combination of its sweep's values.

    `fixed` has the paths that the command line sets, which are then not varied.
    """
    overrides = {} if "overrides" in fixed else _mapping(root.get("overrides"))
    base = root.without("overrides")
    if not overrides:
        yield from _swept("", base, fixed)
    for override in overrides.values():
        yield from _swept(override.key, base.merged(override), fixed)


def _is_fixed(path: str, fixed: Set[str]) -> bool:
    """A value for all workers also fixes that of each role."""
    given = {tuple(map(canonical, each.split("."))) for each in fixed}
    section, *keys = map(canonical, path.split("."))
    sections = [section, "workers"] if section in ("prefill", "decode", "aggregated") else [section]
    return "sweep" in fixed or any((each, *keys) in given for each in sections)


def _swept(label: str, tree: Node, fixed: Set[str]) -> Iterator[Variant]:
    if not isinstance(tree.value, dict):
        raise UnreadableError("bad-value", tree.line, f"{label} is no mapping", "indent its keys")
    sweep = tree.get("sweep")
    axes = [axis for path, axis in _mapping(sweep).items() if not _is_fixed(path, fixed)]
    choices = [_axis_values(axis) for axis in axes]
    if math.prod(map(len, choices)) > MAX_VARIANTS:
        message = f"the sweep has over {MAX_VARIANTS} combinations"
        raise UnreadableError("bad-value", sweep.line, message, "split it")
    for values in itertools.product(*choices):
        variant = tree.without("sweep")
        labels = [label] if label else []
        for axis, value in zip(axes, values, strict=True):
            variant = with_setting(variant, axis.key, replace(value, line=axis.line))
            labels.append(f"{axis.key}={value.plain()}")
        yield ",".join(labels), variant


def with_setting(tree: Node, path: str, node: Node) -> Node:
    """Sets a dotted path, which may start with a group's name. `decode` also means `aggregated`."""
    first, *rest = path.split(".")
    if first == "decode" and "aggregated" in tree.entries and "decode" not in tree.entries:
        first = "aggregated"
    for role in ("prefill", "decode", "aggregated"):
        groups = tree.get(role).items
        is_list = isinstance(tree.get(role).value, list)
        if first == role or (first in TOP_LEVEL_KEYS and not is_list):
            continue
        if any(group.get("name").value == first for group in groups):
            changed = [
                group.with_value(rest, node) if group.get("name").value == first else group
                for group in groups
            ]
            return tree.with_value([role], replace(tree.get(role), value=changed))
    return tree.with_value([first, *rest], node)


def _mapping(node: Node) -> dict[str, Node]:
    """Returns the node's entries, in which a null counts as an empty mapping."""
    if not isinstance(node.value, dict | None):
        raise UnreadableError("bad-value", node.line, f"{node.key} is no mapping", "give it keys")
    empty = {name: replace(child, value={}) for name, child in (node.value or {}).items()}
    return empty | node.entries


def _axis_values(axis: Node) -> list[Node]:
    if isinstance(axis.value, str) and re.fullmatch(r"[\d.]+(x[\d.]+)+", axis.value):
        return [Node(part) for part in axis.value.split("x")]
    if not (isinstance(axis.value, list) and axis.value):
        message = f"sweep.{axis.key} has no list of values"
        raise UnreadableError(
            "bad-value", axis.line, message, "write it as decode.page_size: [16, 64]"
        )
    return axis.value


def of_srt_slurm(root: Node) -> Iterator[Variant]:
    """In a `zip_override`, the lists' first values make one variant, and so on for each index."""
    if "base" not in root.entries:
        yield "", root
        return
    base = root.get("base")
    overrides = root.without("base").entries
    if not overrides:
        yield "", base
    for name, node in overrides.items():
        if name.startswith("override"):
            yield name, base.merged(node)
        elif name.startswith("zip_override"):
            leaves = [leaf.value for _, leaf in node.leaves()]
            lengths = {len(leaf) for leaf in leaves if isinstance(leaf, list)}
            if len(lengths - {1}) > 1 or 0 in lengths:
                message = f"the lists in {name} have lengths {sorted(lengths)}"
                raise UnreadableError("bad-value", node.line, message, "make them alike")
            for index in range(max(lengths, default=1)):
                yield f"{name}[{index}]", base.merged(_slice(node, index))
        else:
            message = f"{node.key} stands beside base"
            raise UnreadableError("unknown-key", node.line, message, "name it override_SOMETHING")


def _slice(node: Node, index: int) -> Node:
    if isinstance(node.value, dict):
        sliced = {name: _slice(child, index) for name, child in node.value.items()}
        return replace(node, value=sliced)
    if isinstance(node.value, list):
        item = node.value[index % len(node.value)]
        return replace(node, value=item.value, is_quoted=item.is_quoted)
    return node


def with_variables(node: Node, environ: Mapping[str, str], findings: Findings) -> Node:
    """Fills in ${NAME} and ${NAME:-DEFAULT}. $${ stands for ${. A key left empty is absent."""

    def fill(match: re.Match[str]) -> str:
        is_escaped, name, default = match.groups()
        if is_escaped:
            return match[0][1:]
        if name not in environ and default is None:
            remedy = f"set it, or give a default as ${{{name}:-VALUE}}"
            findings.error("unset-variable", node.line, f"{name} is not set", remedy)
            return match[0]
        return environ.get(name) or default or ""

    if isinstance(node.value, dict):
        filled = {
            name: with_variables(child, environ, findings) for name, child in node.value.items()
        }
        return replace(node, value=filled)
    if isinstance(node.value, list):
        return replace(
            node, value=[with_variables(child, environ, findings) for child in node.value]
        )
    if not node.value:
        return node
    return replace(node, value=VARIABLE.sub(fill, node.value) or None)
