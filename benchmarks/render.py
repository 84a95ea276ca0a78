"""Renders results.json into docs/performance.md, its plots, and the README's headline.

A page shows a result in a block, from `<!-- NAME -->` to `<!-- end -->`. The README's one block
is `headline`. Run this file after changing it, results.json or a page's blocks.
"""

import re
from dataclasses import replace
from pathlib import Path

import matplotlib.figure
import results
import serving_labels as labels
from results import ROOT, Cell, Figure, Result, Table

PERFORMANCE_PAGE = Path("docs/performance.md")
README = Path("README.md")
BLOCK = re.compile(r"<!-- (?!end -->)(?P<name>[^\n]+?) -->\n.*?<!-- end -->", re.DOTALL)

HEADLINE_MODEL = "SmolLM2-135M-Instruct"
PLOTTED = {
    "serving SmolLM2-135M-Instruct": "images/smollm2-135m-instruct.png",
}
"""The results that have a plot, and its path from the performance page."""


def format_cell(cell: Cell) -> str:
    if isinstance(cell, str):
        return cell
    style = f",.{cell.digits}f"
    bounds = "" if cell.low is None else f"{cell.low:{style}} to {cell.high:{style}}"
    if cell.value is None:
        return bounds
    text = f"{cell.value:{style}}"
    if bounds:
        text += f" ({bounds})"
    if cell.standard_error is not None:
        text += f" ± {cell.standard_error:{style}}"
    if cell.within_noise:
        text += ", within noise"
    return text


def format_table(table: Table) -> str:
    lines = ["| " + " | ".join(table.header) + " |", "|---" * len(table.header) + "|"]
    lines += ["| " + " | ".join(map(format_cell, row)) + " |" for row in table.rows]
    return "\n".join(lines)


def format_result(result: Result) -> str:
    caption = f"{_conditions(result)}: `{result.command}`. {result.note}".strip()
    return "\n\n".join([*map(format_table, result.tables), caption])


def _conditions(result: Result) -> str:
    parts = [result.cpu, _count(result.cores, "core"), f"commit {result.commit}"]
    if result.runs is not None:
        parts.append(_count(result.runs, "run"))
    return ", ".join(parts)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def _headline(stored: dict[str, Result]) -> str:
    result = stored[f"serving {HEADLINE_MODEL}"]
    serving, leads = result.tables
    best_peers = {format_cell(row[1]) for row in leads.rows}
    rows: list[list[Cell]] = []
    for name in (format_cell(row[0]) for row in serving.rows):
        if name.startswith(labels.pdmesh("")) or name in best_peers:
            figures = [serving.figure(name, column) for column in (labels.CHAT, labels.MAX_ITL)]
            rows.append([name, *(replace(figure, low=None, high=None) for figure in figures)])
    header = [HEADLINE_MODEL, labels.CHAT, "max ITL while a long prompt arrives, ms"]
    parts = [format_table(Table(header, rows)), f"Medians on {_conditions(result)}."]
    if losses := _losses(stored):
        parts += [
            "On one core, pdmesh is slower than the best peer of the same width here:",
            losses,
        ]
    return "\n\n".join(parts)


def _losses(stored: dict[str, Result]) -> str:
    """Returns a line for each row of the one-core tables whose ratio is below 1."""
    lines = []
    for name, result in stored.items():
        kind, _, model = name.partition(" ")
        for *cells, peer, ratio in result.tables[0].rows if kind == "one-core" else []:
            if isinstance(ratio, Figure) and (ratio.value or 0) < 1:
                case = format_cell(cells[0])
                lines.append(
                    f"- {model}, {case}: {ratio.value:.2f} of the rate of {format_cell(peer)}."
                )
    return "\n".join(lines)


def _block(name: str, stored: dict[str, Result]) -> str:
    if name == "headline":
        return _headline(stored)
    if name not in stored:
        return "Not measured."
    text = format_result(stored[name])
    if name in PLOTTED:
        text += f"\n\n![Chat throughput against max ITL]({PLOTTED[name]})"
    return text


def block_names(page: Path) -> list[str]:
    return [match["name"] for match in BLOCK.finditer(page.read_text(encoding="utf-8"))]


def rendered(page: Path, stored: dict[str, Result]) -> str:
    """Returns the page's text, with every block filled in from the results."""

    def fill(match: re.Match[str]) -> str:
        name = match["name"]
        return f"<!-- {name} -->\n\n{_block(name, stored)}\n\n<!-- end -->"

    return BLOCK.sub(fill, page.read_text(encoding="utf-8"))


def write_pages(root: Path) -> None:
    stored = results.load(root)
    for page in (root / PERFORMANCE_PAGE, root / README):
        page.write_text(rendered(page, stored), encoding="utf-8")


def write_plot(root: Path, name: str, result: Result) -> None:
    """Plots each server's chat throughput against its max ITL, with bars for the ranges."""
    serving = result.tables[0]
    plot = matplotlib.figure.Figure(figsize=(7, 3.6), layout="constrained")
    axes = plot.add_subplot(
        title=serving.header[0], xscale="log", xlabel=labels.MAX_ITL, ylabel=labels.CHAT
    )
    for row in serving.rows:
        server = format_cell(row[0])
        max_itl = serving.figure(server, labels.MAX_ITL)
        chat = serving.figure(server, labels.CHAT)
        axes.errorbar(
            max_itl.value,
            chat.value,
            xerr=_error_bar(max_itl),
            yerr=_error_bar(chat),
            fmt="o",
            label=server.replace("`", ""),
        )
    axes.set_ylim(bottom=0)
    axes.grid(alpha=0.3)
    plot.legend(loc="outside right center", frameon=False)
    plot.savefig(root / PERFORMANCE_PAGE.parent / PLOTTED[name], dpi=110)


def _error_bar(figure: Figure) -> list[list[float]] | None:
    if figure.value is None or figure.low is None or figure.high is None:
        return None
    return [[figure.value - figure.low], [figure.high - figure.value]]


def main() -> None:
    write_pages(ROOT)
    stored = results.load(ROOT)
    for name in PLOTTED:
        write_plot(ROOT, name, stored[name])


if __name__ == "__main__":
    main()
