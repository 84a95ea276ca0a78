"""Puts the gateway together, and runs its two servers."""

import asyncio
import contextlib
import gc
import logging
from collections.abc import Generator as Yields

import uvicorn

from pdmesh.checkpoint.files import locate
from pdmesh.config.settings import GatewaySettings
from pdmesh.config.values import join_address
from pdmesh.errors import StartupError
from pdmesh.launch.process import announce, together
from pdmesh.models.families import read_spec
from pdmesh.rpc.addresses import advertised_host
from pdmesh.rpc.membership import Members
from pdmesh.rpc.options import listen
from pdmesh.rpc.server import RpcServer
from pdmesh.v1 import inference_pb2, inference_pb2_grpc

from .generation import Generator
from .http_api import create_app
from .inference import Inference
from .router import Router
from .tokenizer import Tokenizer

log = logging.getLogger(__name__)

# Longer than clients keep idle connections, so that it is they who close them.
KEEP_ALIVE_S = 75


class HttpServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Yields[None]:
        yield  # The process handles them.


async def serve(settings: GatewaySettings) -> None:
    try:
        listener = listen(settings.host, settings.port)
    except OSError as error:
        raise StartupError(f"{error.strerror}; see --host and --port") from None
    rpc = RpcServer(settings.host, settings.grpc_port, "--grpc-port")
    host = advertised_host(settings)
    url = f"http://{join_address(host, listener.getsockname()[1])}"
    grpc_address = join_address(host, rpc.port)

    folder = await asyncio.to_thread(locate, settings.model, weights=False)
    vocab_size = read_spec(folder, settings.model).config.vocab_size
    tokenizer = Tokenizer(folder)
    router = Router(settings, tokenizer.digest)
    generator = Generator(settings.model_name, vocab_size, tokenizer, router)

    inference_pb2_grpc.add_InferenceServicer_to_server(Inference(generator), rpc.server)
    await rpc.start(inference_pb2.DESCRIPTOR, serving=False)
    config = uvicorn.Config(
        create_app(generator, settings.bootstrap, grpc_address),
        log_config=None,
        access_log=False,
        lifespan="off",
        ws="none",
        timeout_keep_alive=KEEP_ALIVE_S,
    )
    gc.freeze()  # Later collections, which stall every stream, then have little to walk.
    log.info("listening on %s, and for gRPC on %s", url, grpc_address)
    announce(http=url, grpc=grpc_address)
    try:
        await together(
            HttpServer(config).serve([listener]),
            Members(settings.bootstrap, router.on_member).run(),
            _follow_members(router, rpc),
        )
    finally:
        await rpc.stop()


async def _follow_members(router: Router, rpc: RpcServer) -> None:
    """Watches new workers' caches, and keeps gRPC health saying what `/ready` says."""
    serving = False
    while True:
        await router.changed.wait()
        router.changed.clear()
        router.watch_caches()
        if serving != (router.why_not_ready() is None):
            serving = not serving
            await rpc.set_serving(serving)
