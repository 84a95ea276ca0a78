"""Builds a typed recipe from a tree, and finds every key and value that doesn't fit the schema."""

import re
from collections.abc import Iterable, Mapping
from typing import TypeVar

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from pdmesh.config.fields import choices
from pdmesh.config.hints import as_key, hint
from pdmesh.config.model_list import MODEL_IDENTITY, MODEL_OPTIONS
from pdmesh.config.names import canonical
from pdmesh.config.settings import (
    SECRETS,
    SETTING_NAMES,
    BootstrapSettings,
    ClusterSettings,
    DecodeSettings,
    GatewaySettings,
    PrefillSettings,
    WorkerSettings,
    variable,
)
from pdmesh.config.sources import from_environment, set_variables
from pdmesh.recipes import models
from pdmesh.recipes.findings import Findings
from pdmesh.recipes.models import GroupNode, Keys, ModelNodes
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

GROUP_ROLES: dict[str, type[WorkerSettings]] = {
    "prefill": PrefillSettings,
    "decode": DecodeSettings,
    "aggregated": DecodeSettings,
}
TEXT_KEYS = ("version", "name", "description", "model", "model_revision", "container")
MAPPING_KEYS = ("environment", "workers", "gateway", "bootstrap", *SECTIONS)
TOP_LEVEL_KEYS = (*TEXT_KEYS, *MAPPING_KEYS, *GROUP_ROLES, "overrides", "sweep")
MISSING_FEATURES = {"pipeline_parallel_size": "pipeline parallelism", "enable_hisparse": "HiSparse"}
SET_BY_LAUNCHER = (
    *("bootstrap", "models", "worker_id", "node_rank", "dist_init_addr"),
    *("profiler", "profile_steps", "profile_dir"),
)
MESH_WIDE = (*MODEL_IDENTITY, *ClusterSettings.model_fields)
"""One process's value of these also holds for others that have none: see `models.split`."""


def needs_missing_feature(name: str, node: Node) -> bool:
    """`name` is a key of MISSING_FEATURES, and `node` is its value."""
    is_single_stage = name == "pipeline_parallel_size" and node.value == "1"
    return node.is_on and not is_single_stage


def check_missing_feature(findings: Findings, name: str, node: Node) -> None:
    if needs_missing_feature(name, node):
        message = f"{node.key} needs {MISSING_FEATURES[name]}, which pdmesh lacks"
        remedy = "remove it, and size the workers anew"
        findings.error("missing-feature", node.line, message, remedy)


def build(tree: Node, name: str, environ: Mapping[str, str], findings: Findings) -> Recipe | None:
    """Returns None if any part of the tree can't be typed. `findings` then says why."""
    return _Builder(tree, environ, findings).build(name)


def _recipe_settings(kind: type[BaseModel]) -> list[str]:
    return [name for name in kind.model_fields if name not in SET_BY_LAUNCHER]


def _remedy(unknown_key: str, known: set[str]) -> str:
    if unknown_key == "models":
        return "give each group its own model"
    if unknown_key in SET_BY_LAUNCHER:
        return "remove it, since the launcher sets it"
    advice = hint(unknown_key, known, as_key)
    if "version" in known:  # A setting that `--set` gives without a role lands at the top level.
        advice = advice or hint(unknown_key, SETTING_NAMES, as_key)
    is_process = "log_level" in known
    keys = "see docs/settings.md" if is_process else f"its keys are {', '.join(sorted(known))}"
    return advice or keys


def _of_kind(keys: Keys, kind: type[BaseModel]) -> Keys:
    return {name: node for name, node in keys.items() if name in kind.model_fields}


def _value(node: Node, field: FieldInfo | None) -> object:
    """A choice may be written in any case, as vLLM's users write NHD."""
    lowered = node.value.lower() if isinstance(node.value, str) else None
    return lowered if field and lowered in choices(field) else node.plain()


def _engine_options(mapping: Node) -> dict[str, object]:
    """A switch becomes a boolean, and a mapping keeps its types. Other values stay text."""
    options: dict[str, object] = {}
    for node in mapping.entries.values():
        if isinstance(node.value, str):
            is_switch = node.value.lower() in ("true", "false")
            options[node.key] = node.is_on if is_switch else node.value
        else:
            options[node.key] = node.as_json()
    return options


