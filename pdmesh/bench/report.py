"""Renders results as one HTML page, alone or side by side."""

from collections.abc import Sequence
from importlib.resources import files

from pdmesh.bench import columns, describe, ranking, replies
from pdmesh.client.gateway import Json


def render(results: Sequence[Json], by_item: bool = True) -> str:
    """With `by_item`, the page also lists the replies that differ between the evaluations."""
    import jinja2

    curves = []
    rankings = []
    if any(map(columns.points_of, results)):
        from pdmesh.bench import plots  # This loads matplotlib, which takes most of a second.

        curves = plots.against_load(results)
        rankings = [(each, plots.of_ranking(each)) for each in ranking.rank(results)]
    source = (files(__package__) / "report.html").read_text("utf-8")
    template: jinja2.Template = jinja2.Template(source, autoescape=True, trim_blocks=True)
    return template.render(
        results=results,
        columns=columns,
        describe=describe,
        unlike_workloads=ranking.UNLIKE_WORKLOADS if ranking.has_unlike_workloads(results) else "",
        rankings=rankings,
        curves=curves,
        comparisons=replies.compare(results) if by_item else [],
    )
