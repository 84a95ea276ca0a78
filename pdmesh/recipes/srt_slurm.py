"""Rewrites an srt-slurm recipe in pdmesh's schema, and says what became of each of its keys."""

import re
from collections.abc import Mapping
from dataclasses import replace

from pdmesh.recipes import srt_keys as keys
from pdmesh.recipes.build import LACKED, is_on, lacks
from pdmesh.recipes.findings import Findings, KeyReport, UnreadableError
from pdmesh.recipes.rules import mooncake_variables
from pdmesh.recipes.tree import Node

ROLES = {"prefill": "prefill", "decode": "decode", "aggregated": "agg"}
"""With their names in `resources`."""
UNCHUNKED_TOKENS = "131072"


def is_srt_slurm(root: Node) -> bool:
    is_foreign = {"base", "backend"} & root.entries.keys() or root.get("model").entries
    return bool(is_foreign) and "version" not in root.entries


def translate(source: Node, findings: Findings) -> Node:
    return _Translation(source, findings).run()


def _reason(table: Mapping[str, str], name: str) -> str | None:
    return next((why for pattern, why in table.items() if re.fullmatch(pattern, name)), None)


def _number(node: Node, default: float = 0) -> float:
    try:
        return default if node.value is None else float(str(node.value))
    except ValueError:
        message = f"{node.key} is {node.plain()!r}"
        raise UnreadableError("bad-value", node.line, message, "give a number") from None


