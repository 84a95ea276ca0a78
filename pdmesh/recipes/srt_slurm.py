"""Rewrites an srt-slurm recipe in pdmesh's schema, and says what became of each of its keys."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace

from pdmesh.recipes import srt_gateway
from pdmesh.recipes import srt_keys as keys
from pdmesh.recipes.findings import Findings, UnreadableError
from pdmesh.recipes.srt_prefixes import complete_options
from pdmesh.recipes.srt_sglang import SglangBackend
from pdmesh.recipes.srt_translation import (
    RESOURCE_NAMES,
    Backend,
    Leaf,
    Translation,
    number,
    reason_for,
)
from pdmesh.recipes.srt_vllm import VllmBackend, translate_connector
from pdmesh.recipes.tree import Node

BACKENDS: dict[str, Callable[[Translation], Backend]] = {
    "sglang": SglangBackend,
    "vllm": VllmBackend,
}
ROLE_RESOURCE = re.compile(r"(gpus_per_)?(prefill|decode|agg)(_\w+)?")


def is_srt_slurm(root: Node) -> bool:
    has_its_keys = {"base", "backend"} & root.entries.keys() or root.get("model").entries
    return bool(has_its_keys) and "version" not in root.entries


def translate(source: Node, findings: Findings) -> Node:
    backend = source.get("backend", "type")
    engine = str(backend.plain() or "sglang")
    if engine not in BACKENDS:
        remedy = "use an SGLang or a vLLM recipe"
        raise UnreadableError("missing-feature", backend.line, f"its back end is {engine}", remedy)
    return _Translator(source, engine, findings).run()


class _Translator:
    def __init__(self, source: Node, engine: str, findings: Findings) -> None:
        self._translation = Translation(source, engine, findings)
        self._backend = BACKENDS[engine](self._translation)

    def run(self) -> Node:
        translation = self._translation
        for role in translation.roles:
            complete_options(translation, role)
            translation.put(role, Node({}, translation.options(role).line))
            self._backend.start_group(role)
        for path, node in self._leaves(translation.source, ()):
            written = [translation.source.get(*path[: depth + 1]).key for depth in range(len(path))]
            self._translate(path, Leaf(".".join(written), node))
        for role in translation.roles:
            self._check_gpus(role)
        return translation.tree

    def _leaves(self, node: Node, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Node]]:
        is_option = path[:-2] == ("backend", self._translation.options_section)
        if is_option or not isinstance(node.value, dict):
            yield path, node
        else:
            for name, child in node.entries.items():
                yield from self._leaves(child, (*path, name))

    def _translate(self, path: tuple[str, ...], leaf: Leaf) -> None:
        dotted = ".".join(path)
        is_profiled = self._translation.source.get("profiling", "type").value in ("torch", "nsys")
        roles = self._translation.roles
        options = self._translation.options_section
        match path:
            case ("backend", section, role, name) if section == options and role in roles:
                self._option(leaf, role, name)
            case ("backend", section, _) if section.removesuffix("_environment") in roles:
                self._backend.variable(leaf, section.removesuffix("_environment"))
            case ("environment", _):
                for role in roles:
                    self._backend.variable(leaf, role)
            case ("backend", "type") if self._translation.engine == "vllm":
                self._translation.report(leaf, "mapped", "engine: vllm")
            case ("backend", "connector") if self._translation.engine == "vllm":
                for role in roles:
                    translate_connector(self._translation, leaf, role)
            case ("backend", "type"):
                self._translation.irrelevant(leaf, "pdmesh takes the back end's place")
            case ("backend", *_) if any(role in dotted for role in RESOURCE_NAMES.keys() - roles):
                self._translation.irrelevant(leaf, "the recipe has no workers of that role")
            case ("model", "path"):
                self._translation.map(leaf, "model", self._model(leaf))
            case ("resources", name) if ROLE_RESOURCE.fullmatch(name):
                self._resource(leaf, name)
            case ("frontend", "args", "policy" | "router_mode") if leaf.text in keys.POLICIES:
                self._translation.map(leaf, "gateway.routing_policy", keys.POLICIES[leaf.text])
            case ("benchmark", name) if not reason_for(keys.IRRELEVANT_KEYS, dotted):
                self._benchmark(leaf, name)
            case ("profiling", *_) if is_profiled:
                self._translation.map(leaf, dotted)
            case _ if dotted in keys.MOVED_KEYS:
                self._translation.map(leaf, keys.MOVED_KEYS[dotted])
            case _ if reason := reason_for(keys.IRRELEVANT_KEYS, dotted):
                self._translation.irrelevant(leaf, reason)
            case _:
                self._translation.unsupported(leaf)

    def _option(self, leaf: Leaf, role: str, name: str) -> None:
        if name == "revision" and self._has_local_model(role):
            self._translation.irrelevant(leaf, "the model is a folder, which has no revisions")
        elif not srt_gateway.translate_option(self._translation, leaf, role, name):
            self._backend.option(leaf, role, name)

    def _has_local_model(self, role: str) -> bool:
        own = str(self._translation.options(role).get("model").value or "/model")
        path = Leaf("model.path", self._translation.source.get("model", "path"))
        model = self._model(path) if own.rstrip("/") == "/model" else own
        return model.startswith(("/", ".", "~"))

    def _model(self, leaf: Leaf) -> str:
        """`model.path` is usually an alias in a cluster's own file, so look for a hub name."""
        path = leaf.text.removeprefix("hf:")
        names = [path, self._translation.source.get("identity", "model", "repo").value]
        names += [
            self._translation.options(role).get("served_model_name").first_item.value
            for role in self._translation.roles
        ]
        return next((name for name in names if isinstance(name, str) and "/" in name), path)

    def _resource(self, leaf: Leaf, name: str) -> None:
        role = next(role for role, short in RESOURCE_NAMES.items() if short in name)
        if name.endswith("_workers") and role in self._translation.roles:
            self._translation.map(leaf, f"{role}.count")
        elif name.endswith("_nodes"):
            num_nodes = sum(map(self._num_nodes, RESOURCE_NAMES))
            self._translation.map(leaf, "resources.nodes", f"{num_nodes:g}")
        else:
            self._translation.irrelevant(leaf, "a worker takes a GPU for each of its ranks")

    def _num_nodes(self, role: str) -> float:
        return number(self._translation.source.get("resources", f"{RESOURCE_NAMES[role]}_nodes"))

    def _check_gpus(self, role: str) -> None:
        """A role with no nodes of its own shares the others'. Another rule checks the total."""
        resources = self._translation.source.get("resources")
        short = RESOURCE_NAMES[role]
        group = self._translation.tree.get(role)
        ranks = number(group.get("tensor_parallel_size"), 1)
        replicas = number(group.get("data_parallel_size"), 1)
        if not group.get("enable_dp_attention").is_on:
            ranks *= replicas
        role_gpus = self._num_nodes(role) * number(resources.get("gpus_per_node"))
        even_share = role_gpus // self._translation.num_workers(role)
        worker_gpus = number(resources.get(f"gpus_per_{short}"), even_share)
        if (role_gpus or worker_gpus) and ranks > worker_gpus:
            message = f"a {role} worker has {ranks:g} ranks and {worker_gpus:g} GPUs"
            remedy = f"raise {short}_nodes, or lower the size"
            line = group.get("tensor_parallel_size").line
            self._translation.findings.error("parallel-sizes", line, message, remedy)

    def _benchmark(self, leaf: Leaf, name: str) -> None:
        """srt-slurm's `benchmark` section holds either a load test or an evaluation."""
        kind = self._translation.source.get("benchmark", "type").plain() or "sa-bench"
        if kind == "manual":
            self._translation.irrelevant(leaf, "nothing is run")
        elif kind in ("sa-bench", "mooncake-router", "trace-replay"):
            self._load_test(leaf, name)
        elif str(kind) in keys.TASKS and name == "type":
            self._translation.map(leaf, "evaluation.task", keys.TASKS[kind])
        elif str(kind) in keys.TASKS and name in keys.EVALUATION_KEYS:
            self._translation.map(leaf, f"evaluation.{keys.EVALUATION_KEYS[name]}")
        else:
            self._translation.unsupported(leaf)

    def _load_test(self, leaf: Leaf, name: str) -> None:
        if name == "type":  # The section must exist, even if no other key lands in it.
            section = self._translation.tree.get("benchmark")
            self._translation.put("benchmark", replace(section, value=section.entries))
            self._translation.report(leaf, "mapped", "benchmark")
        elif name == "req_rate" and leaf.text == "inf":
            self._translation.report(
                leaf, "mapped", "benchmark.rate, which has no limit by default"
            )
        elif name == "mooncake_workload":
            self._translation.map(leaf, "benchmark.trace", f"{leaf.text}_trace.jsonl")
        elif name in keys.BENCHMARK_KEYS:
            self._translation.map(leaf, f"benchmark.{keys.BENCHMARK_KEYS[name]}")
        else:
            self._translation.unsupported(leaf)
