"""Writes measured figures into docs/performance.md, between marks that name each table."""

import math
import re
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"

Runs = Sequence[float]


def spread(values: Runs) -> str:
    middle = statistics.median(values)
    digits = 0 if middle >= 20 else 1 if middle >= 2 else 2
    low, high = min(values), max(values)
    bounds = f" ({low:,.{digits}f} to {high:,.{digits}f})" if len(values) > 1 else ""
    return f"{middle:,.{digits}f}{bounds}"


def ratio(above: Runs, below: Runs) -> str:
    """Of the medians."""
    divisor = statistics.median(below)
    return f"{statistics.median(above) / divisor:.2f}" if divisor else "none"


def standard_error(values: Runs) -> float:
    return statistics.stdev(values) / math.sqrt(len(values))


def paired_ratio(above: Runs, below: Runs) -> str:
    """The geometric mean over turns, with its standard error. A slow spell slows both sides."""
    logs = [math.log(one / other) for one, other in zip(above, below, strict=True)]
    middle = math.exp(statistics.mean(logs))
    return f"{middle:.3f} ± {middle * standard_error(logs):.3f}"


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    first, *others = ("| " + " | ".join(row) + " |" for row in (header, *rows))
    return "\n".join([first, "|---" * len(header) + "|", *others])


def publish(name: str, text: str) -> None:
    print(text, end="\n\n", flush=True)
    page, mark = DOCS / "performance.md", f"<!-- {name} -->"
    pattern = re.compile(f"{re.escape(mark)}.*?<!-- end -->", re.DOTALL)
    written, count = pattern.subn(lambda _: f"{mark}\n\n{text}\n\n<!-- end -->", page.read_text())
    if count:
        page.write_text(written)


def plot(name: str, title: str, points: Mapping[str, tuple[Runs, Runs]]) -> str:
    """Throughput against the longest gap, with bars for the range. Returns its Markdown."""

    def bars(values: Runs) -> list[list[float]]:
        middle = statistics.median(values)
        return [[middle - min(values)], [max(values) - middle]]

    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.add_subplot(
        title=title, xscale="log", xlabel="longest gap, ms", ylabel="chat, tokens/s"
    )
    for label, (gaps, rates) in points.items():
        middle = statistics.median(gaps), statistics.median(rates)
        axes.errorbar(*middle, bars(rates), bars(gaps), "o", label=label.replace("`", ""))
    axes.set_ylim(bottom=0)
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(DOCS / f"images/{name}.png", dpi=110)
    return f"![Chat throughput against the longest gap on {title}](images/{name}.png)"
