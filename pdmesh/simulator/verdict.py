"""Says in plain words whether disaggregation pays, from the ranking of a recipe's splits."""

from collections.abc import Sequence

from pdmesh.bench import describe, ranking
from pdmesh.bench.columns import number
from pdmesh.client.gateway import Json

CLOSE_LEAD = 0.1
"""A simulation can be wrong by about this much, so a smaller lead decides nothing."""


def verdict(aggregated: Json, splits: Sequence[Json]) -> str:
    """`aggregated` is the result with no prefill worker, and `splits` has all the others."""
    entries = [entry for each in ranking.rank([aggregated, *splits]) for entry in each.entries]
    whole = next((entry for entry in entries if entry.result is aggregated), None)
    split = next((entry for entry in entries if entry.result is not aggregated), None)
    if not any(entry.goodput_per_s for entry in entries):
        return (
            "These workers can't serve this load within its limits, however they are split. "
            "Add workers, lower the load, or raise benchmark.ttft_limit_ms and gap_limit_ms."
        )
    if split is None:
        return "Disaggregation doesn't pay here: every split with prefill workers failed requests."
    best = f"the best split, {describe.split(split.result)},"
    if whole is None:
        return f"Disaggregation pays here: aggregated workers failed requests, and {best} did not."
    figures = (
        f"{best} has a goodput of {number(split.goodput_per_s)}/s, and aggregated workers have "
        f"{number(whole.goodput_per_s)}/s"
    )
    if whole.has_kept_up and split.has_kept_up:
        return (
            "Disaggregation doesn't pay at this load: aggregated workers already serve every "
            "request within the limits."
        )
    if split.goodput_per_s > (1 + CLOSE_LEAD) * whole.goodput_per_s:
        return f"Disaggregation pays here: {figures}."
    if split.goodput_per_s <= whole.goodput_per_s:
        return f"Disaggregation doesn't pay here: {figures}."
    return (
        f"Disaggregation hardly pays here: {figures}. That is within a simulation's error, so "
        "measure both with `pdmesh run`."
    )
