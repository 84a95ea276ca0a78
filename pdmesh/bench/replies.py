"""Compares the replies of several runs' evaluations, item by item."""

from collections.abc import Sequence
from dataclasses import dataclass

from pdmesh.client.gateway import Json
from pdmesh.errors import StartupError


@dataclass(frozen=True)
class Comparison:
    """One run's evaluation against that of the first run."""

    first: Json
    other: Json
    differing: list[tuple[Json, Json]]
    """The items whose replies differ in any character, or to which either run has no reply."""

    def as_text(self) -> str:
        names = f"{self.other['name']} against {self.first['name']}"
        total = len(self.first["evaluation"]["items"])
        lines = [f"{names}: {len(self.differing)} of {total} replies differ"]
        for ours, theirs in self.differing:
            answers = f"{ours.get('answer')} and {theirs.get('answer')}"
            lines.append(f"  item {ours['index']}: {answers}, of {ours['expected']}")
        return "\n".join(lines)


def compare(results: Sequence[Json]) -> list[Comparison]:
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
