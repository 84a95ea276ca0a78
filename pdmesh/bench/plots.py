"""Draws runs' figures against their load, and rankings as bars, for a report."""

import base64
import contextlib
import io
import itertools
import math
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from pdmesh.bench import columns, describe
from pdmesh.bench.ranking import Ranking
from pdmesh.client.gateway import Json

PANELS = {
    "both": ("output_tokens_per_s", "goodput_per_s", "first_token_p99_ms", "gap_max_ms"),
    "prefill": ("input_tokens_per_s", "goodput_per_s", "first_token_p50_ms", "first_token_p99_ms"),
    "decode": ("output_tokens_per_s", "goodput_per_s", "gap_p50_ms", "gap_max_ms"),
}
"""The columns that are plotted for each phase. Each role's use follows them."""
LOAD_TITLES = {"concurrency": "concurrency", "rate": "rate, requests/s"}
STYLE: dict[Any, Any] = {"svg.fonttype": "none", "text.parse_math": False, "axes.axisbelow": True}
"""The browser draws the text, so a run's name may have any character, and dollar signs too."""
BEST_COLOUR = "#1b5e4b"
OTHERS_COLOUR = "#a9b1b8"
MARKERS = "os^Dv"
NUM_COLOURS = 10
MAX_TICKS = 12
MAX_LABEL_CHARACTERS = 45
MAX_LEGEND_CHARACTERS = 130
WIDTH_IN = 11.0
PANEL_HEIGHT_IN = 2.9
LINE_HEIGHT_IN = 0.22
WHOLE_TICKS_FROM = 3
"""An axis that ends below this needs fractions to have more than a few ticks."""


@dataclass(frozen=True)
class Plot:
    description: str
    url: str
    """This data URL holds the plot as SVG."""


@dataclass
class _Line:
    label: str
    is_simulated: bool
    points: list[Json] = field(default_factory=list)


def of_ranking(ranking: Ranking) -> Plot:
    """Draws each run's goodput, latencies and use, at its best point."""
    points = [entry.point for entry in ranking.entries]
    wanted = ("goodput_per_s", "first_token_p99_ms", "gap_max_ms", *columns.ROLE_OF_USE)
    shown = columns.measured(points, wanted)
    labels = [_wrapped(entry.name, MAX_LABEL_CHARACTERS) for entry in ranking.entries]
    row_height_in = LINE_HEIGHT_IN * max(label.count("\n") + 1.5 for label in labels)
    hatches = ["//" if entry.result.get("simulated") else "" for entry in ranking.entries]
    colours = [BEST_COLOUR, *[OTHERS_COLOUR] * (len(points) - 1)]
    with _figure(1 + row_height_in * len(points)) as figure:
        panels = figure.subplots(1, len(shown), sharey=True, squeeze=False)[0]
        for axes, column in zip(panels, shown, strict=True):
            values = [columns.value(point, column) or 0 for point in points]
            bars = axes.barh(range(len(points)), values, color=colours, hatch=hatches, ec="white")
            axes.bar_label(bars, [columns.cell(point, column) for point in points], padding=3)
            longest = 1 if column in columns.ROLE_OF_USE else max(values) or 1
            axes.set(title=columns.TITLES[column], xticks=[], xlim=(0, 1.4 * longest))
            axes.spines[["top", "right", "bottom"]].set_visible(False)
        panels[0].set_yticks(range(len(points)), labels)
        panels[0].invert_yaxis()
        return _plot(figure, shown, "of each run at its best point")


def against_load(results: Sequence[Json]) -> list[Plot]:
    """Runs share a plot if they measured the same phase, and varied the same kind of load."""
    alike: dict[tuple[str, str], list[Json]] = {}
    for result in results:
        if columns.points_of(result):
            benchmark = result["benchmark"]
            is_prefill = columns.is_prefill_only(benchmark)
            phase = "prefill" if is_prefill else benchmark["settings"]["phase"]
            alike.setdefault((phase, _varied_load(benchmark)), []).append(result)
    return [_curves(runs, phase, load) for (phase, load), runs in alike.items()]


def _varied_load(benchmark: Json) -> str:
    settings = benchmark["settings"]
    has_more_rates = len(settings["rate"]) >= len(settings["concurrency"])
    return "rate" if any(settings["rate"]) and has_more_rates else "concurrency"


