"""One file's recipes: its overrides and sweeps spelled out, and its variables filled in."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping, Set
from dataclasses import replace

from pdmesh.recipes.findings import Findings, UnreadableError
from pdmesh.recipes.tree import Node

MAX_VARIANTS = 1024
VARIABLE = re.compile(r"\$(\$?)\{(\w+)(?::-([^}]*))?\}")

Variant = tuple[str, Node]
"""Its label, which is empty if the file has only the one."""


def own(root: Node, fixed: Set[str]) -> Iterator[Variant]:
    """Each override, or else the file itself, at each combination of its sweep's values.

    `fixed` has the paths that the command line sets, which are then not varied.
    """
    overrides = [] if "overrides" in fixed else list(_mapping(root.get("overrides")).values())
    base = root.without("overrides")
    for label, tree in [(o.key, base.merged(o)) for o in overrides] or [("", base)]:
        if not isinstance(tree.value, dict):
            raise UnreadableError(
                "bad-value", tree.line, f"{label} is no mapping", "indent its keys"
            )
        axes = [x for path, x in _mapping(tree.get("sweep")).items() if not {path, "sweep"} & fixed]
        choices = [_values(axis) for axis in axes]
        if math.prod(map(len, choices)) > MAX_VARIANTS:
            message = f"the sweep has over {MAX_VARIANTS} combinations"
            raise UnreadableError("bad-value", tree.get("sweep").line, message, "split it")
        for values in itertools.product(*choices):
            swept, labels = tree.without("sweep"), [label] if label else []
            for axis, value in zip(axes, values, strict=True):
                swept = with_setting(swept, axis.key, replace(value, line=axis.line))
                labels.append(f"{axis.key}={value.plain()}")
            yield ",".join(labels), swept


def with_setting(tree: Node, path: str, node: Node) -> Node:
    """Sets a dotted path. `decode` stands for `aggregated` too, and a group's name for it alone."""
    first, *rest = path.split(".")
    if first == "decode" and "aggregated" in tree.entries:
        first = "aggregated"
    for role in ("prefill", "decode", "aggregated"):
        if isinstance(groups := tree.get(role).value, list) and first != role:
            is_meant = [group.get("name").value == first for group in groups]
            if any(is_meant):
                pairs = zip(groups, is_meant, strict=True)
                changed = [g.with_value(rest, node) if meant else g for g, meant in pairs]
                return tree.with_value([role], replace(tree.get(role), value=changed))
    return tree.with_value([first, *rest], node)


def _mapping(node: Node) -> dict[str, Node]:
    if not isinstance(node.value, dict | None):
        raise UnreadableError("bad-value", node.line, f"{node.key} is no mapping", "give it keys")
    empty = {name: replace(x, value={}) for name, x in (node.value or {}).items()}
    return empty | node.entries


def _values(axis: Node) -> list[Node]:
    if isinstance(axis.value, str) and re.fullmatch(r"[\d.]+(x[\d.]+)+", axis.value):
        return [Node(part) for part in axis.value.split("x")]
    if not (isinstance(axis.value, list) and axis.value):
        message = f"sweep.{axis.key} has no list of values"
        raise UnreadableError(
            "bad-value", axis.line, message, "write it as decode.page_size: [16, 64]"
        )
    return axis.value


def srt_slurm(root: Node) -> Iterator[Variant]:
    """In a `zip_override`, the lists' first values make one variant, their second another."""
    if "base" not in root.entries:
        yield "", root
        return
    base, overrides = root.get("base"), root.without("base").entries
    if not overrides:
        yield "", base
    for name, node in overrides.items():
        if name.startswith("override"):
            yield name, base.merged(node)
        elif name.startswith("zip_override"):
            lengths = {len(x.value) for _, x in node.leaves() if isinstance(x.value, list)}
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
        return replace(node, value={name: _slice(x, index) for name, x in node.value.items()})
    if isinstance(node.value, list):
        return replace(node, value=node.value[index % len(node.value)].value)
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
        filled = {name: with_variables(x, environ, findings) for name, x in node.value.items()}
        return replace(node, value=filled)
    if isinstance(node.value, list):
        return replace(node, value=[with_variables(x, environ, findings) for x in node.value])
    return replace(node, value=node.value and (VARIABLE.sub(fill, node.value) or None))
