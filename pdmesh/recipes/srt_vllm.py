"""Translates an srt-slurm recipe's vLLM options and variables, for workers that run vLLM."""

import json
import re
from dataclasses import replace

from pdmesh.config import vllm
from pdmesh.config.names import canonical, flag
from pdmesh.config.values import parse_object
from pdmesh.recipes import srt_vllm_keys as keys
from pdmesh.recipes.srt_translation import Leaf, Translation, number, reason_for
from pdmesh.recipes.tree import Node
from pdmesh.recipes.vllm_rules import missing_parallelism

SETTINGS = {canonical(name.removeprefix("--")): setting for setting, name in vllm.FLAGS.items()}
SWITCHES = ("prefix_cache", "overlap_scheduling")
CONNECTOR_OPTIONS = ("kv_transfer_config", "connector")
"""Where a role has both of these options, the first holds."""


class VllmBackend:
    def __init__(self, translation: Translation) -> None:
        self._translation = translation

    def start_group(self, role: str) -> None:
        line = self._translation.source.get("backend", "type").line
        self._translation.put(f"{role}.engine", Node("vllm", line))

    def option(self, leaf: Leaf, role: str, name: str) -> None:
        translation = self._translation
        is_negated = name.startswith("no_")
        name = canonical(name.removeprefix("no_"))
        if name in CONNECTOR_OPTIONS:
            translate_connector(translation, leaf, role)
        elif flag(name) in vllm.UNSUPPORTED_PARALLELISM:
            self._parallel_size(leaf, flag(name))
        elif name == "stream_interval" and role == "prefill":
            translation.irrelevant(leaf, "a prefill worker gives one token")
        elif name == "stream_interval":
            translation.map(leaf, "gateway.stream_interval")
        elif reason := reason_for(keys.IRRELEVANT_OPTIONS, name):
            translation.irrelevant(leaf, reason)
        elif remedy := reason_for(keys.UNSUPPORTED_OPTIONS, name):
            translation.unsupported(leaf, remedy)
        elif name == "enable_expert_parallel":
            self._experts(leaf, role, is_on=leaf.node.is_on != is_negated)
        elif name == "enforce_eager" and role != "prefill":
            self._switch(leaf, f"{role}.cuda_graphs", is_on=leaf.node.is_on == is_negated)
        elif name not in SETTINGS or (name == "overlap_scheduling" and role == "prefill"):
            self._pass_on(leaf, role)
        elif SETTINGS[name] in SWITCHES:
            self._switch(leaf, f"{role}.{SETTINGS[name]}", is_on=leaf.node.is_on != is_negated)
        else:
            self._setting(leaf, role, SETTINGS[name])

    def variable(self, leaf: Leaf, role: str) -> None:
        translation = self._translation
        name = leaf.node.key
        if role == "prefill" and re.fullmatch(keys.HOLD_TIMEOUT_VARIABLE, name):
            translation.map(leaf, "prefill.hold_timeout_s")
        elif reason := reason_for(keys.IRRELEVANT_VARIABLES, name):
            translation.irrelevant(leaf, reason)
        elif remedy := reason_for(keys.UNSUPPORTED_VARIABLES, name):
            translation.unsupported(leaf, remedy)
        else:
            translation.map(leaf, f"{role}.environment.{name}")

    def _switch(self, leaf: Leaf, path: str, is_on: bool) -> None:
        self._translation.map(leaf, path, str(is_on).lower())

    def _setting(self, leaf: Leaf, role: str, setting: str) -> None:
        translation = self._translation
        path = f"{role}.{setting}"
        text = keys.DTYPES.get(leaf.text, leaf.text) if setting.endswith("dtype") else leaf.text
        accepted = keys.SETTING_VALUES.get(setting)
        if setting == "model" and text.rstrip("/") == "/model":
            translation.irrelevant(leaf, "it is where the container mounts model.path")
        elif setting == "json_model_override_args" and isinstance(leaf.node.value, dict):
            translation.map(leaf, path, json.dumps(leaf.node.as_json()))
        elif setting == "served_model_name" and isinstance(leaf.node.value, list):
            translation.map(leaf, path, leaf.node.first_item.plain())
            if len(leaf.node.items) > 1:
                message = f"{leaf.node.key} has several names"
                remedy = "only the first is served"
                translation.findings.warn("unsupported-key", leaf.node.line, message, remedy)
        elif accepted and not re.fullmatch(accepted, text):
            self._pass_on(leaf, role)
        else:
            translation.map(leaf, path, None if text == leaf.text else text)

    def _pass_on(self, leaf: Leaf, role: str) -> None:
        translation = self._translation
        if leaf.text.lower() == "false":  # Some of vLLM's switches have no `--no-` form.
            translation.irrelevant(leaf, "a false switch is left to vLLM's default")
            return
        # The option's name may have dots, so it can't be a part of a dotted path.
        path = [role, "engine_args", leaf.node.key]
        translation.tree = translation.tree.with_value(path, replace(leaf.node, key=""))
        translation.report(leaf, "mapped", f"{role}.engine_args")

    def _experts(self, leaf: Leaf, role: str, is_on: bool) -> None:
        """vLLM's switch divides the experts among all the ranks of all the replicas."""
        options = self._translation.options(role)
        ranks = number(options.get("tensor_parallel_size"), 1)
        ranks *= number(options.get("data_parallel_size"), 1)
        self._translation.map(leaf, f"{role}.expert_parallel_size", f"{ranks:g}" if is_on else "1")

    def _parallel_size(self, leaf: Leaf, name: str) -> None:
        if leaf.text == "1":
            self._translation.irrelevant(leaf, "it is off")
        else:
            found = f"{leaf.node.key} is {leaf.node.plain()}"
            self._translation.findings.add([missing_parallelism(name, found, leaf.node.line)])
            self._translation.report(leaf, "unsupported", "it is needed")


def translate_connector(translation: Translation, leaf: Leaf, role: str) -> None:
    """The mesh takes a connector's place, and keeps only its choice of transport."""
    own = translation.options(role).entries
    in_force = next((own[name] for name in CONNECTOR_OPTIONS if name in own), leaf.node)
    name = _connector_name(leaf.node)
    if in_force is not leaf.node:
        translation.irrelevant(leaf, f"the {role} workers' {in_force.key} overrides it")
    elif name.lower() in ("none", "null"):
        translation.irrelevant(leaf, "the mesh moves the KV")
    elif name not in keys.TRANSPORTS:
        translation.unsupported(leaf, f"the mesh moves the KV, and runs without {name}")
    elif role == "aggregated":
        translation.irrelevant(leaf, "aggregated workers move no KV")
    else:
        transport = keys.TRANSPORTS[name]
        translation.put(f"{role}.transport", Node(transport, leaf.node.line))
        detail = f"{role}.transport: {transport}, since the mesh replaces vLLM's connector"
        translation.report(leaf, "mapped", detail)


def _connector_name(node: Node) -> str:
    """A connector is given by a short name, or by its configuration as JSON or as a mapping."""
    if isinstance(node.value, dict):
        return str(node.get("kv_connector").plain())
    try:
        return str(parse_object(str(node.value)).get("kv_connector"))
    except ValueError:
        return str(node.plain())
