"""Finds the mistakes that show only when settings are seen together. Every start checks these."""

import re
from collections.abc import Iterator, Mapping
from itertools import combinations, product

from pdmesh.config import transformers, vllm
from pdmesh.config.no_effect import find as find_no_effect
from pdmesh.config.settings import Settings, WorkerSettings
from pdmesh.recipes import labels, no_effect, vllm_rules
from pdmesh.recipes.findings import Cause, Finding
from pdmesh.recipes.recipe import Group, Recipe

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
COMMIT = re.compile(r"(?=.*[a-f])(?=.*[0-9])[0-9a-f]{7,40}")
"""A label of digits alone is more likely a date or a build's number."""


def check(recipe: Recipe) -> Iterator[Finding]:
    """Checks a whole mesh."""
    for of_model in recipe.by_model():
        for group in of_model.groups:
            yield from _group(of_model, group)
        for rule in (_models, _pairs, _context, _profiling):
            yield from rule(of_model)
    yield from _timeouts(recipe, "gateway", recipe.gateway)
    yield from _timeouts(recipe, "bootstrap", recipe.bootstrap)
    for rule in (_measured_model, _gpus, labels.check_container):
        yield from rule(recipe)
    yield from no_effect.in_mesh(recipe)


def check_lone_worker(recipe: Recipe, group: Group) -> Iterator[Finding]:
    """Checks a worker that was started by hand. Its group has the process's environment."""
    yield from _group(recipe, group)
    yield from no_effect.in_worker_started_by_hand(group.settings, group.environment)


def _group(recipe: Recipe, group: Group) -> Iterator[Finding]:
    if group.settings.engine == "vllm":
        yield from vllm_rules.check(recipe, group)
    else:
        for rule in (_fake_transport, _recurrent_states, _whole_nodes, _transformers):
            yield from rule(recipe, group)
    yield from _revision_label(recipe, group)
    yield from _transport_variables(recipe, group)
    yield from _timeouts(recipe, group.name, group.settings)


def _fake_transport(recipe: Recipe, group: Group) -> Iterator[Finding]:
    settings = group.settings
    if settings.transport != "fake":
        return
    if settings.prefix_cache and "prefix_cache" in settings.model_fields_set:
        message = f"{group.name} is fake, and would cache pages that it never filled"
        line = recipe.line_of(group, "prefix_cache")
        yield Finding.error("fake-with-cache", line, message, "turn its prefix cache off")
    if settings.kv_staging == "always":
        message = f"{group.name} must stage, and the fake transport moves nothing"
        line = recipe.line_of(group, "kv_staging")
        yield Finding.error("staging-transport", line, message, "leave staging to auto")


def _recurrent_states(recipe: Recipe, group: Group) -> Iterator[Finding]:
    settings = group.settings
    interval = settings.mamba_track_interval
    interval_line = recipe.line_of(group, "mamba_track_interval")
    if interval and interval % settings.page_size:
        message = f"{group.name}'s mamba_track_interval of {interval} is no whole number of pages"
        remedy = f"make it a multiple of {settings.page_size}"
        yield Finding.error("bad-value", interval_line, message, remedy)

    slots = settings.max_mamba_cache_size
    needed_slots = settings.slots_per_request * settings.max_running_requests
    if slots and slots < needed_slots:
        message = (
            f"{group.name}'s {slots} state slots run {slots // settings.slots_per_request} "
            f"requests, and max_running_requests of {settings.max_running_requests} needs "
            f"{needed_slots}"
        )
        remedy = f"give max_mamba_cache_size {settings.slots_per_request} slots for each request"
        line = recipe.line_of(group, "max_mamba_cache_size")
        subject = f"{group.name}'s {slots} slots of {needed_slots}"
        cause = Cause("these state pools are too small for max_running_requests", subject)
        yield Finding.warning("state-pool", line, message, remedy, cause)

    benchmark = recipe.benchmark
    has_checkpoints = settings.prefix_cache and settings.slots_per_request > 1
    if interval and has_checkpoints and benchmark and not benchmark.trace:
        length = benchmark.input_len + benchmark.answer_tokens
        if interval < length and benchmark.phase != "decode":  # That phase repeats its prompt.
            message = (
                f"{group.name} would checkpoint every {interval} of the {length} tokens of "
                "requests that never recur"
            )
            remedy = "raise mamba_track_interval to the benchmark's input plus output length"
            subject = f"{group.name} every {interval} of {length} tokens"
            cause = Cause("these would checkpoint prompts that never recur", subject)
            yield Finding.warning("track-interval", interval_line, message, remedy, cause)


def _transformers(recipe: Recipe, group: Group) -> Iterator[Finding]:
    if group.settings.model_impl == "transformers":
        for missing in transformers.missing_features(group.settings):
            message = f"{group.name} runs on {missing.message}"
            line = recipe.line_of(group, missing.setting)
            yield Finding.error("engine-setting", line, message, missing.remedy)


