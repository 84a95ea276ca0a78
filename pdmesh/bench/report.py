"""Shows results as text and as one HTML page, alone or side by side."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files

from pdmesh.client.gateway import Json
from pdmesh.errors import StartupError

COLUMNS = {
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
}
FATES_OF_LONG_ROWS = {
    "scale": "so every length is multiplied by {scale:.3g}",
    "clip": "and clipped",
    "skip": "and skipped",
}
PLOTTED = ("output_tokens_per_s", "goodput_per_s", "first_token_p99_ms", "gap_max_ms")


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if value >= 100 or value == int(value) else f"{value:.3g}"


def describe_point(point: Json) -> str:
    measured = [key for key in COLUMNS if point[key] is not None]
    return "; ".join(f"{COLUMNS[key]} {number(point[key])}" for key in measured)


def describe_trace(benchmark: Json) -> str:
    trace = benchmark["trace"]
    parts = [f"{trace['format']} trace: {trace['rows']} rows over {number(trace['span_s'])} s"]
    if trace["long_rows"]:
        fate = FATES_OF_LONG_ROWS[benchmark["settings"]["long_rows"]].format(**trace)
        context = f"the context of {trace['context_length']} tokens"
        parts.append(f"{trace['long_rows']} longer than {context}, {fate}")
    if trace["empty_rows"]:
        parts.append(f"{trace['empty_rows']} more with no prompt or no answer are left out")
    return "; ".join(parts)


def describe_evaluation(evaluation: Json) -> str:
    return (
        f"{evaluation['settings']['task']}: {evaluation['accuracy']:.1%} "
        f"of {len(evaluation['items'])} right, "
        f"{evaluation['cut_short']} cut short, {evaluation['failed']} failed"
    )


def points_of(result: Json) -> list[Json]:
    return list(result.get("benchmark", {}).get("points", []))


@dataclass(frozen=True)
class Comparison:
    """One run's evaluation against that of the first run."""

    first: Json
    other: Json
    differing: list[tuple[Json, Json]]
    """The items whose replies differ in any character, or to which either run has no reply."""


def compare_evaluations(results: Sequence[Json]) -> list[Comparison]:
    evaluated = [result for result in results if "evaluation" in result]
    return [_compare(evaluated[0], other) for other in evaluated[1:]]


def _questions(result: Json) -> list[tuple[str, int]]:
    return [(item["prompt_digest"], item["seed"]) for item in result["evaluation"]["items"]]


def _compare(first: Json, other: Json) -> Comparison:
    if _questions(first) != _questions(other):
        raise StartupError(f"{first['name']} and {other['name']} were asked different questions")
    pairs = zip(first["evaluation"]["items"], other["evaluation"]["items"], strict=True)
    differing = [
        (ours, theirs)
        for ours, theirs in pairs
        if "error" in ours or "error" in theirs or ours["text"] != theirs["text"]
    ]
    return Comparison(first, other, differing)


def describe_comparison(comparison: Comparison) -> str:
    names = f"{comparison.other['name']} against {comparison.first['name']}"
    total = len(comparison.first["evaluation"]["items"])
    lines = [f"{names}: {len(comparison.differing)} of {total} replies differ"]
    for ours, theirs in comparison.differing:
        answers = f"{ours.get('answer')} and {theirs.get('answer')}"
        lines.append(f"  item {ours['index']}: {answers}, of {ours['expected']}")
    return "\n".join(lines)


def _series(results: Sequence[Json], varied_by: str) -> dict[str, list[Json]]:
    """Groups the points into the plot's lines: one for each run and each value of `varied_by`."""
    series: dict[str, list[Json]] = {}
    for result in results:
        for point in points_of(result):
            label = result["name"]
            if point[varied_by]:
                label += f", {varied_by} {point[varied_by]:g}"
            # matplotlib would read text between dollar signs as a formula.
            series.setdefault(label.replace("$", ""), []).append(point)
    return series


def _plot(results: Sequence[Json]) -> str | None:
    """Returns a data URL. The x axis is the rate if every point has one, else the concurrency."""
    all_points = [point for result in results for point in points_of(result)]
    if not all_points:
        return None
    from matplotlib.figure import Figure

    x_key = "rate" if all(point["rate"] for point in all_points) else "concurrency"
    series = _series(results, varied_by="concurrency" if x_key == "rate" else "rate")
    figure = Figure(figsize=(11, 6.5), layout="constrained")
    for position, y_key in enumerate(PLOTTED, 1):
        axes = figure.add_subplot(2, 2, position, xlabel=COLUMNS[x_key], title=COLUMNS[y_key])
        for label, points in series.items():
            measured = [point for point in points if point[y_key] is not None]
            line = sorted((point[x_key] or 0, point[y_key]) for point in measured)
            axes.plot([x for x, _ in line], [y for _, y in line], "o-", label=label)
        axes.set_ylim(bottom=0)
        axes.grid(alpha=0.3)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", frameon=False)
    image = io.BytesIO()
    figure.savefig(image, format="svg")
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()


def render(results: Sequence[Json], by_item: bool = True) -> str:
    """With `by_item`, the page also lists the replies that differ between the evaluations."""
    import jinja2

    source = (files(__package__) / "report.html").read_text("utf-8")
    template: jinja2.Template = jinja2.Template(source, autoescape=True, trim_blocks=True)
    return template.render(
        results=results,
        columns=COLUMNS,
        number=number,
        describe_trace=describe_trace,
        describe_evaluation=describe_evaluation,
        comparisons=compare_evaluations(results) if by_item else [],
        plot=_plot(results),
    )
