"""The `Decode` gRPC service, which the gateways call."""

import asyncio

from pdmesh.errors import Code, RequestError, invalid
from pdmesh.kv_transfer.transport.base import TransportError
from pdmesh.rpc.status import Context, abort
from pdmesh.tasks import until
from pdmesh.telemetry import tracing
from pdmesh.v1 import decode_pb2 as pb
from pdmesh.v1 import decode_pb2_grpc
from pdmesh.worker.lifecycle import Lifecycle
from pdmesh.worker.replicas import ReplicaSet

from .generation import Generation, GenerationContext
from .token_stream import SharedStream, SharedStreams, TokenSender

GENERATE_METHOD = "pdmesh.v1.Decode/Generate"
MEASURED_BLOCK_BYTES = 16 << 20


class DecodeServicer(decode_pb2_grpc.DecodeServicer):
    def __init__(
        self,
        generation_context: GenerationContext,
        replicas: ReplicaSet,
        lifecycle: Lifecycle,
        staging_bytes: int,
    ) -> None:
        self._generation_context = generation_context
        self._peers = generation_context.peers
        self._replicas = replicas
        self._lifecycle = lifecycle
        self._staging_bytes = staging_bytes
        self._shared_streams = SharedStreams()

    async def Generate(self, request: pb.DecodeGenerateRequest, context: Context) -> None:  # type: ignore[override]
        metadata = context.invocation_metadata()
        attributes = {"pdmesh.request_id": request.request_id}
        sender = TokenSender(self._shared_streams, request, context.write)
        try:
            with self._lifecycle.call():
                with tracing.rpc_server_span(GENERATE_METHOD, metadata, attributes) as span:
                    self._check(request)
                    generation = Generation(
                        self._generation_context, self._replicas, request, sender, span
                    )
                    self._lifecycle.established = True
                    try:
                        last_reply = await generation.run()
                    finally:
                        sender.leave_shared_stream()
                await context.write(last_reply)
        except RequestError as error:
            await abort(context, error)

    def _check(self, request: pb.DecodeGenerateRequest) -> None:
        self._lifecycle.check_accepting(request.decode_incarnation)
        if request.max_tokens <= len(request.answer_token_ids):
            raise invalid("max_tokens", f"must be at least {len(request.answer_token_ids) + 1}")
        self._replicas.check_prompt(request.token_ids, request.max_tokens)
        self._replicas.check_vocabulary("token_ids", request.answer_token_ids)

    async def Follow(self, request: pb.FollowRequest, context: Context) -> None:  # type: ignore[override]
        async def end_with_worker(stream: SharedStream) -> None:
            await self._lifecycle.ended.wait()
            stream.end()

        try:
            with self._shared_streams.opened(request.feed) as stream:
                await until(stream.run(context.write), end_with_worker(stream))
        except RequestError as error:
            await abort(context, error)

    async def MeasureLink(
        self, request: pb.MeasureLinkRequest, context: Context
    ) -> pb.MeasureLinkResponse:
        peer = self._peers.by_incarnation.get(request.prefill_incarnation)
        if peer is None or peer.paired is None:
            error = invalid("prefill_incarnation", "this worker is not paired with it")
            await abort(context, error)
        block_bytes = min(MEASURED_BLOCK_BYTES, self._staging_bytes, peer.info.policy.staging_bytes)
        try:
            measuring = peer.paired.connection.measure(block_bytes)
            num_bytes, duration_s = await asyncio.shield(measuring)
        except TransportError as failure:
            await abort(context, RequestError(Code.UNAVAILABLE, str(failure)))
        return pb.MeasureLinkResponse(num_bytes=num_bytes, duration_s=duration_s)
