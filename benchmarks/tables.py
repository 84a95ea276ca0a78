"""What a benchmark calls to turn its measurements into tables, and to publish them."""

import math
import statistics
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

import provenance
import render
import results
from results import ROOT, Cell, Figure, Result, Table

from pdmesh.runtime.cores import this_machine

Samples = Sequence[float]


def number(value: float, digits: int = 0) -> Figure:
    return Figure(value, digits=digits)


def spread(samples: Samples) -> Figure:
    """Returns the median and the range, to two or three significant digits."""
    median = statistics.median(samples)
    if median >= 20:
        digits = 0
    elif median >= 2:
        digits = 1
    else:
        digits = 2
    if len(samples) == 1:
        return number(median, digits)
    return Figure(median, min(samples), max(samples), digits=digits, samples=tuple(samples))


def ratio(numerators: Samples, denominators: Samples) -> Cell:
    """Returns the ratio of the medians, marked as within noise if the two ranges overlap."""
    divisor = statistics.median(denominators)
    if not divisor:
        return "none"
    overlap = min(numerators) <= max(denominators) and min(denominators) <= max(numerators)
    is_self_ratio = numerators is denominators
    value = statistics.median(numerators) / divisor
    return Figure(value, digits=2, within_noise=overlap and not is_self_ratio)


def mean(samples: Samples, digits: int) -> Figure:
    """Returns the mean with its standard error."""
    error = _standard_error(samples)
    value = statistics.mean(samples)
    return Figure(value, standard_error=error, digits=digits, samples=tuple(samples))


def paired_ratio(numerators: Samples, denominators: Samples) -> Figure:
    """Returns the geometric mean of the pairs' ratios, with its standard error.

    The two runs of a pair are adjacent in time, so a slow spell of the machine cancels out.
    """
    ratios = tuple(top / bottom for top, bottom in zip(numerators, denominators, strict=True))
    value = statistics.geometric_mean(ratios)
    log_error = _standard_error([math.log(each) for each in ratios])
    error = None if log_error is None else value * log_error
    return Figure(value, standard_error=error, digits=3, samples=ratios)


def _standard_error(samples: Samples) -> float | None:
    if len(samples) < 2:
        return None
    return statistics.stdev(samples) / math.sqrt(len(samples))


def table(header: Sequence[str], rows: Iterable[Sequence[Cell]]) -> Table:
    return Table(list(header), [list(row) for row in rows])


def publish(name: str, *tables: Table, runs: int | None = None, root: Path = ROOT) -> None:
    """Prints the tables. If docs/performance.md has a block of this name, also stores them in
    results.json and renders the pages again.
    """
    result = Result(
        cpu=provenance.this_cpu(),
        cores=this_machine().num_threads,
        commit=provenance.commit_of(root),
        command=provenance.this_command(),
        runs=runs,
        tables=list(tables),
    )
    print(render.format_result(result), end="\n\n", flush=True)
    if name not in render.block_names(root / render.PERFORMANCE_PAGE):
        print(f"Not stored: {render.PERFORMANCE_PAGE} has no block {name!r}.", file=sys.stderr)
        return
    results.save(root, results.load(root) | {name: result})
    render.write_pages(root)
    if name in render.PLOTTED:
        render.write_plot(root, name, result)
