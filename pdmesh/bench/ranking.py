"""Ranks runs by goodput, each at its best point, and only against runs of the same workload."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pdmesh.bench import columns, describe
from pdmesh.bench.columns import number
from pdmesh.client.gateway import Json

UNLIKE_WORKLOADS = "These runs have different workloads, so not all of their figures compare."


@dataclass(frozen=True)
class Entry:
    """A run, at the point where its goodput was highest."""

    result: Json
    point: Json

    @property
    def name(self) -> str:
        return describe.name(self.result)

    @property
    def goodput_per_s(self) -> float:
        return float(self.point["goodput_per_s"])

    @property
    def num_ranks(self) -> int:
        """The ranks, and so the GPUs, of all its workers. It is 0 if the workers are unknown."""
        workers = describe.workers_of(self.result)
        return sum(
            each.get("num_replicas", 1) * each.get("ranks_per_replica", 1) for each in workers
        )

    @property
    def share_in_time(self) -> float:
        """The share of its requests that met the limits."""
        return float(self.point["good_requests"] / self.point["requests"])

    @property
    def has_kept_up(self) -> bool:
        """Whether the arrivals alone set its goodput, since it served every request in time."""
        is_open_loop = self.point["rate"] or self.result["benchmark"]["settings"]["trace"]
        points = columns.points_of(self.result)
        is_in_time = all(point["good_requests"] == point["requests"] for point in points)
        return bool(is_open_loop) and is_in_time


@dataclass(frozen=True)
class Ranking:
    workload: str
    entries: list[Entry]
    """The runs that passed, the best first."""
    failed: list[str]
    """The names of the runs that failed, which have no place."""

    @property
    def has_unequal_sizes(self) -> bool:
        sizes = {entry.num_ranks for entry in self.entries}
        return len(sizes) > 1 and 0 not in sizes

    def table(self) -> dict[str, list[str]]:
        """Returns each column's cells, by its title."""
        entries = self.entries
        table = {"run": [f"{place}. {entry.name}" for place, entry in enumerate(entries, 1)]}
        splits = [describe.split(entry.result) for entry in entries]
        if any(splits):
            table["workers"] = [split or "unknown" for split in splits]
        table |= self._columns("concurrency", "rate", "goodput_per_s")
        if self.has_unequal_sizes:
            table["per rank"] = [number(each.goodput_per_s / each.num_ranks) for each in entries]
        table["in time"] = [f"{entry.share_in_time:.0%}" for entry in entries]
        throughput = columns.throughput_column(entries[0].result["benchmark"])
        latencies = ("first_token_p99_ms", "gap_max_ms")
        return table | self._columns(throughput, *latencies, *columns.ROLE_OF_USE)

    def _columns(self, *names: str) -> dict[str, list[str]]:
        points = [entry.point for entry in self.entries]
        return {
            columns.TITLES[name]: [columns.cell(point, name) for point in points]
            for name in columns.measured(points, names)
        }

    def verdict(self) -> list[str]:
        """Returns the sentences that name the best run, and that say what the order rests on."""
        sentences = list(self._best())
        if self.failed:
            sentences.append(f"These failed, and have no place: {'; '.join(self.failed)}.")
        return sentences

    def _best(self) -> Iterator[str]:
        best, *others = self.entries
        if not best.goodput_per_s:
            yield "No request met the limits, so the order is that of throughput."
            yield f"The best is {best.name}."
            return
        lead = _lead(best, others[0]) if others else ""
        yield f"The best is {best.name}, with a goodput of {number(best.goodput_per_s)}/s{lead}."
        if self.has_unequal_sizes:
            thriftiest = max(self.entries, key=lambda entry: entry.goodput_per_s / entry.num_ranks)
            if thriftiest is not best:
                yield f"It has more ranks than {thriftiest.name}, which is the best per rank."
        if others and best.has_kept_up and others[0].has_kept_up:
            yield "The first two served every request in time; a higher load would tell them apart."


def _lead(best: Entry, second: Entry) -> str:
    if not second.goodput_per_s:
        return ", and no other met the limits"
    return f", {best.goodput_per_s / second.goodput_per_s - 1:.0%} above the next"


def _merit(point: Json) -> tuple[float, float]:
    return point["goodput_per_s"], point["requests_per_s"]


def _by_workload(results: Sequence[Json]) -> dict[str, list[Json]]:
    found: dict[str, list[Json]] = {}
    for result in results:
        if "benchmark" in result:
            found.setdefault(describe.workload(result["benchmark"]), []).append(result)
    return found


def has_unlike_workloads(results: Sequence[Json]) -> bool:
    return len(_by_workload(results)) > 1


def rank(results: Sequence[Json]) -> list[Ranking]:
    """Returns a ranking for each workload that has several runs, of which at least one passed."""
    # A run that failed at its launch has no workload, so every ranking names it.
    unstarted = [run for run in results if "benchmark" not in run and run["status"] != "passed"]
    rankings = []
    for workload, runs in _by_workload(results).items():
        entries = [
            Entry(run, max(columns.points_of(run), key=_merit))
            for run in runs
            if run["status"] == "passed" and columns.points_of(run)
        ]
        entries.sort(key=lambda entry: _merit(entry.point), reverse=True)
        failed = [describe.name(run) for run in runs + unstarted if run["status"] != "passed"]
        if entries and len(entries) + len(failed) > 1:
            rankings.append(Ranking(workload, entries, failed))
    return rankings


def as_text(results: Sequence[Json]) -> str:
    """Returns the rankings for a terminal. The text is empty if there is nothing to compare."""
    paragraphs = [UNLIKE_WORKLOADS] if has_unlike_workloads(results) else []
    for ranking in rank(results):
        lines = [f"Ranking for {ranking.workload}", *_aligned(ranking.table()), *ranking.verdict()]
        paragraphs.append("\n".join(lines))
    return "\n\n".join(paragraphs)


def _aligned(table: dict[str, list[str]]) -> Iterator[str]:
    """Names have lines of their own, and titles take two, so the table fits a narrow terminal."""
    names = table.pop("run")
    if splits := table.pop("workers", None):
        names = [f"{name}  [{split}]" for name, split in zip(names, splits, strict=True)]
    padded = []
    for title, cells in table.items():
        first_word, _, rest = title.partition(" ")
        column = [first_word.rstrip(","), rest, *cells]
        padded.append([text.rjust(max(map(len, column))) for text in column])
    rows = ["   " + "  ".join(row).rstrip() for row in zip(*padded, strict=True)]
    yield from rows[: -len(names)]
    for name, row in zip(names, rows[-len(names) :], strict=True):
        yield name
        yield row
