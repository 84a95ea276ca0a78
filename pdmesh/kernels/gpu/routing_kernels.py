"""Chooses each row's experts, sorts the choices by expert, and adds up the experts' results.

A *choice* is one of a row's `top_k` experts, and is numbered row by row. Its *place* is its
position once the choices of this rank's experts are sorted.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from pdmesh.kernels.reference import experts as reference

NORMALISING_EPSILON = tl.constexpr(reference.NORMALISING_EPSILON)
EXPERTS_SCORED_PER_GROUP = tl.constexpr(reference.EXPERTS_SCORED_PER_GROUP)


class RoutingShape(NamedTuple):
    """What `choose_experts` is compiled for. `Routing` says what each field means."""

    num_groups: int
    group_size: int
    top_groups: int
    top_k: int
    normalise: bool


@triton.jit
def _keep_best_groups(
    scores: tl.tensor, shape: tl.constexpr, GROUPS: tl.constexpr, MEMBERS: tl.constexpr
) -> tl.tensor:
    """Masks the other groups in [group, member]. A group scores its best members' sum."""
    group_scores = tl.zeros([GROUPS], tl.float32)
    rest = scores
    for rank in tl.static_range(EXPERTS_SCORED_PER_GROUP):
        if rank < shape.group_size:
            best, member = tl.max(rest, 1, return_indices=True)
            group_scores += best
            rest = tl.where(tl.arange(0, MEMBERS)[None, :] == member[:, None], float("-inf"), rest)
    is_kept = tl.zeros([GROUPS], tl.int1)
    for _ in range(shape.top_groups):
        best_group = tl.argmax(tl.where(is_kept, float("-inf"), group_scores), 0)
        is_kept |= tl.arange(0, GROUPS) == best_group
    return tl.where(is_kept[:, None], scores, float("-inf"))


@triton.jit
def choose_experts(
    logits: tl.tensor,
    bias: tl.tensor,
    expert_ids: tl.tensor,
    weights: tl.tensor,
    scale: tl.float32,
    shape: tl.constexpr,
    GROUPS: tl.constexpr,
    MEMBERS: tl.constexpr,
    CHOICES: tl.constexpr,
) -> None:
    """Routes one row. If its logits are NaN, so are its weights, but its experts still exist."""
    row = tl.program_id(0).to(tl.int64)
    num_experts: tl.constexpr = shape.num_groups * shape.group_size
    groups = tl.arange(0, GROUPS)[:, None]
    members = tl.arange(0, MEMBERS)[None, :]
    ids = groups * shape.group_size + members
    exists = (groups < shape.num_groups) & (members < shape.group_size)
    row_logits = tl.load(logits + row * num_experts + ids, exists, float("-inf"))
    if bias is None:
        scores = tl.exp(row_logits - tl.max(row_logits))
        scores /= tl.sum(scores)
        ranking = scores
    else:
        scores = tl.sigmoid(row_logits)
        ranking = scores + tl.load(bias + ids, exists, 0.0)
    ranking = tl.where(ranking == ranking, ranking, 0.0)
    ranking = tl.where(exists, ranking, float("-inf"))
    if shape.top_groups < shape.num_groups:
        ranking = _keep_best_groups(ranking, shape, GROUPS, MEMBERS)

    choices = tl.arange(0, CHOICES)
    chosen_ids = tl.zeros([CHOICES], tl.int32)
    chosen_scores = tl.zeros([CHOICES], tl.float32)
    for choice in range(shape.top_k):
        best_id = tl.min(tl.where(exists & (ranking == tl.max(ranking)), ids, num_experts - 1))
        is_best = exists & (ids == best_id)
        best_score = tl.sum(tl.where(is_best, scores, 0.0))
        chosen_ids = tl.where(choices == choice, best_id, chosen_ids)
        chosen_scores = tl.where(choices == choice, best_score, chosen_scores)
        ranking = tl.where(is_best, float("-inf"), ranking)
    if shape.normalise:
        chosen_scores /= tl.sum(chosen_scores, 0) + NORMALISING_EPSILON
    offsets = row * shape.top_k + choices
    is_choice = choices < shape.top_k
    tl.store(expert_ids + offsets, chosen_ids, is_choice)
    tl.store(weights + offsets, (chosen_scores * scale).to(weights.dtype.element_ty), is_choice)


@triton.jit(do_not_specialize=["num_choices"])
def sort_choices(
    expert_ids: tl.tensor,
    ends: tl.tensor,
    source_rows: tl.tensor,
    places: tl.tensor,
    num_choices: tl.int32,
    first_id: tl.constexpr,
    top_k: tl.constexpr,
    CHOICES: tl.constexpr,
) -> None:
    """Gives one expert's choices their places, after those of this rank's earlier experts."""
    own_id = first_id + tl.program_id(0)
    end = own_id * 0  # This zero has the type of a count.
    for first in range(0, num_choices, CHOICES):
        choices = first + tl.arange(0, CHOICES)
        ids = tl.load(expert_ids + choices, choices < num_choices, -1)
        end += tl.sum(((ids >= first_id) & (ids < own_id)).to(tl.int32), 0)
    for first in range(0, num_choices, CHOICES):
        choices = first + tl.arange(0, CHOICES)
        is_own = tl.load(expert_ids + choices, choices < num_choices, -1) == own_id
        own_places = end + tl.cumsum(is_own.to(tl.int32), 0) - 1
        tl.store(places + choices, own_places, is_own)
        tl.store(source_rows + own_places, choices // top_k, is_own)
        end += tl.sum(is_own.to(tl.int32), 0)
    tl.store(ends + tl.program_id(0), end)


@triton.jit
def add_results(
    results: tl.tensor,
    expert_ids: tl.tensor,
    weights: tl.tensor,
    places: tl.tensor,
    out: tl.tensor,
    first_id: tl.constexpr,
    end_id: tl.constexpr,
    top_k: tl.constexpr,
    width: tl.constexpr,
    CHOICES: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    """Takes the weighted sum over one row's choices, leaving out those of other ranks' experts."""
    row = tl.program_id(0).to(tl.int64)
    dims = tl.program_id(1) * DIMS + tl.arange(0, DIMS)
    has_dim = dims < width
    choices = row * top_k + tl.arange(0, CHOICES)
    ids = tl.load(expert_ids + choices, tl.arange(0, CHOICES) < top_k, -1)
    is_own = (ids >= first_id) & (ids < end_id)
    own_places = tl.load(places + choices, is_own, 0).to(tl.int64)
    shares = tl.load(weights + choices, is_own, 0.0).to(tl.float32)
    pointers = results + own_places[:, None] * width + dims[None, :]
    own_results = tl.load(pointers, is_own[:, None] & has_dim[None, :], 0.0).to(tl.float32)
    total = tl.sum(own_results * shares[:, None], 0)
    tl.store(out + row * width + dims, total.to(out.dtype.element_ty), has_dim)
