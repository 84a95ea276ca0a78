"""Mistakes that show only when settings are seen together. Every start checks these too."""

import re
from collections.abc import Iterable, Iterator
from itertools import combinations

from pydantic import BaseModel

from pdmesh.recipes.findings import Finding
from pdmesh.recipes.recipe import Group, Recipe

Found = Iterator[Finding]

LONGEST_USEFUL_S = {
    "watchdog_timeout_s": 3600,
    "handoff_timeout_s": 3600,
    "handshake_timeout_s": 600,
    "transfer_timeout_s": 600,
    "hold_timeout_s": 1800,
    "heartbeat_s": 120,
    "heartbeat_timeout_s": 120,
    "lease_s": 600,
}
TRANSPORT_FAMILIES = {"mooncake_tcp": "mooncake"}


def check(recipe: Recipe) -> Found:
    for group in recipe.groups:
        yield from check_worker(recipe, group)
    for name in ("gateway", "bootstrap"):
        yield from _timeouts(recipe, name, getattr(recipe, name))
    for rule in (_models, _pairs, _gpus, _context, _container, _name, _jobs):
        yield from rule(recipe)


def check_worker(recipe: Recipe, group: Group) -> Found:
    own, name = group.settings, group.name

    def line(setting: str) -> int:
        return recipe.line(f"{name}.{setting}")

    if own.transport == "fake" and own.prefix_cache and "prefix_cache" in own.model_fields_set:
        message = f"{name} is fake, and would cache pages that it never filled"
        yield Finding(
            "error", "fake-with-cache", line("prefix_cache"), message, "turn its prefix cache off"
        )
    if own.transport == "fake" and own.kv_staging == "always":
        message = f"{name} must stage, and the fake transport moves nothing"
        yield Finding(
            "error", "staging-transport", line("kv_staging"), message, "leave staging to auto"
        )
    if (interval := own.mamba_track_interval) and interval % own.page_size:
        message = f"{name}'s mamba_track_interval of {interval} is no whole number of pages"
        yield Finding(
            "error",
            "bad-value",
            line("mamba_track_interval"),
            message,
            f"make it a multiple of {own.page_size}",
        )
    if (
        slots := own.max_mamba_cache_size
    ) and slots < own.slots_per_request * own.max_running_requests:
        message = (
            f"{name}'s {slots} state slots run {slots // own.slots_per_request} requests, "
            f"and max_running_requests is {own.max_running_requests}"
        )
        remedy = f"raise max_mamba_cache_size to {own.slots_per_request * own.max_running_requests}"
        yield Finding("warning", "state-pool", line("max_mamba_cache_size"), message, remedy)
    if (load := recipe.benchmark) and not load.trace and interval:
        length = load.input_len + load.answer_tokens
        if interval < length:
            message = f"{name} would checkpoint every {interval} tokens of prompts that never recur"
            remedy = f"raise mamba_track_interval to at least {length}"
            yield Finding(
                "warning", "track-interval", line("mamba_track_interval"), message, remedy
            )
    if own.num_ranks % own.ranks_on_a_node:
        message = f"{name}'s {own.num_ranks} ranks fill no whole number of nodes"
        yield Finding(
            "error", "parallel-sizes", line("ranks_per_node"), message, "change ranks_per_node"
        )
    if own.transport == "nixl":
        variables = {key: recipe.line(f"environment.{key}") for key in recipe.environment}
        variables |= {key: line(f"environment.{key}") for key in group.environment}
        yield from mooncake_variables(variables.items())
    yield from _timeouts(recipe, name, own)


def mooncake_variables(variables: Iterable[tuple[str, int]]) -> Found:
    for name, line in variables:
        if name.startswith("MC_") or "MOONCAKE" in name:
            message = f"{name} is Mooncake's, and the transport is NIXL"
            yield Finding("warning", "mooncake-variable", line, message, "remove it")


def _timeouts(recipe: Recipe, name: str, settings: BaseModel) -> Found:
    for setting, most_s in LONGEST_USEFUL_S.items():
        if (seconds := getattr(settings, setting, 0)) > most_s:
            message = f"{name}'s {setting} of {seconds:.0f} s leaves a failure unseen for that long"
            remedy = f"leave it at its default, or keep it within {most_s} s"
            yield Finding(
                "warning", "long-timeout", recipe.line(f"{name}.{setting}"), message, remedy
            )


def _models(recipe: Recipe) -> Found:
    first, served = recipe.groups[0], recipe.gateway.model_name
    if (own := first.settings.served_model_name) not in (None, served):
        message = f"served_model_name is {own} on {first.name} and {served} on the gateway"
        line = recipe.line(f"{first.name}.served_model_name")
        yield Finding("error", "different-models", line, message, "make them alike")
    for a, b in combinations(recipe.groups, 2):
        for setting in ("model", "served_model_name", "model_overrides"):
            ours, theirs = getattr(a.settings, setting), getattr(b.settings, setting)
            is_unnamed = setting == "served_model_name" and not (ours and theirs)
            if ours != theirs and not is_unnamed:
                key = "json_model_override_args" if setting == "model_overrides" else setting
                message = f"{key} is {ours} on {a.name} and {theirs} on {b.name}"
                yield Finding(
                    "error",
                    "different-models",
                    recipe.line(f"{b.name}.{key}"),
                    message,
                    "make them alike",
                )


