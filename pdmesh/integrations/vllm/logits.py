"""A logits processor through which pdmesh's sampler chooses vLLM's tokens.

vLLM is asked for the likeliest token, and the processor leaves it only one. So draws follow the
seed and the position, and penalties and grammars know where a resumed answer began, as on the
built-in engine. vLLM takes logprobs before any processor runs.
"""

import importlib.util
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsProcessor

from pdmesh.engine.runner.batch_sampler import Draw, sample_batch
from pdmesh.engine.runner.sequence_sampler import sample_row
from pdmesh.integrations.vllm.messages import sampling_of
from pdmesh.kv.device import to_device
from pdmesh.sampling.masks import unpack_mask
from pdmesh.sampling.params import SamplingParams

INTERFACES: list[type] = [LogitsProcessor]
"""Each of vLLM's model runners has its own. Later releases have only the second runner."""
if importlib.util.find_spec("vllm.v1.sample") and importlib.util.find_spec(
    "vllm.v1.sample.logits_processor"
):
    from vllm.v1.sample import logits_processor as first_runner

    INTERFACES.append(first_runner.LogitsProcessor)


class _Request(NamedTuple):
    key: str
    sampling: SamplingParams
    prompt: Sequence[int] = ()
    output: Sequence[int] = ()
    """Only the first runner gives these. It keeps `output` up to date."""


def _to_request(parameters: Any, prompt: Any = (), output: Any = ()) -> _Request | None:
    found = sampling_of(parameters.extra_args)
    return _Request(*found, prompt, output) if found else None


class Sampler(*INTERFACES):  # type: ignore[misc]
    def __init__(self, vllm_config: Any, req_states: Any, is_pin_memory: bool = False) -> None:
        """In the place of `req_states`, the first runner passes a device."""
        self._states = req_states
        self._requests: dict[int, _Request] = {}
        """The first runner keys them by their rows, and the second by their slots."""

    def is_argmax_invariant(self) -> bool:
        return False

    def update_state(self, batch_update: Any) -> None:
        """The first runner calls this before each step."""
        first_runner.builtin.process_dict_updates(self._requests, batch_update, _to_request)

    def add_request(self, req_idx: int, sampling_params: Any) -> bool:
        """The second runner calls this for each new request."""
        self._requests.pop(req_idx, None)
        if request := _to_request(sampling_params):
            self._requests[req_idx] = request
        return request is not None

    def apply(self, logits: Tensor, ctx: Any = None) -> Tensor:
        if not self._requests:
            return logits
        rows = self._rows_of_first_runner() if ctx is None else self._rows_of_second_runner(ctx)
        if draws := _with_masks(rows, vocab_size=logits.shape[1]):
            _force(logits, draws)
        return logits

    def _rows_of_first_runner(self) -> Iterable[tuple[str, Draw]]:
        for row, (key, sampling, prompt, output) in self._requests.items():
            history = [*prompt, *output] if sampling.has_penalty else []
            yield key, Draw(row, sampling, len(prompt) + len(output), history)

    def _rows_of_second_runner(self, ctx: Any) -> Iterable[tuple[str, Draw]]:
        slots = ctx.idx_mapping_np.tolist()
        for row, position in enumerate(ctx.seq_lens_upper_bound_np[: len(slots)].tolist()):
            if request := self._requests.get(slots[row]):
                history = []
                if request.sampling.has_penalty:
                    history = self._states.all_token_ids.gpu[slots[row], :position].tolist()
                yield request.key, Draw(row, request.sampling, position, history)


def _with_masks(rows: Iterable[tuple[str, Draw]], vocab_size: int) -> list[Draw]:
    """A chunk that doesn't end its prompt has no mask, and vLLM drops its token."""
    masks = get_kv_transfer_group().masks
    return [
        draw._replace(allowed=unpack_mask(masks[key], vocab_size)) if key in masks else draw
        for key, draw in rows
    ]


def _force(logits: Tensor, draws: list[Draw]) -> None:
    """A row that isn't finite is left with a NaN, which vLLM reports to its scheduler."""
    if logits.is_cpu:
        tokens = [sample_row(logits, draw) for draw in draws]
    else:
        tokens = sample_batch(logits, draws)
    token_ids = [token.id if token else 0 for token in tokens]
    rows, columns = to_device(
        torch.tensor([[draw.row for draw in draws], token_ids]), logits.device
    )
    values = torch.tensor([0 if token else torch.nan for token in tokens], dtype=logits.dtype)
    logits[rows] = -torch.inf
    logits[rows, columns] = to_device(values, logits.device)
