"""A simulated handoff: a prefill worker computes the prompt, and its KV is read chunk by chunk."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from pdmesh.engine.interface import AdmittedRequest
from pdmesh.engine.request import EngineRequest, RequestKind, next_arrival
from pdmesh.kv.geometry import Geometry
from pdmesh.simulator.costs import RequestCosts
from pdmesh.simulator.worker import SimulatedWorker


class Handoffs:
    def __init__(self, costs: RequestCosts) -> None:
        self._costs = costs
        self._link_free_at: dict[tuple[str, str], float] = defaultdict(float)
        """A decode worker reads one chunk at a time from each prefill worker."""

    async def run(
        self,
        request: EngineRequest,
        destination: AdmittedRequest,
        prefill: SimulatedWorker,
        decode: SimulatedWorker,
        on_first_token: Callable[[int], object],
    ) -> None:
        """Returns once the KV has arrived. An answer of one token needs none."""
        costs = self._costs
        clock = asyncio.get_running_loop().time
        geometries = decode.spec.costs.loaded.geometries
        link = prefill.id, decode.id
        sent = replace(
            request,
            max_new_tokens=1,
            kind=RequestKind.SENT,
            arrival=next_arrival(request.is_resumed),
            is_paced=False,
            peer=decode.incarnation,
            from_tokens=destination.from_tokens,
        )
        num_announced = 0
        read_at = 0.0

        def read_up_to(end: int) -> None:
            nonlocal num_announced, read_at
            num_bytes = _chunk_bytes(geometries, sent, num_announced, end)
            num_announced = end
            if num_bytes and request.max_new_tokens > 1:
                read_s = costs.read.at(num_bytes)
                read_at = max(clock(), self._link_free_at[link]) + read_s
                self._link_free_at[link] = read_at
                decode.cores.delay(read_s)

        with prefill.lifecycle.call():
            await asyncio.sleep(costs.handoff_s)
            prefill.cores.delay(costs.prefill_request_s)
            async with prefill.replica.admit(sent) as source:
                read_up_to(source.num_cached)
                while not (progress := await source.progress()).tokens:
                    read_up_to(progress.end)
                read_up_to(progress.end)
                on_first_token(progress.tokens[0].id)
                await asyncio.sleep(read_at - clock())


def _chunk_bytes(
    geometries: Sequence[Geometry], request: EngineRequest, start: int, end: int
) -> int:
    """Counts the pages that these tokens complete. The last chunk also has the rest."""
    is_last = end == len(request.token_ids)
    num_bytes = 0
    for geometry in geometries:
        page_size = geometry.page_size
        end_page = geometry.pages_for(end) if is_last else end // page_size
        for pool, from_token in zip(geometry.pools, request.from_tokens, strict=True):
            num_pages = max(0, end_page - max(start, from_token) // page_size)
            if pool.is_state:
                num_pages = 1 if is_last else 0
            num_bytes += num_pages * geometry.pool_page_bytes(pool)
    return num_bytes
