"""Fits costs to measurements, by least squares in which no cost may be negative."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise

import numpy as np

from pdmesh.simulator.costs import Line
from pdmesh.simulator.step_model import StepModel, StepShape

SHORTEST_S = 1e-6


def fit_costs(counts: Sequence[Sequence[float]], totals_s: Sequence[float]) -> list[float]:
    """Each measurement is some counts and the time that they took. Returns each count's cost.

    The errors that it minimises are relative, so that short measurements count as much as long.
    """
    totals = np.maximum(totals_s, SHORTEST_S)
    matrix = np.array(counts, float) / totals[:, None]
    scales = np.maximum(np.abs(matrix).max(axis=0), SHORTEST_S)
    costs = np.zeros(len(scales))
    free = list(range(len(scales)))
    while free:
        solution = np.linalg.lstsq((matrix / scales)[:, free], np.ones(len(totals)))[0]
        if solution.min() >= 0:
            costs[free] = solution
            break
        del free[int(solution.argmin())]
    return list(map(float, costs / scales))


def fit_line(times_s: Sequence[tuple[float, float]]) -> Line:
    """Each measurement is a count and a time."""
    fixed_s, each_s = fit_costs([(1, count) for count, _ in times_s], [s for _, s in times_s])
    return Line(fixed_s=fixed_s, each_s=each_s)


def fit_step_model(times_s: Mapping[StepShape, float]) -> StepModel:
    """The curve gets a point at each power of two, and at the most rows that were measured."""
    most_rows = max(2, *(shape.rows for shape in times_s))
    rows = sorted({most_rows, *(1 << power for power in range(most_rows.bit_length()))})
    if len(rows) > 2 and rows[-1] < 1.5 * rows[-2]:
        del rows[-2]  # The last piece's slope is extrapolated, so it must not rest on a short one.

    def counts(shape: StepShape) -> list[float]:
        in_pieces = [min(max(shape.rows - low, 0), high - low) for low, high in pairwise(rows)]
        return [1, *in_pieces, shape.sequences, shape.context_tokens, shape.prompt_pairs]

    costs = fit_costs(list(map(counts, times_s)), list(times_s.values()))
    first_s, *slopes, sequence_s, context_token_s, prompt_pair_s = costs
    rises = [
        slope * (high - low) for slope, (low, high) in zip(slopes, pairwise(rows), strict=True)
    ]
    rows_s = accumulate(rises, initial=max(first_s, SHORTEST_S))
    return StepModel(tuple(rows), tuple(rows_s), sequence_s, context_token_s, prompt_pair_s)