def _whole_nodes(recipe: Recipe, group: Group) -> Iterator[Finding]:
    settings = group.settings
    if settings.num_ranks % settings.ranks_on_a_node:
        message = f"{group.name}'s {settings.num_ranks} ranks fill no whole number of nodes"
        line = recipe.line_of(group, "ranks_per_node")
        yield Finding.error("parallel-sizes", line, message, "change ranks_per_node")


def _revision_label(recipe: Recipe, group: Group) -> Iterator[Finding]:
    label = group.settings.revision
    if COMMIT.fullmatch(label) and not group.settings.model_revision:
        message = f"revision {label} looks like a commit, but is only a label for pairing workers"
        remedy = "to serve that commit from the hub, set model_revision"
        yield Finding.warning("revision-label", recipe.line_of(group, "revision"), message, remedy)


def _transport_variables(recipe: Recipe, group: Group) -> Iterator[Finding]:
    if group.settings.transport == "nixl":
        lines = {name: recipe.line(f"environment.{name}") for name in recipe.environment}
        lines |= {name: recipe.line_of(group, f"environment.{name}") for name in group.environment}
        yield from mooncake_variables(lines)


def mooncake_variables(lines: Mapping[str, int]) -> Iterator[Finding]:
    """Checks the variables of a worker that uses NIXL. `lines` has each variable's line."""
    for name, line in lines.items():
        if name.startswith("MC_") or "MOONCAKE" in name:
            message = f"{name} is Mooncake's, and the transport is NIXL"
            cause = Cause("the transport is NIXL, and these variables are Mooncake's", name)
            yield Finding.warning("mooncake-variable", line, message, "remove it", cause)


def _timeouts(recipe: Recipe, process: str, settings: Settings) -> Iterator[Finding]:
    unused = {each.setting for each in find_no_effect(settings)}
    for setting, seconds in settings.model_dump(include=LONGEST_USEFUL_S.keys() - unused).items():
        if seconds > LONGEST_USEFUL_S[setting]:
            subject = f"{setting} of {seconds:.0f} s"
            message = (
                f"{subject} is over {LONGEST_USEFUL_S[setting]} s, and leaves a failure unseen for "
                "that long"
            )
            line = recipe.line(f"{process}.{setting}")
            cause = Cause("these timeouts would leave a failure unseen for as long", subject)
            yield Finding.warning("long-timeout", line, message, "leave it at its default", cause)


def _models(recipe: Recipe) -> Iterator[Finding]:
    first = recipe.groups[0]
    worker_name = first.settings.served_model_name
    gateway_name = recipe.gateway.model_name
    if worker_name not in (None, gateway_name):
        message = (
            f"served_model_name is {worker_name} on {first.name} and {gateway_name} on the gateway"
        )
        line = recipe.line_of(first, "served_model_name")
        yield Finding.error("different-models", line, message, "make them alike")
    for one, other in combinations(recipe.groups, 2):
        ours = _model_identity(one.settings)
        theirs = _model_identity(other.settings)
        for setting, value in ours.items():
            if setting in theirs and value != theirs[setting]:
                message = (
                    f"{setting} is {value} on {one.name} and {theirs[setting]} on {other.name}"
                )
                line = recipe.line_of(other, setting)
                remedy = "make them alike, or give each model its own served_model_name"
                yield Finding.error("different-models", line, message, remedy)


def _model_identity(settings: WorkerSettings) -> dict[str, object]:
    """Returns the settings that must be equal on all workers. A served name may be left out."""
    identity: dict[str, object] = {"model": settings.model}
    identity["model_revision"] = settings.model_revision or "main"
    if settings.served_model_name:
        identity["served_model_name"] = settings.served_model_name
    identity["json_model_override_args"] = settings.model_overrides
    return identity


def _measured_model(recipe: Recipe) -> Iterator[Finding]:
    served = [settings.model_name for settings in recipe.gateway.for_each_model()]
    for section, job in {"benchmark": recipe.benchmark, "evaluation": recipe.evaluation}.items():
        if job is None:
            continue
        line = recipe.line(f"{section}.model")
        name = job.model or served[0]
        if name not in served:
            message = f"{section}.model is {name}, and the recipe serves {', '.join(served)}"
            yield Finding.error("bad-value", line, message, "name one of those")
        elif name != recipe.measured_model:
            message = f"the benchmark is for {recipe.measured_model}, and the {section} for {name}"
            yield Finding.error("bad-value", line, message, "give both the same model")


def _pairs(recipe: Recipe) -> Iterator[Finding]:
    for prefill, decode in product(recipe.of_role("prefill"), recipe.of_role("decode")):
        if decode.settings.transport == "fake":
            message = f"{decode.name} is fake, so {prefill.name} won't be started"
            line = recipe.line_of(decode, "transport")
            cause = Cause(f"{decode.name} is fake, so these won't be started", prefill.name)
            yield Finding.warning(
                "fake-decode",
                line,
                message,
                "set its count to 0, or choose another transport",
                cause,
            )
        else:
            yield from _pair_transports(recipe, prefill, decode)
            if "vllm" in (prefill.settings.engine, decode.settings.engine):
                yield from vllm_rules.check_pair(recipe, prefill, decode)
            else:
                yield from _pair_staging(recipe, prefill, decode)
    needs_prefill = recipe.gateway.local_prefill == "never" and not recipe.is_fake
    if needs_prefill and not recipe.of_role("prefill"):
        name = recipe.gateway.model_name
        message = f"with no prefill workers and local_prefill never, {name} can't be served"
        line = recipe.line("gateway.local_prefill")
        remedy = "set it to fallback, which leaves every prompt to the prefill workers if any run"
        yield Finding.error("bad-value", line, message, remedy)