class _Translation:
    def __init__(self, source: Node, findings: Findings) -> None:
        self._source = source
        self._findings = findings
        self._tree = Node({}, source.line)
        self._key, self._node = "", source
        """The leaf that is being translated."""

    def _put(self, path: str, node: Node) -> None:
        self._tree = self._tree.with_value(path.split("."), node)

    def _map(self, path: str, value: str | None = None) -> None:
        node = replace(self._node, key="")
        self._put(path, node if value is None else replace(node, value=value))
        self._note(path if value is None else f"{path}: {value}")

    def _note(self, detail: str) -> None:
        self._findings.keys[KeyReport(self._key, self._node.line, "mapped", detail)] = None

    def _ignore(self, why: str) -> None:
        self._findings.keys[KeyReport(self._key, self._node.line, "irrelevant", why)] = None

    def _lack(self, remedy: str = "pdmesh runs without it") -> None:
        self._findings.keys[KeyReport(self._key, self._node.line, "unsupported", remedy)] = None
        message = f"{self._node.key} is not supported"
        self._findings.warn("unsupported-key", self._node.line, message, remedy)

    def run(self) -> Node:
        source = self._source
        if (backend := source.get("backend", "type")).value not in (None, "sglang"):
            message = f"its back end is {backend.plain()}"
            raise UnreadableError("missing-feature", backend.line, message, "use an SGLang recipe")
        self._roles = [role for role in ROLES if self._count(role)]
        for role in self._roles:
            self._put(role, Node({}, self._config(role).line))
            if role != "aggregated":
                self._put(f"{role}.transport", Node("mooncake", self._config(role).line))
        for path, self._node in source.leaves():
            self._key = ".".join(source.get(*path[: at + 1]).key for at in range(len(path)))
            self._translate(path)
        self._check_gpus()
        return self._tree

    def _config(self, role: str) -> Node:
        return self._source.get("backend", "sglang_config", role)

    def _count(self, role: str) -> float:
        given = self._source.get("resources", f"{ROLES[role]}_workers")
        has_any = any(key.endswith("_workers") for key in self._source.get("resources").entries)
        return _number(given, not has_any and self._config(role).value is not None)

    def _translate(self, path: tuple[str, ...]) -> None:
        dotted, value = ".".join(path), str(self._node.value)
        match path:
            case ("backend", "sglang_config", role, name, *_) if role in self._roles:
                self._option(role, name)
            case ("backend", section, _) if section.removesuffix("_environment") in self._roles:
                self._variable(section.removesuffix("_environment"))
            case ("environment", _):
                for role in self._roles:
                    self._variable(role)
            case ("backend", "type"):
                self._ignore("pdmesh takes the back end's place")
            case ("backend", *_) if any(role in dotted for role in ROLES):
                self._ignore("the recipe has no workers of that role")
            case ("model", "path"):
                self._map("model", self._model())
            case ("resources", name) if re.fullmatch(
                r"(gpus_per_)?(prefill|decode|agg)(_\w+)?", name
            ):
                self._resource(name)
            case ("frontend", "args", "policy" | "router_mode") if value in keys.POLICIES:
                self._map("gateway.routing_policy", keys.POLICIES[value])
            case ("benchmark", name) if not _reason(keys.IRRELEVANT_KEYS, dotted):
                self._job(name)
            case ("profiling", *_) if self._source.get("profiling", "type").value in (
                "torch",
                "nsys",
            ):
                self._map(dotted)
            case _ if dotted in keys.MOVED:
                self._map(keys.MOVED[dotted])
            case _ if why := _reason(keys.IRRELEVANT_KEYS, dotted):
                self._ignore(why)
            case _:
                self._lack()

    def _model(self) -> str:
        """The path is usually an alias in a cluster's own file, so a hub name is looked for."""
        path = str(self._node.value).removeprefix("hf:")
        served = (self._config(role).get("served_model_name") for role in self._roles)
        names = [path, *(x.value for x in (self._source.get("identity", "model", "repo"), *served))]
        return next((name for name in names if isinstance(name, str) and "/" in name), path)

    def _resource(self, name: str) -> None:
        role = next(role for role, short in ROLES.items() if short in name)
        if name.endswith("_workers") and role in self._roles:
            self._map(f"{role}.count")
        elif name.endswith("_nodes"):
            nodes = (self._source.get("resources", f"{short}_nodes") for short in ROLES.values())
            self._map("resources.nodes", f"{sum(map(_number, nodes)):g}")
        else:
            self._ignore("a worker takes a GPU for each of its ranks")

    def _check_gpus(self) -> None:
        """A role with no nodes of its own shares the others', which the total then covers."""
        resources = self._source.get("resources")
        for role in self._roles:
            short, group = ROLES[role], self._tree.get(role)
            sizes = [_number(group.get(f"{kind}_parallel_size"), 1) for kind in ("tensor", "data")]
            ranks = sizes[0] * (1 if is_on(group.get("enable_dp_attention")) else sizes[1])
            gpus = _number(resources.get(f"{short}_nodes")) * _number(
                resources.get("gpus_per_node")
            )
            each = _number(resources.get(f"gpus_per_{short}"), gpus // self._count(role))
            if (gpus or each) and ranks > each:
                message = f"a {role} worker has {ranks:g} ranks and {each:g} GPUs"
                line, remedy = (
                    group.get("tensor_parallel_size").line,
                    f"raise {short}_nodes, or lower the size",
                )
                self._findings.error("parallel-sizes", line, message, remedy)

    def _option(self, role: str, name: str) -> None:
        node, config, value = self._node, self._config(role), str(self._node.value)
        algorithm = str(config.get("speculative_algorithm").value).lower()
        if algorithm == "eagle" and config.get("speculative_draft_model_path").value is None:
            algorithm = "nextn"
        if name in LACKED or name == "pp_size":
            lacks(self._findings, name if name in LACKED else "pipeline_parallel_size", node)
            if is_on(node) and (value != "1" or name == "enable_hisparse"):
                self._findings.keys[
                    KeyReport(self._key, node.line, "unsupported", "it is needed")
                ] = None
            else:
                self._ignore("it is off")
        elif (name, role) == ("disable_cuda_graph", "decode") and is_on(node):
            self._map("decode.cuda_graphs", "false")
        elif (name, role) == ("disable_overlap_schedule", "decode") and is_on(node):
            self._map("decode.overlap_scheduling", "false")
        elif why := _reason(keys.IRRELEVANT_OPTIONS, name):
            self._ignore(why)
        elif name.startswith("speculative") and algorithm not in ("nextn", "ngram"):
            self._lack("pdmesh drafts with a checkpoint's own head or ngram, and runs without this")
        elif name == "speculative_algorithm":
            self._map(f"{role}.{name}", algorithm)
        elif (name, value) == ("speculative_eagle_topk", "1"):
            self._ignore("drafts are always one chain")
        elif name == "model" and value.rstrip("/") == "/model":
            self._ignore("it is where the container mounts model.path")
        elif name == "decode_extra_slots" and role == "prefill":
            self._ignore("only decode workers have them")
        elif name in keys.SAME or name == "model":
            self._map(f"{role}.{name}")
        elif name in ("dtype", "kv_cache_dtype"):
            self._map(f"{role}.{name}", keys.DTYPES.get(value, value))
        elif name == "chunked_prefill_size":
            self._map(f"{role}.{name}", UNCHUNKED_TOKENS if value == "-1" else value)
        elif name == "disable_radix_cache" and is_on(node):
            self._map(f"{role}.prefix_cache", "false")
        elif name == "disable_radix_cache":
            self._note(f"{role}.prefix_cache, which is on by default")
        elif name == "disaggregation_decode_enable_radix_cache":
            self._map(f"{role}.prefix_cache")
        elif name == "stream_interval" and role == "prefill":
            self._ignore("a prefill worker gives one token")
        elif name == "stream_interval" or (name, value) == ("reasoning_parser", "qwen3"):
            self._map(f"gateway.{name}")
        else:
            self._lack()

    def _variable(self, role: str) -> None:
        name, node = self._node.key, self._node
        if self._config(role).get("transport").value == "nixl":
            self._findings.found |= dict.fromkeys(mooncake_variables([(name, node.line)]))
        if name not in keys.VARIABLES:
            if name.startswith("SGLANG_DISAGG"):
                self._lack()
            elif why := _reason(keys.IRRELEVANT_VARIABLES, name):
                self._ignore(why)
            else:
                self._map(f"{role}.environment.{name}")
        elif (setting := keys.VARIABLES[name].get(role)) is None:
            self._ignore(f"it has no meaning on {role} workers")
        elif setting == "kv_staging":
            self._map(f"{role}.{setting}", "always" if is_on(node) else "auto")
        elif setting == "heartbeat_timeout_s":
            interval = self._source.get(
                "backend", f"{role}_environment", "SGLANG_DISAGGREGATION_HEARTBEAT_INTERVAL"
            )
            self._map(
                f"{role}.{setting}",
                f"{_number(node) * _number(interval, keys.SGLANG_HEARTBEAT_S):.0f}",
            )
        else:
            self._map(f"{role}.{setting}")

    def _job(self, name: str) -> None:
        kind, value = self._source.get("benchmark", "type").value or "sa-bench", self._node.value
        is_load = kind in ("sa-bench", "mooncake-router", "trace-replay")
        if kind == "manual":
            self._ignore("nothing is run")
        elif name == "type" and is_load:
            self._put(
                "benchmark",
                replace(self._tree.get("benchmark"), value=self._tree.get("benchmark").entries),
            )
            self._note("benchmark")
        elif name == "type" and kind in keys.TASKS:
            self._map("evaluation.task", keys.TASKS[str(kind)])
        elif is_load and name == "req_rate" and value == "inf":
            self._note("benchmark.rate, which has no limit by default")
        elif is_load and name == "mooncake_workload":
            self._map("benchmark.trace", f"{value}_trace.jsonl")
        elif is_load and name in keys.BENCHMARK_KEYS:
            self._map(f"benchmark.{keys.BENCHMARK_KEYS[name]}")
        elif kind in keys.TASKS and name in keys.EVALUATION_KEYS:
            self._map(f"evaluation.{keys.EVALUATION_KEYS[name]}")
        else:
            self._lack()
