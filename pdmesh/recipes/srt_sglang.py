"""Translates an srt-slurm recipe's SGLang options and variables for the built-in engine."""

from pdmesh.recipes import srt_keys as keys
from pdmesh.recipes.build import MISSING_FEATURES, check_missing_feature, needs_missing_feature
from pdmesh.recipes.rules import mooncake_variables
from pdmesh.recipes.srt_translation import Leaf, Translation, number, reason_for
from pdmesh.recipes.tree import Node

UNCHUNKED_TOKENS = "131072"


class SglangBackend:
    def __init__(self, translation: Translation) -> None:
        self._translation = translation

    def start_group(self, role: str) -> None:
        if role != "aggregated":
            line = self._translation.options(role).line
            self._translation.put(f"{role}.transport", Node("mooncake", line))  # SGLang's default.

    def option(self, leaf: Leaf, role: str, name: str) -> None:
        turns_off_on_decode = role == "decode" and leaf.node.is_on
        if name in MISSING_FEATURES:
            self._missing_feature(leaf, name)
        elif name == "disable_cuda_graph" and turns_off_on_decode:
            self._translation.map(leaf, "decode.cuda_graphs", "false")
        elif name == "disable_overlap_schedule" and turns_off_on_decode:
            self._translation.map(leaf, "decode.overlap_scheduling", "false")
        elif reason := reason_for(keys.IRRELEVANT_OPTIONS, name):
            self._translation.irrelevant(leaf, reason)
        elif name.startswith("speculative"):
            self._speculative_option(leaf, role, name)
        elif name == "model" and leaf.text.rstrip("/") == "/model":
            self._translation.irrelevant(leaf, "it is where the container mounts model.path")
        elif name == "decode_extra_slots" and role == "prefill":
            self._translation.irrelevant(leaf, "only decode workers have them")
        elif name == "mamba_scheduler_strategy" and leaf.text == "extra_buffer_lazy":
            self._translation.unsupported(leaf)
        elif name in keys.SAME_OPTIONS or name == "model":
            self._translation.map(leaf, f"{role}.{name}")
        elif name in ("dtype", "kv_cache_dtype"):
            self._translation.map(leaf, f"{role}.{name}", keys.DTYPES.get(leaf.text, leaf.text))
        elif name == "chunked_prefill_size":
            self._translation.map(
                leaf, f"{role}.{name}", UNCHUNKED_TOKENS if leaf.text == "-1" else leaf.text
            )
        elif name == "disable_radix_cache" and leaf.node.is_on:
            self._translation.map(leaf, f"{role}.prefix_cache", "false")
        elif name == "disable_radix_cache":
            self._translation.report(leaf, "mapped", f"{role}.prefix_cache, which is on by default")
        elif name == "disaggregation_decode_enable_radix_cache":
            self._translation.map(leaf, f"{role}.prefix_cache")
        elif name == "stream_interval" and role == "prefill":
            self._translation.irrelevant(leaf, "a prefill worker gives one token")
        elif name == "stream_interval":
            self._translation.map(leaf, f"gateway.{name}")
        else:
            self._translation.unsupported(leaf)

    def _missing_feature(self, leaf: Leaf, name: str) -> None:
        check_missing_feature(self._translation.findings, name, leaf.node)
        if needs_missing_feature(name, leaf.node):
            self._translation.report(leaf, "unsupported", "it is needed")
        else:
            self._translation.irrelevant(leaf, "it is off")

    def _speculative_option(self, leaf: Leaf, role: str, name: str) -> None:
        options = self._translation.options(role)
        decode_options = self._translation.options("decode").entries
        algorithm = str(options.get("speculative_algorithm").value).lower()
        if algorithm == "eagle" and options.get("speculative_draft_model_path").value is None:
            algorithm = "nextn"
        if algorithm not in ("nextn", "ngram"):
            remedy = "pdmesh drafts with a checkpoint's MTP head or ngram, and runs without this"
            self._translation.unsupported(leaf, remedy)
        elif role == "prefill" and "speculative_algorithm" in decode_options:
            self._translation.irrelevant(
                leaf, "prefill workers serve any drafter without a setting"
            )
        elif name == "speculative_algorithm":
            self._translation.map(leaf, f"{role}.{name}", algorithm)
        elif name == "speculative_eagle_topk" and leaf.text == "1":
            self._translation.irrelevant(leaf, "draft tokens always form one chain")
        elif name in keys.SAME_OPTIONS:
            self._translation.map(leaf, f"{role}.{name}")
        else:
            self._translation.unsupported(leaf)

    def variable(self, leaf: Leaf, role: str) -> None:
        name = leaf.node.key
        if self._translation.options(role).get("transport").value == "nixl":
            self._translation.findings.add(mooncake_variables({name: leaf.node.line}))
        if name in keys.VARIABLE_SETTINGS:
            self._variable_as_setting(leaf, role, keys.VARIABLE_SETTINGS[name].get(role))
        elif name.startswith("SGLANG_DISAGG"):
            self._translation.unsupported(leaf)
        elif reason := reason_for(keys.IRRELEVANT_VARIABLES, name):
            self._translation.irrelevant(leaf, reason)
        else:
            self._translation.map(leaf, f"{role}.environment.{name}")

    def _variable_as_setting(self, leaf: Leaf, role: str, setting: str | None) -> None:
        if setting is None:
            self._translation.irrelevant(leaf, f"it has no meaning on {role} workers")
        elif setting == "kv_staging":
            self._translation.map(
                leaf, f"{role}.{setting}", "always" if leaf.node.is_on else "auto"
            )
        elif setting == "heartbeat_timeout_s":  # SGLang counts missed heartbeats, not seconds.
            environment = self._translation.source.get("backend", f"{role}_environment")
            interval = environment.get("SGLANG_DISAGGREGATION_HEARTBEAT_INTERVAL")
            timeout_s = number(leaf.node) * number(interval, keys.SGLANG_HEARTBEAT_S)
            self._translation.map(leaf, f"{role}.{setting}", f"{timeout_s:.0f}")
        else:
            self._translation.map(leaf, f"{role}.{setting}")
