"""A gated delta net's convolution and delta rule, for all of a batch's sequences at once.

A program takes a *run*: one sequence's rows, and the *stops* at which its state is stored.
`metadata` lists the runs, and then their stops. A run is five numbers: its first row, the row
after its last, the slot of its state, where in `metadata` its stops start, and how many it has. A
stop is a row and a slot. A negative slot stands for a state of zeros, or for one that isn't kept.
"""

import triton
import triton.language as tl

RUN_FIELDS = tl.constexpr(5)
STOP_FIELDS = tl.constexpr(2)


@triton.jit
def _load_run(
    metadata: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    run = metadata + RUN_FIELDS * tl.program_id(0)
    source = tl.load(run + 2).to(tl.int64)
    return tl.load(run), tl.load(run + 1), source, metadata + tl.load(run + 3), tl.load(run + 4)


@triton.jit
def _load_stop(stops: tl.tensor, index: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    stop = stops + STOP_FIELDS * index
    return tl.load(stop), tl.load(stop + 1).to(tl.int64)


@triton.jit
def _load_inputs(
    x: tl.tensor,
    state_end: tl.tensor,
    has_state: tl.tensor,
    rows: tl.tensor,
    first_row: tl.tensor,
    mask: tl.tensor,
    row_stride: tl.constexpr,
    width: tl.constexpr,
) -> tl.tensor:
    """Returns these rows of one head. Those before the run's first row come from its state."""
    is_in_run = (rows >= first_row)[:, None]
    from_run = tl.load(x + rows.to(tl.int64)[:, None] * row_stride, mask & is_in_run, 0.0)
    earlier = state_end + (rows - first_row)[:, None] * width
    from_state = tl.load(earlier, mask & ~is_in_run & has_state, 0.0)
    return tl.where(is_in_run, from_run.to(tl.float32), from_state.to(tl.float32))


@triton.jit
def convolve(
    x: tl.tensor,
    weight: tl.tensor,
    states: tl.tensor,
    metadata: tl.tensor,
    out: tl.tensor,
    row_stride: tl.constexpr,
    slot_stride: tl.constexpr,
    heads: tl.constexpr,
    width: tl.constexpr,
    taps: tl.constexpr,
    TAPS: tl.constexpr,
    TOKENS: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    """Convolves one head of a run. Several programs may take turns at its tiles of TOKENS rows.

    A state is [head, taps - 1, dim]. Only the first tile reads it, so that program also stores it.
    """
    first_row, end_row, source, stops, num_stops = _load_run(metadata)
    head = tl.program_id(1)
    dims = tl.arange(0, DIMS)[None, :]
    has_dim = dims < width
    channels = head * width + dims
    num_kept: tl.constexpr = taps - 1
    head_states = states + head * num_kept * width + dims
    state_end = head_states + source * slot_stride + num_kept * width
    has_state = source >= 0

    for start in range(first_row + tl.program_id(2) * TOKENS, end_row, tl.num_programs(2) * TOKENS):
        rows = start + tl.arange(0, TOKENS)
        mask = (rows < end_row)[:, None] & has_dim
        sums = tl.zeros([TOKENS, DIMS], tl.float32)
        for tap in tl.static_range(taps):
            tapped = rows + (tap - num_kept)
            inputs = _load_inputs(
                x + channels, state_end, has_state, tapped, first_row, mask, row_stride, width
            )
            sums += inputs * tl.load(weight + tap * heads * width + channels, has_dim, 0.0)
        pointers = out + rows.to(tl.int64)[:, None] * heads * width + channels
        tl.store(pointers, (sums * tl.sigmoid(sums)).to(out.dtype.element_ty), mask)

    if tl.program_id(2) == 0:
        kept = tl.arange(0, TAPS)
        is_kept = (kept < num_kept)[:, None] & has_dim
        for index in range(num_stops):
            stop_row, target = _load_stop(stops, index)
            last = stop_row - num_kept + kept
            state = _load_inputs(
                x + channels, state_end, has_state, last, first_row, is_kept, row_stride, width
            )
            tl.debug_barrier()  # The target may be the source, which other threads still read.
            target_pointers = head_states + target * slot_stride + kept[:, None] * width
            tl.store(target_pointers, state.to(states.dtype.element_ty), is_kept & (target >= 0))


@triton.jit
def delta_rule(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    steps: tl.tensor,
    rates: tl.tensor,
    strengths: tl.tensor,
    states: tl.tensor,
    metadata: tl.tensor,
    out: tl.tensor,
    slot_stride: tl.constexpr,
    key_heads: tl.constexpr,
    key_width: tl.constexpr,
    heads: tl.constexpr,
    value_width: tl.constexpr,
    KEY_DIMS: tl.constexpr,
    VALUE_DIMS: tl.constexpr,
) -> None:
    """Takes VALUE_DIMS columns of one head's state through a run, token by token, in registers."""
    first_row, _, source, stops, num_stops = _load_run(metadata)
    head = tl.program_id(1)
    key_head = head // (heads // key_heads)
    key_dims = tl.arange(0, KEY_DIMS)
    value_dims = tl.program_id(2) * VALUE_DIMS + tl.arange(0, VALUE_DIMS)
    has_key = key_dims < key_width
    has_value = value_dims < value_width
    in_state = has_key[:, None] & has_value[None, :]
    own = states + (head * key_width + key_dims[:, None]) * value_width + value_dims[None, :]
    state = tl.load(own + source * slot_stride, in_state & (source >= 0), 0.0).to(tl.float32)
    rate = tl.load(rates + head)

    for index in range(num_stops):
        stop_row, target = _load_stop(stops, index)
        for row in tl.range(first_row.to(tl.int64), stop_row.to(tl.int64), num_stages=3):
            key_offsets = (row * key_heads + key_head) * key_width + key_dims
            row_head = row * heads + head
            value_offsets = row_head * value_width + value_dims
            query = tl.load(queries + key_offsets, has_key, 0.0).to(tl.float32)[:, None]
            key = tl.load(keys + key_offsets, has_key, 0.0).to(tl.float32)[:, None]
            value = tl.load(values + value_offsets, has_value, 0.0).to(tl.float32)
            step = tl.load(steps + row_head)
            softplus = tl.maximum(step, 0.0) + tl.log(1 + tl.exp(-tl.abs(step)))
            state *= tl.exp(rate * softplus)
            correction = tl.load(strengths + row_head) * (value - tl.sum(state * key, 0))
            state += key * correction[None, :]
            result = tl.sum(state * query, 0)
            tl.store(out + value_offsets, result.to(out.dtype.element_ty), has_value)
        # The run goes on from the rounded state, as one that starts at this checkpoint would.
        rounded = state.to(states.dtype.element_ty)
        tl.store(own + target * slot_stride, rounded, in_state & (target >= 0))
        state = rounded.to(tl.float32)
        first_row = stop_row
