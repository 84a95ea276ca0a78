"""Asks the workers how far the requests without a first token have come.

A worker reports a request's stages only with its tokens. So this asks, and only when an operator
looks at the requests.
"""

import asyncio
from collections.abc import Collection, Iterable

import grpc

from pdmesh.v1.worker_pb2 import ListRequestsRequest, RequestStatus
from pdmesh.v1.worker_pb2_grpc import WorkerStub

from ..routing.workers import WorkerState
from .request_records import RequestRecord
from .timelines import Timeline

LIST_TIMEOUT_S = 1.0
DECODE_STAGES = {"waiting": "queue", "running": "prefill"}
PREFILL_STAGES = {"waiting": "prefill_queue", "running": "prefill", "done": "transfer"}
"""These name the stage by the request's state on a worker, as long as it has no first token."""


async def update_progress(
    records: Iterable[RequestRecord], workers: Collection[WorkerState]
) -> None:
    waiting: dict[str, list[Timeline]] = {}
    for record in records:
        if timelines := [each for each in record.timelines if each.awaits_first_token]:
            waiting[record.response_id] = timelines
    decode_ids = {each.decode_worker for timelines in waiting.values() for each in timelines}
    decodes = [worker for worker in workers if worker.is_decode and worker.id in decode_ids]
    paired = frozenset[str]().union(*(decode.agreed_prefills for decode in decodes))
    asked = decodes + [worker for worker in workers if worker.incarnation in paired]

    # A prefill worker comes later in the list, so its word replaces that of a decode worker.
    found: dict[str, tuple[str, str, int]] = {}
    listings = await asyncio.gather(*map(_list_requests, asked))
    for worker, statuses in zip(asked, listings, strict=True):
        stages = DECODE_STAGES if worker.is_decode else PREFILL_STAGES
        for status in statuses:
            if status.request_id in waiting and status.state in stages and not status.answer_tokens:
                found[status.request_id] = stages[status.state], worker.id, status.computed_tokens
    for request_id, (stage, worker_id, computed_tokens) in found.items():
        for timeline in waiting[request_id]:
            timeline.on_progress(stage, worker_id, computed_tokens)


async def _list_requests(worker: WorkerState) -> Iterable[RequestStatus]:
    if not worker.remote.is_reachable:
        return ()
    try:
        with worker.remote.in_use() as channel:
            call = WorkerStub(channel).ListRequests(ListRequestsRequest(), timeout=LIST_TIMEOUT_S)
            return list((await call).requests)
    except grpc.RpcError:
        return ()
