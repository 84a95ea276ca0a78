"""Puts the gateway together, and runs its two servers."""

import asyncio
import gc
import logging

from pdmesh.checkpoint.files import locate
from pdmesh.config.settings import GatewaySettings
from pdmesh.config.values import join_address
from pdmesh.errors import StartupError
from pdmesh.launch.process import announce
from pdmesh.models.families import read_spec
from pdmesh.rpc.access import Access
from pdmesh.rpc.addresses import advertised_host
from pdmesh.rpc.options import Heartbeat, listen
from pdmesh.rpc.roster import Roster
from pdmesh.rpc.server import RpcServer
from pdmesh.tasks import together, until
from pdmesh.v1 import inference_pb2, inference_pb2_grpc

from .doors import Doors
from .generation import Generator
from .http_api import Api
from .http_server import FLUSH_TIMEOUT_S, HttpServer
from .inference import Inference
from .limits import MAX_BODY_BYTES

log = logging.getLogger(__name__)


async def serve(settings: GatewaySettings, drain: asyncio.Event) -> None:
    doors, access = Doors(settings), Access.of(settings, settings.bootstrap)
    try:
        listener = listen(settings.host, settings.port)
    except OSError as error:
        raise StartupError(f"{error.strerror}; see --host and --port") from None
    rpc = RpcServer(
        settings.host, settings.grpc_port, doors.api, doors.tls, "--grpc-port", MAX_BODY_BYTES
    )
    doors.warn_if_exposed(settings.host)
    host = advertised_host(settings)
    url = f"{'https' if doors.tls else 'http'}://{join_address(host, listener.getsockname()[1])}"
    grpc_address = join_address(host, rpc.port)

    folder = await asyncio.to_thread(locate, settings.model, weights=False)
    vocab_size = read_spec(folder, settings.model, settings.model_overrides).config.vocab_size
    generator = Generator(settings, folder, vocab_size)
    heartbeat = Heartbeat(settings.heartbeat_s, settings.heartbeat_timeout_s)
    roster = Roster(
        settings.bootstrap, access, heartbeat, generator.router.on_member, follows_loads=True
    )

    inference_pb2_grpc.add_InferenceServicer_to_server(Inference(generator), rpc.server)
    await rpc.start(inference_pb2.DESCRIPTOR, serving=False)
    http = HttpServer(Api(generator, doors, grpc_address).app(), settings)
    gc.freeze()  # Later collections, which stall every stream, then have little to walk.
    log.info("listening on %s, and for gRPC on %s", url, grpc_address)
    announce(http=url, grpc=grpc_address)

    async def stop_when_drained() -> None:
        await drain.wait()
        await generator.admission.drain(settings.drain_timeout_s)
        http.should_exit = True
        await rpc.stop(FLUSH_TIMEOUT_S)

    try:
        await until(
            together(http.serve([listener]), stop_when_drained()),
            roster.run(),
            _follow_members(generator, rpc),
            generator.admission.hand_over(settings.handover_delay_s),
        )
    finally:
        await rpc.stop()


async def _follow_members(generator: Generator, rpc: RpcServer) -> None:
    """Watches new workers' caches, and keeps gRPC health saying what `/ready` says."""
    router, serving = generator.router, False
    while True:
        await router.changed.wait()
        router.changed.clear()
        router.watch_caches()
        if serving != (generator.admission.why_not_ready() is None):
            serving = not serving
            await rpc.set_serving(serving)
