"""The `no-effect` rule: warns of settings that are accepted and change nothing."""

from collections.abc import Iterator, Mapping

from pdmesh.config import no_effect
from pdmesh.config.names import flag
from pdmesh.config.no_effect import NoEffect
from pdmesh.config.settings import DecodeSettings, Settings, WorkerSettings
from pdmesh.config.sources import set_variables
from pdmesh.recipes.findings import Cause, Finding
from pdmesh.recipes.recipe import Recipe

LOCAL_PREFILL_MODES = {"short_prompt_tokens": ("auto",), "target_gap_ms": ("auto", "fallback")}
"""The values of `gateway.local_prefill` with which each of these settings has an effect."""


def in_mesh(recipe: Recipe) -> Iterator[Finding]:
    """A value that reaches several processes is reported once, and only if none of them uses it."""
    unused: dict[str, Finding] = {}
    used: set[str] = set()
    of_model = {group.name: each for each in recipe.by_model() for group in each.groups}
    for process, settings in recipe.processes.items():
        found = _find_in_mesh(of_model.get(process, recipe), settings)
        reasons = {each.setting: each for each in found}
        for setting in sorted(settings.model_fields_set):
            path = f"{process}.{setting}"
            origin = recipe.origins.get(path, path)
            if setting in reasons:
                unused.setdefault(origin, _finding(origin, reasons[setting], recipe.line(path)))
            else:
                used.add(origin)
    return (finding for origin, finding in unused.items() if origin not in used)


def in_worker_started_by_hand(
    settings: WorkerSettings, environ: Mapping[str, str]
) -> Iterator[Finding]:
    """Every role reads the same variables, so one that is meant for other roles is no mistake."""
    variables = set_variables(type(settings), environ)
    found = no_effect.find(settings)
    is_nsys = settings.is_profiled and settings.profiler == "nsys"
    if is_nsys and no_effect.is_asked_for(settings, "profile_dir"):
        reason = "the `nsys profile` command writes the profile"
        found.append(NoEffect("profile_dir", reason, "give that command --output"))
    for unused in found:
        if not (unused.is_for_other_roles and unused.setting in variables):
            yield _finding(variables.get(unused.setting, flag(unused.setting)), unused, line=0)


def _find_in_mesh(recipe: Recipe, settings: Settings) -> Iterator[NoEffect]:
    if isinstance(settings, DecodeSettings):
        mode = recipe.gateway.local_prefill
        for name, modes in LOCAL_PREFILL_MODES.items():
            if mode not in modes and no_effect.is_asked_for(settings, name):
                remedy = f"set that to {' or '.join(modes)}"
                yield NoEffect(name, f"gateway.local_prefill is {mode}", remedy)
    yield from no_effect.find(settings)


def _finding(origin: str, unused: NoEffect, line: int) -> Finding:
    message = f"{origin} has no effect: {unused.reason}"
    cause = Cause(f"these have no effect, since {unused.reason}", origin)
    return Finding.warning("no-effect", line, message, unused.remedy, cause)
