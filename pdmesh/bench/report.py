"""Results as text and as one HTML page, alone or side by side."""

import base64
import io
from collections.abc import Iterator, Sequence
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
    "first_token_p50_ms": "first token p50, ms",
    "first_token_p99_ms": "first token p99, ms",
    "gap_p50_ms": "gap p50, ms",
    "gap_max_ms": "longest gap, ms",
}
PLOTTED = ("output_tokens_per_s", "goodput_per_s", "first_token_p99_ms", "gap_max_ms")


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if value >= 100 or value == int(value) else f"{value:.3g}"


def describe_point(point: Json) -> str:
    return "; ".join(
        f"{title} {number(point[k])}" for k, title in COLUMNS.items() if point[k] is not None
    )


def describe_evaluation(evaluation: Json) -> str:
    return (
        f"{evaluation['settings']['task']}: {evaluation['accuracy']:.1%} "
        f"of {len(evaluation['items'])} right, "
        f"{evaluation['cut_short']} cut short, {evaluation['failed']} failed"
    )


def differences(first: Json, second: Json) -> list[tuple[Json, Json]]:
    """The items whose replies differ in any character, or that either run has no reply to."""
    items = first["evaluation"]["items"], second["evaluation"]["items"]
    asked = [[(item["prompt_digest"], item["seed"]) for item in own] for own in items]
    if asked[0] != asked[1]:
        raise StartupError(f"{first['name']} and {second['name']} were asked different questions")
    pairs = zip(*items, strict=True)
    return [(a, b) for a, b in pairs if "error" in a | b or a["text"] != b["text"]]


def comparisons(results: Sequence[Json]) -> Iterator[tuple[Json, Json, list[tuple[Json, Json]]]]:
    """Each evaluation against the first."""
    evaluated = [result for result in results if "evaluation" in result]
    for other in evaluated[1:]:
        yield evaluated[0], other, differences(evaluated[0], other)


def _plot(results: Sequence[Json]) -> str | None:
    """As a data URL. Any rates are the x axis, with a line for each concurrency."""
    series: dict[str, list[Json]] = {}
    points = [(r["name"], p) for r in results for p in r.get("benchmark", {}).get("points", [])]
    if not points:
        return None
    from matplotlib.figure import Figure

    x = "rate" if all(point["rate"] for _, point in points) else "concurrency"
    other = "concurrency" if x == "rate" else "rate"
    for name, point in points:
        label = f"{name}, {other} {point[other]:g}" if point[other] else name
        series.setdefault(label.replace("$", ""), []).append(point)
    figure, image = Figure(figsize=(11, 6.5), layout="constrained"), io.BytesIO()
    for place, key in enumerate(PLOTTED, 1):
        axes = figure.add_subplot(2, 2, place, xlabel=COLUMNS[x], title=COLUMNS[key])
        for label, own in series.items():
            known = sorted((p[x] or 0, p[key]) for p in own if p[key] is not None)
            axes.plot([a for a, _ in known], [b for _, b in known], "o-", label=label)
        axes.set_ylim(bottom=0)
        axes.grid(alpha=0.3)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", frameon=False)
    figure.savefig(image, format="svg")
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()


def render(results: Sequence[Json], by_item: bool = True) -> str:
    import jinja2

    source = (files(__package__) / "report.html").read_text("utf-8")
    template: jinja2.Template = jinja2.Template(source, autoescape=True, trim_blocks=True)
    return template.render(
        results=results,
        columns=COLUMNS,
        number=number,
        describe_evaluation=describe_evaluation,
        comparisons=list(comparisons(results)) if by_item else [],
        plot=_plot(results),
    )
