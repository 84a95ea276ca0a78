"""Types a tree in pdmesh's own schema, and finds every key and value that doesn't fit."""

import difflib
import re
from collections.abc import Iterable, Mapping
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from pdmesh.config.settings import (
    SECRETS,
    BootstrapSettings,
    ClusterSettings,
    DecodeSettings,
    GatewaySettings,
    PrefillSettings,
    WorkerSettings,
)
from pdmesh.config.sources import from_environment
from pdmesh.recipes.findings import Findings
from pdmesh.recipes.recipe import Group, Recipe
from pdmesh.recipes.sections import (
    SECTIONS,
    Benchmark,
    Evaluation,
    GroupKeys,
    Profiling,
    Resources,
    Steps,
)
from pdmesh.recipes.tree import Node

M = TypeVar("M", bound=BaseModel)

ROLES: dict[str, type[WorkerSettings]] = {
    "prefill": PrefillSettings,
    "decode": DecodeSettings,
    "aggregated": DecodeSettings,
}
TEXTS = ("version", "name", "description", "model", "container")
MAPPINGS = ("environment", "workers", "gateway", "bootstrap", *SECTIONS)
TOP_LEVEL = (*TEXTS, *MAPPINGS, *ROLES, "overrides", "sweep")
LACKED = {"pipeline_parallel_size": "pipeline parallelism", "enable_hisparse": "HiSparse"}
LAUNCHERS_OWN = ("bootstrap", "worker_id", "profiler", "profile_steps", "profile_dir")
MESH_WIDE = ("served_model_name", "json_model_override_args", *ClusterSettings.model_fields)
"""What one process is told of these holds for those that are told nothing."""


def is_on(node: Node) -> bool:
    return str(node.value).lower() not in ("0", "false", "no", "off", "none", "")


def lacks(findings: Findings, name: str, node: Node) -> None:
    if is_on(node) and (name, node.value) != ("pipeline_parallel_size", "1"):
        message = f"{node.key} needs {LACKED[name]}, which pdmesh lacks"
        findings.error(
            "missing-feature", node.line, message, "remove it, and size the workers anew"
        )


def build(tree: Node, name: str, environ: Mapping[str, str], findings: Findings) -> Recipe | None:
    """None if any part can't be typed."""
    return _Builder(tree, environ, findings).build(name)


