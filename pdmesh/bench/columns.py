"""The figures of a benchmark's points that tables and plots show, and how they are written."""

from collections.abc import Sequence

from pdmesh.client.gateway import Json

TITLES = {
    "concurrency": "concurrency",
    "rate": "rate, /s",
    "requests": "requests",
    "failed": "failed",
    "input_tokens_per_s": "tokens in, /s",
    "output_tokens_per_s": "tokens out, /s",
    "goodput_per_s": "goodput, /s",
    "first_token_p50_ms": "TTFT p50, ms",
    "first_token_p99_ms": "TTFT p99, ms",
    "gap_p50_ms": "ITL p50, ms",
    "gap_max_ms": "ITL max, ms",
    "prefill_use": "prefill use",
    "decode_use": "decode use",
}
ROLE_OF_USE = {"prefill_use": "prefill", "decode_use": "decode"}
"""These columns come from a point's `role_use`. The others are the point's own keys."""


def points_of(result: Json) -> list[Json]:
    return list(result.get("benchmark", {}).get("points", []))


def value(point: Json, column: str) -> float | None:
    if column in ROLE_OF_USE:
        point = point.get("role_use") or {}
    found: float | None = point.get(ROLE_OF_USE.get(column, column))
    return found


def measured(points: Sequence[Json], columns: Sequence[str] = tuple(TITLES)) -> list[str]:
    """Returns those of the columns for which some point has a value."""
    return [name for name in columns if any(value(point, name) is not None for point in points)]


def number(figure: float | None) -> str:
    if figure is None:
        return "-"
    return f"{figure:,.0f}" if figure >= 100 or figure == int(figure) else f"{figure:.3g}"


def written(column: str, figure: float | None) -> str:
    return f"{figure:.0%}" if column in ROLE_OF_USE and figure is not None else number(figure)


def cell(point: Json, column: str) -> str:
    return written(column, value(point, column))


def is_prefill_only(benchmark: Json) -> bool:
    """Whether each answer is one token, so that there is no ITL and no output to speak of."""
    settings = benchmark["settings"]
    return bool(settings["phase"] == "prefill" or settings["output_len"] == 1)


def throughput_column(benchmark: Json) -> str:
    return "input_tokens_per_s" if is_prefill_only(benchmark) else "output_tokens_per_s"
