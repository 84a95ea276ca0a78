"""Runs one replica's requests through vLLM's `EngineClient`."""

import asyncio
import contextlib
import logging
from typing import Any

from pdmesh.engine.request import EngineRequest, RequestKind
from pdmesh.errors import Code, RequestError
from pdmesh.integrations.vllm.cache import CacheDescription
from pdmesh.integrations.vllm.messages import Ticket
from pdmesh.integrations.vllm.parameters import to_parameters, to_prompt
from pdmesh.integrations.vllm.request import VllmRequest

log = logging.getLogger(__name__)


class ReplicaClient:
    def __init__(
        self,
        client: Any,
        replica: int | None,
        secret: bytes,
        cache: CacheDescription,
        has_sampler: bool,
    ) -> None:
        """`replica` is vLLM's data-parallel rank, if it has several."""
        self._client = client
        self._replica = replica
        self._secret = secret
        self._geometry = cache.geometry
        self._pools = cache.pools
        self._has_sampler = has_sampler

    async def generate(self, admitted: VllmRequest) -> None:
        """Gives the request its outputs or its failure. Cancelling this aborts it in vLLM."""
        request = admitted.request
        ticket = Ticket(
            admitted.key, request.kind, len(request.token_ids), self._window_start(request)
        )
        try:
            parameters = to_parameters(
                request,
                admitted.key,
                ticket.sealed(self._secret),
                self._has_sampler,
                self._hit_may_skip_window(request),
            )
            outputs = self._client.generate(
                to_prompt(request), parameters, admitted.key, data_parallel_rank=self._replica
            )
            async with contextlib.aclosing(outputs):
                async for output in outputs:
                    await admitted.on_output(output)
        except asyncio.CancelledError:
            await self._client.abort(admitted.key)
            raise
        except RequestError as error:
            admitted.fail(error)
        except Exception as error:
            admitted.fail(self._translate(error))
            if not self._client.errored:
                log.warning("vLLM refused %s", request.request_id, exc_info=True)

    def _translate(self, error: Exception) -> RequestError:
        if self._client.errored:
            return RequestError(Code.UNAVAILABLE, "vLLM has stopped")
        return RequestError(Code.INVALID, f"vLLM refused the request: {error.__cause__ or error}")

    def _window_start(self, request: EngineRequest) -> int:
        pools = zip(self._geometry.pools, request.from_tokens, strict=False)
        return min((start for pool, start in pools if pool.window), default=0)

    def _hit_may_skip_window(self, request: EngineRequest) -> bool:
        """Whether a cache hit could lack tokens that the decode worker wants.

        A hit brings only the window at its end, and a larger page on decode starts before that.
        """
        if request.kind is not RequestKind.SENT:
            return False
        page_size = self._geometry.page_size
        longest_hit = (len(request.token_ids) - 1) // page_size * page_size
        pools = zip(self._geometry.pools, self._pools, request.from_tokens, strict=False)
        for pool, blocks, start in pools:
            block_size = page_size // max(part.blocks_per_page for part in blocks.groups)
            if start < pool.first_live_token(longest_hit) // block_size * block_size:
                return True
        return False