class _Builder:
    def __init__(self, tree: Node, environ: Mapping[str, str], findings: Findings) -> None:
        self._tree = tree
        self._environ = environ
        self._findings = findings
        self._lines = {name: node.line for name, node in tree.entries.items()} | {"": tree.line}
        self._is_whole = True

    def _refuse(self, rule: str, node: Node, message: str, remedy: str) -> None:
        self._findings.error(rule, node.line, message, remedy)
        self._is_whole = False

    def _known(
        self, given: Mapping[str, Node], known: Iterable[str], owner: str
    ) -> dict[str, Node]:
        names = set(known)
        for name, node in given.items():
            if name in LACKED:
                lacks(self._findings, name, node)
            elif name not in names and not name.startswith("x_"):
                nearest = difflib.get_close_matches(name, names, 1, cutoff=0)[0]
                message = f"{owner} has no key {node.key}"
                self._findings.error("unknown-key", node.line, message, f"did you mean {nearest}?")
        return {name: node for name, node in given.items() if name in names}

    def _typed(self, kind: type[M], given: Mapping[str, Node], path: str, at: Node) -> M | None:
        self._lines |= {f"{path}.{name}": node.line for name, node in given.items()}
        values = {name: node.plain() for name, node in given.items()}
        if issubclass(kind, ClusterSettings):
            values = from_environment(kind, self._environ) | values
        try:
            return kind.model_validate(values)
        except ValidationError as error:
            for problem in error.errors():
                steps = [step for step in problem["loc"] if isinstance(step, str)]
                node = Node(dict(given), at.line).get(*steps)
                reason = problem["msg"].removeprefix("Value error, ")
                reason = re.sub(r"--([a-z-]+)", lambda flag: flag[1].replace("-", "_"), reason)
                is_shown = steps and isinstance(node.value, str) and steps[0] not in SECRETS
                what = f"is {node.value!r}" if is_shown else "is not valid"
                rule = "parallel-sizes" if "must" in reason and "divide" in reason else "bad-value"
                message = f"{'.'.join([path, *steps])} {what}"
                self._refuse(rule, node, message, reason[0].lower() + reason[1:])
            return None

    def _settings(self, kind: type[BaseModel]) -> list[str]:
        return [name for name in kind.model_fields if name not in LAUNCHERS_OWN]

    def _section(self, name: str, kind: type[M]) -> M | None:
        if (node := self._tree.entries.get(name)) is None:
            return None
        given = self._known(node.entries, kind.model_fields, name)
        for role in given.keys() & ROLES.keys():
            steps = self._known(given[role].entries, Steps.model_fields, f"{name}.{role}")
            given[role] = Node(steps, given[role].line)
        return self._typed(kind, given, name, node)

    def _environment(self, node: Node, path: str) -> dict[str, str]:
        if not isinstance(node.value, dict | None):
            self._refuse("bad-value", node, f"{path} is no mapping", "write NAME: VALUE lines")
        for each in node.entries.values():
            if not (isinstance(each.value, str) and re.fullmatch(r"[A-Za-z_]\w*", each.key, re.A)):
                message = f"{path}.{each.key} is not a variable with a text"
                self._refuse("bad-value", each, message, "write NAME: VALUE")
            self._lines[f"{path}.{each.key}"] = each.line
        return {each.key: str(each.value) for each in node.entries.values()}

    def _group_nodes(self) -> list[tuple[str, Node]]:
        tree, groups = self._tree, []
        for role in (role for role in ROLES if role in tree.entries):
            node = tree.get(role)
            for member in node.value if isinstance(node.value, list) else [node]:
                if isinstance(member.value, dict):
                    groups.append((role, member))
                else:
                    self._refuse("bad-value", member, f"{role} is no group", "write {count: 1}")
        if {role for role, _ in groups} not in ({"prefill", "decode"}, {"decode"}, {"aggregated"}):
            message = "a recipe has prefill and decode workers, or else aggregated ones"
            self._refuse("bad-value", tree, message, "give such groups, as in decode: {count: 1}")
        return groups

    def _group(
        self, role: str, node: Node, shared: Mapping[str, Node], taken: list[str]
    ) -> Group | None:
        kind, own_keys = ROLES[role], [*GroupKeys.model_fields, "environment"]
        own = self._known(node.entries, [*self._settings(kind), *own_keys], role)
        keys = self._typed(GroupKeys, {k: own.pop(k) for k in own_keys[:2] if k in own}, role, node)
        default = role if role not in taken else f"{role}{len(taken)}"
        name = (keys and keys.name) or default
        if name in (*taken, "gateway", "bootstrap"):
            self._refuse(
                "bad-value", node.get("name"), f"the name {name} is taken", "choose another"
            )
        taken.append(name)
        self._lines[name] = node.line
        environment = self._environment(own.pop("environment", Node(None)), f"{name}.environment")
        given = {key: value for key, value in shared.items() if key in kind.model_fields} | own
        if (
            role == "prefill"
            and (transport := given.get("transport"))
            and transport.value == "fake"
        ):
            remedy = "set it on decode alone"
            self._refuse("fake-prefill", transport, "a prefill worker can't be fake", remedy)
            return None
        settings = self._typed(kind, given, name, node)
        if keys is None or settings is None:
            return None
        return Group(
            "prefill" if role == "prefill" else "decode", name, keys.count, settings, environment
        )

    def build(self, name: str) -> Recipe | None:
        tree = self._tree
        top = self._known(tree.entries, TOP_LEVEL, "a recipe")
        for key, node in top.items():
            if key in TEXTS and not isinstance(node.value, str):
                self._refuse("bad-value", node, f"{key} is no text", "give one value")
            if key in MAPPINGS and not isinstance(node.value, dict):
                self._refuse("bad-value", node, f"{key} is no mapping", "indent its keys below it")
        nodes = self._group_nodes()
        if not self._is_whole:
            return None
        for_workers = {*self._settings(PrefillSettings), *self._settings(DecodeSettings)}
        workers = self._known(tree.get("workers").entries, for_workers, "workers")
        gateway = self._known(
            tree.get("gateway").entries, self._settings(GatewaySettings), "gateway"
        )
        bootstrap = self._known(
            tree.get("bootstrap").entries, self._settings(BootstrapSettings), "bootstrap"
        )
        if tree.get("resources", "gpus_per_node").value not in (None, "0"):
            workers.setdefault("device", Node("auto"))
        everyone: dict[str, Node] = {}
        for given in (*(node.entries for _, node in nodes), workers, bootstrap, gateway):
            everyone |= {key: given[key] for key in (*MESH_WIDE, "model") if key in given}
        everyone |= {"model": top["model"]} if "model" in top else {}
        taken: list[str] = []
        groups = [self._group(role, node, everyone | workers, taken) for role, node in nodes]
        inner = {
            key: node for key, node in everyone.items() if key in BootstrapSettings.model_fields
        }
        typed_bootstrap = self._typed(BootstrapSettings, inner | bootstrap, "bootstrap", tree)
        typed_gateway = self._typed(GatewaySettings, everyone | gateway, "gateway", tree)
        environment = self._environment(tree.get("environment"), "environment")
        resources = self._section("resources", Resources) or Resources()
        benchmark = self._section("benchmark", Benchmark)
        evaluation = self._section("evaluation", Evaluation)
        profiling = self._section("profiling", Profiling)
        if not (self._is_whole and typed_bootstrap and typed_gateway):
            return None
        return Recipe(
            typed_bootstrap,
            typed_gateway,
            [group for group in groups if group],
            name,
            tree.get("container").plain(),
            environment,
            resources,
            benchmark,
            evaluation,
            profiling,
            self._lines,
        )