def _lines(results: Sequence[Json], load: str) -> list[_Line]:
    """Returns a line for each run, and for each value of the other load that it was given."""
    other_load = "concurrency" if load == "rate" else "rate"
    lengths = [describe.lengths(result["benchmark"]) for result in results]
    lines: list[_Line] = []
    for result, own_lengths in zip(results, lengths, strict=True):
        name = describe.name(result)
        if len(set(lengths)) > 1:
            name += f": {own_lengths}"
        is_given = any(result["benchmark"]["settings"][other_load])
        by_label: dict[str, _Line] = {}
        for point in columns.points_of(result):
            label = f"{name}, {other_load} {_tick(_load(point, other_load))}" if is_given else name
            line = by_label.setdefault(label, _Line(label, bool(result.get("simulated"))))
            line.points.append(point)
        lines += by_label.values()
    return lines


def _load(point: Json, load: str) -> float:
    return float(point[load] or math.inf)


def _tick(load: float) -> str:
    return "no limit" if math.isinf(load) else columns.number(load)


def _ticks(points: Sequence[Json], load: str) -> dict[float, str]:
    """Returns a label for each load that was measured. They stand at even distances."""
    ticks = {value: _tick(value) for value in sorted({_load(point, load) for point in points})}
    limits = {point["concurrency"] for point in points if not point["rate"]}
    if load == "rate" and len(limits) == 1 and (limit := limits.pop()):
        ticks[math.inf] += f",\n{limit} at a time"
    return ticks


def _curves(results: Sequence[Json], phase: str, load: str) -> Plot:
    lines = _lines(results, load)
    points = [point for line in lines for point in line.points]
    shown = columns.measured(points, (*PANELS[phase], *columns.ROLE_OF_USE))
    ticks = _ticks(points, load)
    labels = [_wrapped(line.label, MAX_LEGEND_CHARACTERS) for line in lines]
    num_rows = math.ceil(len(shown) / 2)
    num_legend_lines = sum(label.count("\n") + 1 for label in labels)
    with _figure(PANEL_HEIGHT_IN * num_rows + LINE_HEIGHT_IN * (num_legend_lines + 2)) as figure:
        for position, column in enumerate(shown, 1):
            axes = figure.add_subplot(num_rows, 2, position, xlabel=LOAD_TITLES[load])
            _draw_lines(axes, lines, column, load, list(ticks))
            _draw_axes(axes, column, list(ticks.values()))
        lengths = {describe.lengths(result["benchmark"]) for result in results}
        title = lengths.pop() if len(lengths) == 1 else "different workloads"
        figure.suptitle(_wrapped(title, MAX_LEGEND_CHARACTERS))
        figure.legend(axes.lines, labels, loc="outside lower center", frameon=False)
        return _plot(figure, shown, f"against the {load}")


def _draw_lines(
    axes: Axes, lines: Sequence[_Line], column: str, load: str, loads: list[float]
) -> None:
    styles = itertools.cycle(itertools.product(MARKERS, range(NUM_COLOURS)))
    for line, (marker, colour) in zip(lines, styles, strict=False):
        dots = sorted(
            (loads.index(_load(point, load)), value)
            for point in line.points
            if (value := columns.value(point, column)) is not None
        )
        style = f"C{colour}{marker}{'--' if line.is_simulated else '-'}"
        fill = "none" if line.is_simulated else "full"
        (drawn,) = axes.plot([x for x, _ in dots], [y for _, y in dots], style, fillstyle=fill)
        # A dot on the frame stays whole. The layout must then ignore lines, as some are empty.
        drawn.set(clip_on=False, in_layout=False)


def _draw_axes(axes: Axes, column: str, tick_labels: list[str]) -> None:
    stride = math.ceil(len(tick_labels) / MAX_TICKS)
    positions = range(len(tick_labels))[::-stride]  # The highest load always has its label.
    axes.set_xticks(positions, [tick_labels[position] for position in positions])
    top = 1 if column in columns.ROLE_OF_USE else 1.1 * axes.dataLim.ymax or 1
    axes.set(title=columns.TITLES[column], xlim=(-0.3, len(tick_labels) - 0.7), ylim=(0, top))
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5], integer=top >= WHOLE_TICKS_FROM))
    axes.yaxis.set_major_formatter(lambda value, _: columns.written(column, value))
    axes.grid(alpha=0.3)


def _wrapped(text: str, width: int) -> str:
    """XML has no way to write a control character."""
    printable = "".join(character if character.isprintable() else " " for character in text)
    return textwrap.fill(printable, width, break_on_hyphens=False)


@contextlib.contextmanager
def _figure(height_in: float) -> Iterator[Figure]:
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield Figure(figsize=(WIDTH_IN, height_in), layout="constrained")


def _plot(figure: Figure, shown: Sequence[str], subject: str) -> Plot:
    image = io.BytesIO()
    figure.savefig(image, format="svg")
    titles = "; ".join(columns.TITLES[column] for column in shown)
    url = "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()
    return Plot(f"Plots {subject}: {titles}", url)
