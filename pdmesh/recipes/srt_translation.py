"""One srt-slurm recipe in translation: its source, the tree so far, and each key's report."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Protocol

from pdmesh.recipes.findings import Cause, Finding, Findings, KeyReport, KeyStatus, UnreadableError
from pdmesh.recipes.tree import Node

RESOURCE_NAMES = {"prefill": "prefill", "decode": "decode", "aggregated": "agg"}
"""Each role, with the name that it has in the keys of `resources`."""


def reason_for(table: Mapping[str, str], name: str) -> str | None:
    matches = (reason for pattern, reason in table.items() if re.fullmatch(pattern, name))
    return next(matches, None)


def number(node: Node, default: float = 0) -> float:
    try:
        return default if node.value is None else float(str(node.value))
    except ValueError:
        message = f"{node.key} is {node.plain()!r}"
        raise UnreadableError("bad-value", node.line, message, "give a number") from None


@dataclass(frozen=True)
class Leaf:
    """One value of the srt-slurm recipe. An engine's option is one value, even if a mapping."""

    key: str
    """The dotted path, as it was written."""
    node: Node

    @property
    def text(self) -> str:
        return str(self.node.value)


class Backend(Protocol):
    """Translates the keys whose meaning depends on the recipe's `backend.type`."""

    def start_group(self, role: str) -> None:
        """Gives a role's workers the settings that hold unless a key says otherwise."""

    def option(self, leaf: Leaf, role: str, name: str) -> None:
        """Translates one of the engine's command-line options."""

    def variable(self, leaf: Leaf, role: str) -> None:
        """Translates one of a worker's environment variables."""


class Translation:
    def __init__(self, source: Node, engine: str, findings: Findings) -> None:
        self.source = source
        self.engine = engine
        self.options_section = f"{engine}_config"
        self.findings = findings
        self.tree = Node({}, source.line)
        self.roles = [role for role in RESOURCE_NAMES if self.num_workers(role)]

    def options(self, role: str) -> Node:
        return self.source.get("backend", self.options_section, role)

    def num_workers(self, role: str) -> float:
        """A recipe that gives no counts has one worker for each role that has options."""
        resources = self.source.get("resources")
        has_counts = any(key.endswith("_workers") for key in resources.entries)
        has_options = self.options(role).value is not None
        default = 1 if has_options and not has_counts else 0
        return number(resources.get(f"{RESOURCE_NAMES[role]}_workers"), default)

    def put(self, path: str, node: Node) -> None:
        self.tree = self.tree.with_value(path.split("."), node)

    def report(self, leaf: Leaf, status: KeyStatus, detail: str) -> None:
        self.findings.add_key(KeyReport(leaf.key, leaf.node.line, status, detail))

    def map(self, leaf: Leaf, path: str, value: str | None = None) -> None:
        """Puts the leaf at `path`, with its own value unless another is given."""
        node = replace(leaf.node, key="")
        self.put(path, node if value is None else replace(node, value=value))
        self.report(leaf, "mapped", path if value is None else f"{path}: {value}")

    def irrelevant(self, leaf: Leaf, reason: str) -> None:
        self.report(leaf, "irrelevant", reason)

    def unsupported(self, leaf: Leaf, remedy: str = "pdmesh runs without it") -> None:
        self.report(leaf, "unsupported", remedy)
        # Outside `backend`, a name such as `mem` says nothing without its section.
        name = leaf.node.key if leaf.key.startswith("backend.") else leaf.key
        message = f"{name} is not supported"
        cause = Cause("these are not supported", name)
        self.findings.add(
            [Finding.warning("unsupported-key", leaf.node.line, message, remedy, cause)]
        )

    def left_out(self, leaf: Leaf, problem: str, remedy: str) -> None:
        self.report(leaf, "unsupported", problem)
        self.findings.warn("unsupported-key", leaf.node.line, problem, remedy)
