"""The KV connector that vLLM loads, once in its scheduler and once on each of its ranks.

No KV moves in these hooks. The worker's handoff moves it, while vLLM withholds the blocks.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    KVConnectorRole,
    KVConnectorTransferResults,
    SupportsHMA,
)
from vllm.distributed.parallel_state import get_tensor_model_parallel_rank

from pdmesh.integrations.vllm import sockets
from pdmesh.integrations.vllm.cache import arrange
from pdmesh.integrations.vllm.pages import VllmPages
from pdmesh.integrations.vllm.rank import RankDescription, VllmRank
from pdmesh.integrations.vllm.scheduler import SchedulerSide
from pdmesh.rpc.rank_socket import serve_calls


@dataclass
class StepMetadata(KVConnectorMetadata):
    ended_loads: set[str]
    ended_holds: set[str]
    """vLLM takes the news that these have ended only from its ranks."""
    masks: dict[str, bytes]
    """The tokens that each constrained request may draw in this step, by its key."""
    blocks_to_zero: list[int]


class PdmeshConnector(KVConnectorBase_V1, SupportsHMA):
    def __init__(self, vllm_config: Any, role: KVConnectorRole, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._engine_id = vllm_config.kv_transfer_config.engine_id
        self.masks: dict[str, bytes] = {}

    # In the scheduler.

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        self._scheduler = SchedulerSide(self._vllm_config, self._kv_cache_config, kv_cache_manager)
        sockets.serve_worker(self._engine_id, sockets.SCHEDULER, self._scheduler.link.serve)

    def on_new_request(self, request: Any) -> None:
        self._scheduler.on_new_request(request)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        num_tokens = self._scheduler.num_tokens_to_load(request, num_computed_tokens)
        return num_tokens, bool(num_tokens)

    def get_loaded_kv_cache_group_ids(self, request: Any) -> tuple[int, ...]:
        """vLLM zeroes the new blocks of any other group, and would race with the handoff."""
        return tuple(range(len(self._kv_cache_config.kv_cache_groups)))

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._scheduler.on_allocated(request, blocks.get_block_ids(), num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> StepMetadata:
        scheduler = self._scheduler
        scheduler.on_scheduled(scheduler_output)
        blocks_to_zero = scheduler.spoiled.take_for_step()
        return StepMetadata(*scheduler.take_ended(), scheduler.take_masks(), blocks_to_zero)

    def has_pending_push_work(self) -> bool:
        """While this is true, vLLM takes steps even if it has no request."""
        return self._scheduler.spoiled.needs_step

    def request_finished_all_groups(
        self, request: Any, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, dict[str, Any] | None]:
        return self._scheduler.on_finished(request, block_ids), None

    def take_events(self) -> Iterable[Any]:
        """This is the last hook of every step, after vLLM has freed what it can."""
        self._scheduler.on_step_ended()
        return ()

    # On a rank.

    def register_kv_caches(self, kv_caches: dict[str, Tensor]) -> None:
        index = get_tensor_model_parallel_rank()
        self.rank = VllmRank(index, partial(self._probe, kv_caches))
        sockets.serve_worker(
            self._engine_id,
            sockets.rank_name(index),
            lambda worker: serve_calls(self.rank, worker, worker.makefile("rb")),
        )

    def _probe(self, kv_caches: dict[str, Tensor]) -> tuple[RankDescription, VllmPages]:
        # This loads vLLM's layers, which the scheduler's process doesn't need.
        from pdmesh.integrations.vllm.layers import LayerReader

        reader = LayerReader(self._vllm_config, self._kv_cache_config)
        cache, pages = arrange(reader.read(kv_caches), self._kv_cache_config.num_blocks)
        back_end = "+".join(sorted(reader.back_ends))
        return RankDescription(cache, back_end, reader.has_opaque_states), pages

    def bind_connector_metadata(self, connector_metadata: StepMetadata) -> None:
        super().bind_connector_metadata(connector_metadata)
        self.masks = connector_metadata.masks  # vLLM clears the metadata before it samples.
        if connector_metadata.blocks_to_zero:
            self.rank.zero_blocks(connector_metadata.blocks_to_zero)

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        step = self._get_connector_metadata()
        return KVConnectorTransferResults(
            finished_sending=set(step.ended_holds), finished_recving=set(step.ended_loads)
        )

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        """A load is the worker's handoff."""

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request runs only once its whole load has ended."""

    def save_kv_layer(
        self, layer_name: str, kv_layer: Tensor, attn_metadata: Any, **kwargs: Any
    ) -> None:
        """KV is packed after its step, for all layers at once."""

    def wait_for_save(self) -> None:
        """No step waits for a transfer."""