def _pair_transports(recipe: Recipe, prefill: Group, decode: Group) -> Iterator[Finding]:
    transports = [prefill.settings.transport, decode.settings.transport]
    families = {TRANSPORT_FAMILIES.get(transport, transport) for transport in transports}
    if len(families - {"auto"}) > 1:
        message = f"{prefill.name} and {decode.name} have the transports {' and '.join(transports)}"
        line = recipe.line_of(decode, "transport")
        yield Finding.error("transports", line, message, "make them alike")


def _pair_staging(recipe: Recipe, prefill: Group, decode: Group) -> Iterator[Finding]:
    modes = [prefill.settings.kv_staging, decode.settings.kv_staging]
    pair = f"{prefill.name} and {decode.name}"
    forcing = prefill if prefill.settings.kv_staging == "always" else decode
    line = recipe.line_of(forcing, "kv_staging")
    if set(modes) == {"always", "never"}:
        message = f"of {pair}, one must stage and the other must not"
        yield Finding.error("staging-one-side", line, message, "make them alike")
    elif modes.count("always") == 1:
        message = f"of {pair}, only {forcing.name} asks for staging, which then holds for both"
        cause = Cause("one side asks for staging, which then holds for both of", pair)
        yield Finding.warning("staging-one-side", line, message, "set it on both or neither", cause)


def _gpus(recipe: Recipe) -> Iterator[Finding]:
    nodes = recipe.resources.nodes
    per_node = recipe.resources.gpus_per_node
    if not per_node:
        return
    if nodes and recipe.num_ranks > nodes * per_node:
        message = f"its {recipe.num_ranks} ranks don't fit on {nodes} nodes of {per_node} GPUs"
        remedy = "add nodes, or lower a count or a parallel size"
        yield Finding.error("parallel-sizes", recipe.line("resources.nodes"), message, remedy)
    for group in recipe.groups:
        ranks = group.settings.ranks_on_a_node
        if group.settings.engine == "pdmesh" and ranks > per_node and ranks % per_node:
            message = f"{group.name}'s {ranks} ranks fill no whole number of {per_node}-GPU nodes"
            remedy = f"make them a multiple of {per_node}"
            line = recipe.line_of(group, "tensor_parallel_size")
            yield Finding.error("parallel-sizes", line, message, remedy)


def _context(recipe: Recipe) -> Iterator[Finding]:
    for group in recipe.groups:
        settings = group.settings
        if settings.context_length:
            yield from _jobs_fit(recipe, group, "context_length", settings.context_length)
        if settings.max_total_tokens:
            pool_tokens = settings.per_replica(settings.max_total_tokens)
            yield from _jobs_fit(recipe, group, "max_total_tokens", pool_tokens)


def _jobs_fit(recipe: Recipe, group: Group, setting: str, limit: int) -> Iterator[Finding]:
    """Checks that the benchmark's and the evaluation's requests fit in `limit` tokens."""
    is_decode = group.role == "decode"
    benchmark = recipe.benchmark
    if benchmark and not benchmark.trace:
        needed = benchmark.input_len + (benchmark.answer_tokens if is_decode else 0)
        if needed > limit:
            message = f"{needed} tokens exceed the {limit} of {group.name}'s {setting}"
            line = recipe.line_of(group, setting)
            yield Finding.error("context", line, message, "raise it, or shorten the benchmark")
    if is_decode and recipe.evaluation and recipe.evaluation.max_tokens > limit:
        message = f"max_tokens is above the {limit} that {group.name}'s {setting} allows"
        line = recipe.line("evaluation.max_tokens")
        cause = Cause("max_tokens is above these limits", f"{group.name}'s {setting} of {limit}")
        yield Finding.warning("max-tokens", line, message, f"raise {setting}", cause)


def _profiling(recipe: Recipe) -> Iterator[Finding]:
    if not recipe.profiling:
        return
    roles = {"prefill", "decode"} if recipe.of_role("prefill") else {"decode", "aggregated"}
    profiled = recipe.profiling.roles
    if not profiled or profiled - roles:
        message = "profiling must give steps, and only for roles that the recipe has"
        remedy = f"give them for {' or '.join(sorted(roles))}"
        yield Finding.error("bad-value", recipe.line("profiling"), message, remedy)
    for role in sorted(profiled):
        groups = recipe.of_role("prefill" if role == "prefill" else "decode")
        if {group.settings.engine for group in groups} == {"vllm"}:
            reason = vllm.UNUSED["profile_steps"]
            message = f"profiling.{role} has no effect: {reason}"
            line = recipe.line(f"profiling.{role}")
            cause = Cause(f"these have no effect, since {reason}", f"profiling.{role}")
            yield Finding.warning("no-effect", line, message, "remove it", cause)