def _pairs(recipe: Recipe) -> Found:
    for prefill in recipe.of_role("prefill"):
        for decode in recipe.of_role("decode"):
            ours, theirs, both = (
                prefill.settings,
                decode.settings,
                f"{prefill.name} and {decode.name}",
            )
            line = recipe.line(f"{decode.name}.transport")
            transports = {TRANSPORT_FAMILIES.get(s.transport, s.transport) for s in (ours, theirs)}
            if theirs.transport == "fake":
                message = f"{decode.name} is fake, so {prefill.name} won't be started"
                yield Finding("warning", "fake-decode", line, message, "remove the prefill workers")
                continue
            if len(transports - {"auto"}) > 1:
                message = f"{both} have the transports {ours.transport} and {theirs.transport}"
                yield Finding("error", "transports", line, message, "make them alike")
            stagings = ours.kv_staging, theirs.kv_staging
            forcing = prefill if ours.kv_staging == "always" else decode
            line = recipe.line(f"{forcing.name}.kv_staging")
            if {*stagings} == {"always", "never"}:
                message = f"of {both}, one must stage and the other must not"
                yield Finding("error", "staging-one-side", line, message, "make them alike")
            elif stagings.count("always") == 1:
                message = (
                    f"of {both}, only {forcing.name} asks for staging, which then holds for both"
                )
                yield Finding(
                    "warning", "staging-one-side", line, message, "set it on both or neither"
                )
    is_fake = all(group.settings.transport == "fake" for group in recipe.of_role("decode"))
    if recipe.gateway.local_prefill == "never" and not (recipe.of_role("prefill") or is_fake):
        message = "with no prefill workers and local_prefill never, nothing can be served"
        yield Finding(
            "error",
            "bad-value",
            recipe.line("gateway.local_prefill"),
            message,
            "remove local_prefill",
        )


def _gpus(recipe: Recipe) -> Found:
    nodes, per_node = recipe.resources.nodes, recipe.resources.gpus_per_node
    if not per_node:
        return
    if nodes and recipe.num_ranks > nodes * per_node:
        message = f"its {recipe.num_ranks} ranks don't fit on {nodes} nodes of {per_node} GPUs"
        remedy = "add nodes, or lower a count or a parallel size"
        yield Finding("error", "parallel-sizes", recipe.line("resources.nodes"), message, remedy)
    for group in recipe.groups:
        if (ranks := group.settings.num_ranks) > per_node and ranks % per_node:
            message = f"{group.name}'s {ranks} ranks fill no whole number of {per_node}-GPU nodes"
            line = recipe.line(f"{group.name}.tensor_parallel_size")
            yield Finding(
                "error", "parallel-sizes", line, message, f"make them a multiple of {per_node}"
            )


def _context(recipe: Recipe) -> Found:
    load, evaluation = recipe.benchmark, recipe.evaluation
    for group in recipe.groups:
        own = group.settings
        pool_tokens = own.max_total_tokens and own.per_replica(own.max_total_tokens)
        limits = {"context_length": own.context_length, "max_total_tokens": pool_tokens}
        for setting, limit in limits.items():
            if limit and load and not load.trace:
                needed = load.input_len + load.answer_tokens * (group.role == "decode")
                if needed > limit:
                    message = f"{needed} tokens exceed the {limit} of {group.name}'s {setting}"
                    line = recipe.line(f"{group.name}.{setting}")
                    yield Finding(
                        "error", "context", line, message, "raise it, or shorten the benchmark"
                    )
            if limit and evaluation and group.role == "decode" and evaluation.max_tokens > limit:
                message = f"max_tokens is above the {limit} that {group.name}'s {setting} allows"
                yield Finding(
                    "warning",
                    "max-tokens",
                    recipe.line("evaluation.max_tokens"),
                    message,
                    f"raise {setting}",
                )


def _container(recipe: Recipe) -> Found:
    image = recipe.container or ""
    if not image or "@sha256:" in image or image.endswith((".sqsh", ".sif")):
        return
    tag = image.rpartition("/")[2].rpartition(":")[2]
    if not re.search(r"\d", tag) or tag.startswith("latest"):
        message = f"the container {image} can change from one run to the next"
        yield Finding(
            "warning",
            "mutable-tag",
            recipe.line("container"),
            message,
            "name a version or a digest",
        )


def _name(recipe: Recipe) -> Found:
    used = [*(recipe.benchmark.concurrency if recipe.benchmark else [])]
    used += [recipe.evaluation.concurrency] if recipe.evaluation else []
    for said in re.findall(r"(?<![a-z])(?:conc|cc)[-_]?(\d+(?:x\d+)*)", recipe.name.lower()):
        if used and not set(map(int, said.split("x"))) <= set(used):
            message = (
                f"its name says a concurrency of {said}, and it runs {', '.join(map(str, used))}"
            )
            yield Finding(
                "warning", "name-concurrency", recipe.line("name"), message, "correct one of them"
            )


def _jobs(recipe: Recipe) -> Found:
    if not recipe.profiling:
        return
    roles = {"prefill", "decode"} if recipe.of_role("prefill") else {"decode", "aggregated"}
    named = {
        role for role in ("prefill", "decode", "aggregated") if getattr(recipe.profiling, role)
    }
    if not named or named - roles:
        message = "profiling must give steps, and only for roles that the recipe has"
        yield Finding(
            "error",
            "bad-value",
            recipe.line("profiling"),
            message,
            f"give them for {' or '.join(sorted(roles))}",
        )