class _Builder:
    def __init__(self, tree: Node, environ: Mapping[str, str], findings: Findings) -> None:
        self._tree = tree
        self._environ = environ
        self._findings = findings
        self._lines = {name: node.line for name, node in tree.entries.items()} | {"": tree.line}
        self._origins: dict[str, str] = {}
        self._group_names: list[str] = []
        self._is_valid = True

    def build(self, name: str) -> Recipe | None:
        tree = self._tree
        self._check_top_level()
        group_nodes = self._group_nodes()
        model_nodes = models.split(tree, group_nodes)
        for finding in models.check(tree, model_nodes):
            self._findings.add([finding])
            self._is_valid = False
        if self._environ.get(variable("models")):
            message = f"{variable('models')} is only for a gateway that is started by hand"
            self._refuse("bad-value", Node(None), message, "unset it")
        if not self._is_valid:
            return None

        worker_keys = self._known_settings("workers", PrefillSettings, DecodeSettings)
        gateway_keys = self._known_settings("gateway", GatewaySettings)
        bootstrap_keys = self._known_settings("bootstrap", BootstrapSettings)
        if tree.get("resources", "gpus_per_node").value not in (None, "0"):
            worker_keys.setdefault("device", Node("auto"))
        group_keys = [group.node.entries for group in group_nodes]
        credentials = self._credentials([*group_keys, worker_keys, bootstrap_keys, gateway_keys])

        of_model = {group: model.shared for model in model_nodes for group in model.groups}
        groups = {
            group: self._group(group, credentials | of_model[group] | worker_keys)
            for group in group_nodes
        }
        bootstrap = self._process(BootstrapSettings, "bootstrap", tree, credentials, bootstrap_keys)
        gateway = self._gateway(model_nodes, credentials, gateway_keys)
        environment = self._environment(tree.get("environment"), "environment")
        resources = self._section("resources", Resources) or Resources()
        benchmark = self._section("benchmark", Benchmark)
        evaluation = self._section("evaluation", Evaluation)
        profiling = self._profiling(group_nodes)
        if not (self._is_valid and bootstrap and gateway):
            return None
        return Recipe(
            bootstrap,
            gateway,
            [group for group in groups.values() if group],
            name,
            tree.get("container").plain(),
            environment,
            resources,
            benchmark,
            evaluation,
            profiling,
            self._lines,
            self._origins,
        )

    def _refuse(self, rule: str, node: Node, message: str, remedy: str) -> None:
        self._findings.error(rule, node.line, message, remedy)
        self._is_valid = False

    def _check_top_level(self) -> None:
        for key, node in self._known(self._tree.entries, TOP_LEVEL_KEYS, "a recipe").items():
            if key in TEXT_KEYS and not isinstance(node.value, str):
                self._refuse("bad-value", node, f"{key} is no text", "give one value")
            if key in MAPPING_KEYS and not isinstance(node.value, dict):
                self._refuse("bad-value", node, f"{key} is no mapping", "indent its keys below it")

    def _known(self, given: Keys, known: Iterable[str], owner: str) -> Keys:
        """Returns the given keys that are known, and reports the others."""
        names = set(known)
        for name, node in given.items():
            if name in MISSING_FEATURES:
                check_missing_feature(self._findings, name, node)
            elif name not in names and (other := given.get(canonical(name), node)) is not node:
                message = f"{node.key} is also given on line {other.line}, as {other.key}"
                self._findings.error("duplicate-key", node.line, message, "remove one")
            elif name not in names and not name.startswith("x_"):
                message = f"{owner} has no key {node.key}"
                self._findings.error("unknown-key", node.line, message, _remedy(name, names))
        return {name: node for name, node in given.items() if name in names}

    def _known_settings(self, section: str, *kinds: type[BaseModel]) -> Keys:
        known = [name for kind in kinds for name in _recipe_settings(kind)]
        return self._known(self._tree.get(section).entries, known, section)

    def _credentials(self, sections: Iterable[Keys]) -> Keys:
        """Returns the cluster's credentials. A later section wins over an earlier one."""
        found: Keys = {}
        for section in sections:
            found |= _of_kind(section, ClusterSettings)
        return found

    def _gateway(
        self, model_nodes: list[ModelNodes], shared: Keys, own: Keys
    ) -> GatewaySettings | None:
        """Types the settings for each model, and puts them together."""
        by_model = []
        for model in model_nodes:
            for_model = shared | model.identity
            keys = own | model.options
            by_model.append(self._process(GatewaySettings, "gateway", self._tree, for_model, keys))
        # A variable can give all models one name. The rules then report that they differ.
        by_name = {settings.model_name: settings for settings in by_model if settings}
        if not by_name:
            return None
        if len(by_name) == 1:
            return next(iter(by_name.values()))
        own = {name: node for name, node in own.items() if name not in MODEL_IDENTITY}
        gateway = self._process(GatewaySettings, "gateway", self._tree, shared, own)
        return gateway and gateway.with_models(list(by_name.values()))

    def _process(self, kind: type[M], name: str, at: Node, shared: Keys, own: Keys) -> M | None:
        """Types one process's settings. Its own keys win, then shared ones, then variables."""
        shared = _of_kind(shared, kind)
        origins = set_variables(kind, self._environ)
        origins |= {setting: f"workers.{setting}" for setting in shared}
        origins |= {setting: f"{name}.{setting}" for setting in own}
        origins |= {setting: setting for setting in shared | own if setting in MESH_WIDE}
        self._origins |= {f"{name}.{setting}": origin for setting, origin in origins.items()}
        return self._typed(kind, shared | own, name, at)

    def _typed(self, kind: type[M], given: Keys, path: str, at: Node) -> M | None:
        self._lines |= {f"{path}.{name}": node.line for name, node in given.items()}
        values = {name: _value(node, kind.model_fields.get(name)) for name, node in given.items()}
        if isinstance(values.get("engine_args"), dict):
            values["engine_args"] = _engine_options(given["engine_args"])
        if issubclass(kind, ClusterSettings):
            values = from_environment(kind, self._environ) | values
        try:
            return kind.model_validate(values)
        except ValidationError as error:
            for problem in error.errors():
                self._refuse_value(problem, Node(given, at.line), path)
            return None

    def _refuse_value(self, problem: ErrorDetails, section: Node, path: str) -> None:
        keys = [key for key in problem["loc"] if isinstance(key, str)]
        node = section.get(*keys)
        reason = problem["msg"].removeprefix("Value error, ")
        # The validators name flags, and a recipe has keys.
        if keys != ["engine_args"]:
            reason = re.sub(r"--([a-z-]+)", lambda flag: flag[1].replace("-", "_"), reason)
        is_shown = keys and isinstance(node.value, str) and keys[0] not in SECRETS
        verdict = f"is {node.value!r}" if is_shown else "is not valid"
        rule = "parallel-sizes" if "must" in reason and "divide" in reason else "bad-value"
        message = f"{'.'.join([path, *keys])} {verdict}"
        self._refuse(rule, node, message, reason[0].lower() + reason[1:])

    def _section(self, name: str, kind: type[M]) -> M | None:
        node = self._tree.entries.get(name)
        if node is None:
            return None
        given = self._known(node.entries, kind.model_fields, name)
        for role in given.keys() & GROUP_ROLES.keys():  # Only `profiling` has such keys.
            steps = self._known(given[role].entries, Steps.model_fields, f"{name}.{role}")
            given[role] = Node(steps, given[role].line)
        return self._typed(kind, given, name, node)

    def _profiling(self, groups: list[GroupNode]) -> Profiling | None:
        """A sweep of `prefill.count` profiles prefill workers in the variants that have some."""
        profiling = self._section("profiling", Profiling)
        prefill = [group for group in groups if group.role == "prefill"]
        if not (profiling and profiling.prefill and prefill):
            return profiling
        if not all(group.is_empty for group in prefill):
            return profiling
        message = "profiling.prefill has no effect where prefill.count is 0"
        line = self._tree.get("profiling", "prefill").line
        self._findings.warn(
            "no-effect", line, message, "profiling.decode records the prompts there"
        )
        profiling = profiling.model_copy(update={"prefill": None})
        return profiling if profiling.roles else None

    def _environment(self, node: Node, path: str) -> dict[str, str]:
        if not isinstance(node.value, dict | None):
            self._refuse("bad-value", node, f"{path} is no mapping", "write NAME: VALUE lines")
        for entry in node.entries.values():
            is_name = re.fullmatch(r"[A-Za-z_]\w*", entry.key, re.ASCII)
            if not (is_name and isinstance(entry.value, str)):
                message = f"{path}.{entry.key} is not a variable with a text"
                self._refuse("bad-value", entry, message, "write NAME: VALUE")
            self._lines[f"{path}.{entry.key}"] = entry.line
        return {entry.key: str(entry.value) for entry in node.entries.values()}

    def _group_nodes(self) -> list[GroupNode]:
        groups = []
        for role in GROUP_ROLES:
            if role not in self._tree.entries:
                continue
            for node in self._tree.get(role).items:
                if isinstance(node.value, dict):
                    groups.append(GroupNode(role, node))
                else:
                    self._refuse("bad-value", node, f"{role} is no group", "write {count: 1}")
        return groups

    def _group_name(self, group: GroupNode, given: str | None) -> str:
        taken = self._group_names
        name = given or (f"{group.role}{len(taken)}" if group.role in taken else group.role)
        if name in (*taken, "gateway", "bootstrap"):
            message = f"the name {name} is taken"
            self._refuse("bad-value", group.node.get("name"), message, "choose another")
        taken.append(name)
        self._lines[name] = group.node.line
        return name

    def _group(self, group: GroupNode, shared: Keys) -> Group | None:
        kind = GROUP_ROLES[group.role]
        known = [*_recipe_settings(kind), *GroupKeys.model_fields, *MODEL_OPTIONS, "environment"]
        given = self._known(group.node.entries, known, group.role)
        keys = self._typed(GroupKeys, _of_kind(given, GroupKeys), group.role, group.node)
        name = self._group_name(group, keys.name if keys else None)
        environment = self._environment(given.get("environment", Node(None)), f"{name}.environment")
        if group.is_empty:
            return None
        own = _of_kind(given, kind)
        transport = (shared | own).get("transport")
        if group.role == "prefill" and transport and str(transport.value).lower() == "fake":
            remedy = "set it on decode alone"
            self._refuse("fake-prefill", transport, "a prefill worker can't be fake", remedy)
            return None
        settings = self._process(kind, name, group.node, shared, own)
        if keys is None or settings is None:
            return None
        role = "prefill" if group.role == "prefill" else "decode"
        return Group(role, name, keys.count, settings, environment)
