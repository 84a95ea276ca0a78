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
from pdmesh.engine.runner.sampler import sample
from pdmesh.integrations.vllm.messages import SAMPLING_ARGUMENT, GrammarFailure
from pdmesh.integrations.vllm.rank import VllmRank
from pdmesh.kv.device import to_device
from pdmesh.sampling.grammars import GrammarError
from pdmesh.sampling.params import SamplingParams
from pdmesh.v1.sampling_pb2 import Sampling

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
    """vLLM's own clients speak JSON, and so can't give bytes."""
    match (parameters.extra_args or {}).get(SAMPLING_ARGUMENT):
        case [str(key), bytes(sampling)]:
            return _Request(
                key, SamplingParams.from_proto(Sampling.FromString(sampling)), prompt, output
            )
    return None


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
        if draws := _with_grammars(get_kv_transfer_group().rank, list(rows)):
            _force(logits, draws)
        return logits

    def _rows_of_first_runner(self) -> Iterable[tuple[str, Draw]]:
        for row, (key, sampling, prompt, output) in self._requests.items():
            history = [*prompt, *output] if sampling.needs_history else []
            yield key, Draw(row, sampling, len(prompt) + len(output), history)

    def _rows_of_second_runner(self, ctx: Any) -> Iterable[tuple[str, Draw]]:
        slots = ctx.idx_mapping_np.tolist()
        for row, position in enumerate(ctx.seq_lens_upper_bound_np[: len(slots)].tolist()):
            if request := self._requests.get(slots[row]):
                history = []
                if request.sampling.needs_history:
                    history = self._states.all_token_ids.gpu[slots[row], :position].tolist()
                yield request.key, Draw(row, request.sampling, position, history)


def _with_grammars(rank: VllmRank, rows: list[tuple[str, Draw]]) -> list[Draw]:
    """An error here would stop vLLM. So a grammar's failure goes to the worker, which aborts."""
    draws = []
    for key, draw in rows:
        sampling = draw.sampling
        if sampling.grammar:
            answer = draw.history[sampling.answer_start :]
            try:
                allowed = rank.grammars.allowed(hash(key), sampling.grammar, answer)
            except GrammarError as error:
                rank.failed_grammars.put(GrammarFailure(key, draw.position, str(error)))
                continue
            draw = draw._replace(allowed=allowed)
        draws.append(draw)
    rank.grammars.keep_only({hash(key) for key, _ in rows})
    return draws


def _force(logits: Tensor, draws: list[Draw]) -> None:
    if logits.is_cpu:
        token_ids = [_sample_row(logits, draw) for draw in draws]
    else:
        token_ids = [token.id for token in sample_batch(logits, draws)]
    rows, columns = to_device(
        torch.tensor([[draw.row for draw in draws], token_ids]), logits.device
    )
    logits[rows] = -torch.inf
    logits[rows, columns] = 0


def _sample_row(logits: Tensor, draw: Draw) -> int:
    allowed = None if draw.allowed is None else torch.from_numpy(draw.allowed)
    return sample(logits[draw.row], draw.sampling, draw.position, draw.history, allowed).id
