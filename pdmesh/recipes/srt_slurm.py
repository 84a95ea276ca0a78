"""Rewrites an srt-slurm recipe in pdmesh's schema, and says what became of each of its keys."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from pdmesh.recipes import srt_keys as keys
from pdmesh.recipes.build import MISSING_FEATURES, check_missing_feature, needs_missing_feature
from pdmesh.recipes.findings import Findings, KeyReport, KeyStatus, UnreadableError
from pdmesh.recipes.rules import mooncake_variables
from pdmesh.recipes.tree import Node

RESOURCE_NAMES = {"prefill": "prefill", "decode": "decode", "aggregated": "agg"}
"""Each role, with the name that it has in the keys of `resources`."""
ROLE_RESOURCE = re.compile(r"(gpus_per_)?(prefill|decode|agg)(_\w+)?")
UNCHUNKED_TOKENS = "131072"


def is_srt_slurm(root: Node) -> bool:
    has_its_keys = {"base", "backend"} & root.entries.keys() or root.get("model").entries
    return bool(has_its_keys) and "version" not in root.entries


def translate(source: Node, findings: Findings) -> Node:
    backend = source.get("backend", "type")
    if backend.value not in (None, "sglang"):
        message = f"its back end is {backend.plain()}"
        raise UnreadableError("missing-feature", backend.line, message, "use an SGLang recipe")
    return _Translator(source, findings).run()


def _reason(table: Mapping[str, str], name: str) -> str | None:
    matches = (reason for pattern, reason in table.items() if re.fullmatch(pattern, name))
    return next(matches, None)


def _number(node: Node, default: float = 0) -> float:
    try:
        return default if node.value is None else float(str(node.value))
    except ValueError:
        message = f"{node.key} is {node.plain()!r}"
        raise UnreadableError("bad-value", node.line, message, "give a number") from None


@dataclass(frozen=True)
class _Leaf:
    """One value of the srt-slurm recipe."""

    key: str
    """The dotted path, as it was written."""
    node: Node

    @property
    def text(self) -> str:
        return str(self.node.value)


class _Translator:
    def __init__(self, source: Node, findings: Findings) -> None:
        self._source = source
        self._findings = findings
        self._tree = Node({}, source.line)
        self._roles = [role for role in RESOURCE_NAMES if self._num_workers(role)]

    def run(self) -> Node:
        for role in self._roles:
            line = self._options(role).line
            self._put(role, Node({}, line))
            if role != "aggregated":
                self._put(f"{role}.transport", Node("mooncake", line))  # SGLang's default.
        for path, node in self._source.leaves():
            written = [self._source.get(*path[: depth + 1]).key for depth in range(len(path))]
            self._translate(path, _Leaf(".".join(written), node))
        for role in self._roles:
            self._check_gpus(role)
        return self._tree

    def _put(self, path: str, node: Node) -> None:
        self._tree = self._tree.with_value(path.split("."), node)

    def _report(self, leaf: _Leaf, status: KeyStatus, detail: str) -> None:
        self._findings.add_key(KeyReport(leaf.key, leaf.node.line, status, detail))

    def _map(self, leaf: _Leaf, path: str, value: str | None = None) -> None:
        """Puts the leaf at `path`, with its own value unless another is given."""
        node = replace(leaf.node, key="")
        self._put(path, node if value is None else replace(node, value=value))
        self._report(leaf, "mapped", path if value is None else f"{path}: {value}")

    def _irrelevant(self, leaf: _Leaf, reason: str) -> None:
        self._report(leaf, "irrelevant", reason)

    def _unsupported(self, leaf: _Leaf, remedy: str = "pdmesh runs without it") -> None:
        self._report(leaf, "unsupported", remedy)
        message = f"{leaf.node.key} is not supported"
        self._findings.warn("unsupported-key", leaf.node.line, message, remedy)

    def _options(self, role: str) -> Node:
        return self._source.get("backend", "sglang_config", role)

    def _num_workers(self, role: str) -> float:
        """A recipe that gives no counts has one worker for each role that has options."""
        resources = self._source.get("resources")
        has_counts = any(key.endswith("_workers") for key in resources.entries)
        has_options = self._options(role).value is not None
        default = 1 if has_options and not has_counts else 0
        return _number(resources.get(f"{RESOURCE_NAMES[role]}_workers"), default)

    def _translate(self, path: tuple[str, ...], leaf: _Leaf) -> None:
        dotted = ".".join(path)
        is_profiled = self._source.get("profiling", "type").value in ("torch", "nsys")
        match path:
            case ("backend", "sglang_config", role, name, *_) if role in self._roles:
                self._option(leaf, role, name)
            case ("backend", section, _) if section.removesuffix("_environment") in self._roles:
                self._variable(leaf, section.removesuffix("_environment"))
            case ("environment", _):
                for role in self._roles:
                    self._variable(leaf, role)
            case ("backend", "type"):
                self._irrelevant(leaf, "pdmesh takes the back end's place")
            case ("backend", *_) if any(role in dotted for role in RESOURCE_NAMES):
                self._irrelevant(leaf, "the recipe has no workers of that role")
            case ("model", "path"):
                self._map(leaf, "model", self._model(leaf))
            case ("resources", name) if ROLE_RESOURCE.fullmatch(name):
                self._resource(leaf, name)
            case ("frontend", "args", "policy" | "router_mode") if leaf.text in keys.POLICIES:
                self._map(leaf, "gateway.routing_policy", keys.POLICIES[leaf.text])
            case ("benchmark", name) if not _reason(keys.IRRELEVANT_KEYS, dotted):
                self._benchmark(leaf, name)
            case ("profiling", *_) if is_profiled:
                self._map(leaf, dotted)
            case _ if dotted in keys.MOVED_KEYS:
                self._map(leaf, keys.MOVED_KEYS[dotted])
            case _ if reason := _reason(keys.IRRELEVANT_KEYS, dotted):
                self._irrelevant(leaf, reason)
            case _:
                self._unsupported(leaf)

    def _model(self, leaf: _Leaf) -> str:
        """`model.path` is usually an alias in a cluster's own file, so look for a hub name."""
        path = leaf.text.removeprefix("hf:")
        names = [path, self._source.get("identity", "model", "repo").value]
        names += [self._options(role).get("served_model_name").value for role in self._roles]
        return next((name for name in names if isinstance(name, str) and "/" in name), path)

    def _resource(self, leaf: _Leaf, name: str) -> None:
        role = next(role for role, short in RESOURCE_NAMES.items() if short in name)
        if name.endswith("_workers") and role in self._roles:
            self._map(leaf, f"{role}.count")
        elif name.endswith("_nodes"):
            self._map(leaf, "resources.nodes", f"{sum(map(self._num_nodes, RESOURCE_NAMES)):g}")
        else:
            self._irrelevant(leaf, "a worker takes a GPU for each of its ranks")

    def _num_nodes(self, role: str) -> float:
        return _number(self._source.get("resources", f"{RESOURCE_NAMES[role]}_nodes"))

    def _check_gpus(self, role: str) -> None:
        """A role with no nodes of its own shares the others'. Another rule checks the total."""
        resources = self._source.get("resources")
        short = RESOURCE_NAMES[role]
        group = self._tree.get(role)
        ranks = _number(group.get("tensor_parallel_size"), 1)
        replicas = _number(group.get("data_parallel_size"), 1)
        if not group.get("enable_dp_attention").is_on:
            ranks *= replicas
        role_gpus = self._num_nodes(role) * _number(resources.get("gpus_per_node"))
        even_share = role_gpus // self._num_workers(role)
        worker_gpus = _number(resources.get(f"gpus_per_{short}"), even_share)
        if (role_gpus or worker_gpus) and ranks > worker_gpus:
            message = f"a {role} worker has {ranks:g} ranks and {worker_gpus:g} GPUs"
            remedy = f"raise {short}_nodes, or lower the size"
            line = group.get("tensor_parallel_size").line
            self._findings.error("parallel-sizes", line, message, remedy)

    def _option(self, leaf: _Leaf, role: str, name: str) -> None:
        """Translates one of SGLang's command-line options."""
        turns_off_on_decode = role == "decode" and leaf.node.is_on
        if name in MISSING_FEATURES or name == "pp_size":
            self._missing_feature(leaf, "pipeline_parallel_size" if name == "pp_size" else name)
        elif name == "disable_cuda_graph" and turns_off_on_decode:
            self._map(leaf, "decode.cuda_graphs", "false")
        elif name == "disable_overlap_schedule" and turns_off_on_decode:
            self._map(leaf, "decode.overlap_scheduling", "false")
        elif reason := _reason(keys.IRRELEVANT_OPTIONS, name):
            self._irrelevant(leaf, reason)
        elif name.startswith("speculative"):
            self._speculative_option(leaf, role, name)
        elif name == "model" and leaf.text.rstrip("/") == "/model":
            self._irrelevant(leaf, "it is where the container mounts model.path")
        elif name == "decode_extra_slots" and role == "prefill":
            self._irrelevant(leaf, "only decode workers have them")
        elif name in keys.SAME_OPTIONS or name == "model":
            self._map(leaf, f"{role}.{name}")
        elif name in ("dtype", "kv_cache_dtype"):
            self._map(leaf, f"{role}.{name}", keys.DTYPES.get(leaf.text, leaf.text))
        elif name == "chunked_prefill_size":
            self._map(leaf, f"{role}.{name}", UNCHUNKED_TOKENS if leaf.text == "-1" else leaf.text)
        elif name == "disable_radix_cache" and leaf.node.is_on:
            self._map(leaf, f"{role}.prefix_cache", "false")
        elif name == "disable_radix_cache":
            self._report(leaf, "mapped", f"{role}.prefix_cache, which is on by default")
        elif name == "disaggregation_decode_enable_radix_cache":
            self._map(leaf, f"{role}.prefix_cache")
        elif name == "stream_interval" and role == "prefill":
            self._irrelevant(leaf, "a prefill worker gives one token")
        elif name == "stream_interval" or (name == "reasoning_parser" and leaf.text == "qwen3"):
            self._map(leaf, f"gateway.{name}")
        else:
            self._unsupported(leaf)

    def _missing_feature(self, leaf: _Leaf, name: str) -> None:
        check_missing_feature(self._findings, name, leaf.node)
        if needs_missing_feature(name, leaf.node):
            self._report(leaf, "unsupported", "it is needed")
        else:
            self._irrelevant(leaf, "it is off")

    def _speculative_option(self, leaf: _Leaf, role: str, name: str) -> None:
        options = self._options(role)
        algorithm = str(options.get("speculative_algorithm").value).lower()
        if algorithm == "eagle" and options.get("speculative_draft_model_path").value is None:
            algorithm = "nextn"
        if algorithm not in ("nextn", "ngram"):
            remedy = "pdmesh drafts with a checkpoint's MTP head or ngram, and runs without this"
            self._unsupported(leaf, remedy)
        elif name == "speculative_algorithm":
            self._map(leaf, f"{role}.{name}", algorithm)
        elif name == "speculative_eagle_topk" and leaf.text == "1":
            self._irrelevant(leaf, "draft tokens always form one chain")
        elif name in keys.SAME_OPTIONS:
            self._map(leaf, f"{role}.{name}")
        else:
            self._unsupported(leaf)

    def _variable(self, leaf: _Leaf, role: str) -> None:
        name = leaf.node.key
        if self._options(role).get("transport").value == "nixl":
            self._findings.add(mooncake_variables({name: leaf.node.line}))
        if name in keys.VARIABLE_SETTINGS:
            self._variable_as_setting(leaf, role, keys.VARIABLE_SETTINGS[name].get(role))
        elif name.startswith("SGLANG_DISAGG"):
            self._unsupported(leaf)
        elif reason := _reason(keys.IRRELEVANT_VARIABLES, name):
            self._irrelevant(leaf, reason)
        else:
            self._map(leaf, f"{role}.environment.{name}")

    def _variable_as_setting(self, leaf: _Leaf, role: str, setting: str | None) -> None:
        if setting is None:
            self._irrelevant(leaf, f"it has no meaning on {role} workers")
        elif setting == "kv_staging":
            self._map(leaf, f"{role}.{setting}", "always" if leaf.node.is_on else "auto")
        elif setting == "heartbeat_timeout_s":  # SGLang counts missed heartbeats, not seconds.
            environment = self._source.get("backend", f"{role}_environment")
            interval = environment.get("SGLANG_DISAGGREGATION_HEARTBEAT_INTERVAL")
            timeout_s = _number(leaf.node) * _number(interval, keys.SGLANG_HEARTBEAT_S)
            self._map(leaf, f"{role}.{setting}", f"{timeout_s:.0f}")
        else:
            self._map(leaf, f"{role}.{setting}")

    def _benchmark(self, leaf: _Leaf, name: str) -> None:
        """srt-slurm's `benchmark` section holds either a load test or an evaluation."""
        kind = self._source.get("benchmark", "type").plain() or "sa-bench"
        if kind == "manual":
            self._irrelevant(leaf, "nothing is run")
        elif kind in ("sa-bench", "mooncake-router", "trace-replay"):
            self._load_test(leaf, name)
        elif str(kind) in keys.TASKS and name == "type":
            self._map(leaf, "evaluation.task", keys.TASKS[kind])
        elif str(kind) in keys.TASKS and name in keys.EVALUATION_KEYS:
            self._map(leaf, f"evaluation.{keys.EVALUATION_KEYS[name]}")
        else:
            self._unsupported(leaf)

    def _load_test(self, leaf: _Leaf, name: str) -> None:
        if name == "type":  # The section must exist, even if no other key lands in it.
            section = self._tree.get("benchmark")
            self._put("benchmark", replace(section, value=section.entries))
            self._report(leaf, "mapped", "benchmark")
        elif name == "req_rate" and leaf.text == "inf":
            self._report(leaf, "mapped", "benchmark.rate, which has no limit by default")
        elif name == "mooncake_workload":
            self._map(leaf, "benchmark.trace", f"{leaf.text}_trace.jsonl")
        elif name in keys.BENCHMARK_KEYS:
            self._map(leaf, f"benchmark.{keys.BENCHMARK_KEYS[name]}")
        else:
            self._unsupported(leaf)
