"""`pdmesh scale`, `switch`, `drain` and `down` change a running mesh through its gateway."""

import asyncio
import contextlib
import time
from typing import Annotated, Literal

import typer

from pdmesh.cli.options import AdminKey, Url
from pdmesh.client.gateway import DEFAULT_URL, GatewayClient, GatewayError, Json
from pdmesh.errors import StartupError

GONE_POLL_S = 0.1

WorkerName = Annotated[
    str, typer.Argument(metavar="WORKER", help="A worker's id or address, as `status` shows it.")
]


def scale(
    prefill: Annotated[
        int | None,
        typer.Option(
            min=0,
            metavar="N",
            help="Have this many prefill workers. With 0, decode workers compute the prompts.",
        ),
    ] = None,
    decode: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Have this many decode workers.")
    ] = None,
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="Scale this one of several served models.")
    ] = None,
    url: Url = DEFAULT_URL,
    admin_api_key: AdminKey = None,
) -> None:
    """Start or remove workers of a running `up`."""
    if prefill is None and decode is None:
        raise StartupError("give --prefill N, --decode N or both")
    body = {"prefill": prefill, "decode": decode, "model": model}
    done = asyncio.run(_post(GatewayClient(url, admin_api_key), "/scale", body))
    for verb in ("removed", "started"):
        if done[verb]:
            print(verb, ", ".join(done[verb]))
    print(f"{done['prefill']} prefill and {done['decode']} decode workers")


def switch(
    worker: WorkerName,
    role: Annotated[
        Literal["prefill", "decode"], typer.Argument(metavar="ROLE", help="prefill or decode.")
    ],
    url: Url = DEFAULT_URL,
    admin_api_key: AdminKey = None,
) -> None:
    """Give a worker the other role, without a restart. Its requests move to other workers."""
    started = time.monotonic()
    body = {"worker": worker, "role": role}
    done = asyncio.run(_post(GatewayClient(url, admin_api_key), "/switch", body))
    if done["switched"]:
        print(f"{done['worker']} serves as {role} after {time.monotonic() - started:.1f} s")
    else:
        print(f"{done['worker']} already serves as {role}")


def drain(worker: WorkerName, url: Url = DEFAULT_URL, admin_api_key: AdminKey = None) -> None:
    """Have a worker finish or hand over its requests, and exit for good."""
    done = asyncio.run(_post(GatewayClient(url, admin_api_key), "/drain", {"worker": worker}))
    print(f"{done['worker']} has drained")


def down(url: Url = DEFAULT_URL, admin_api_key: AdminKey = None) -> None:
    """Let a running `up` finish its requests, and stop it."""

    async def stop() -> None:
        async with GatewayClient(url, admin_api_key) as gateway:
            await gateway.post("/down", {})
            with contextlib.suppress(GatewayError):
                while await gateway.get("/health"):  # `up` kills a gateway that lingers.
                    await asyncio.sleep(GONE_POLL_S)

    asyncio.run(stop())
    print("pdmesh has stopped")


async def _post(gateway: GatewayClient, path: str, body: Json) -> Json:
    async with gateway:
        return await gateway.post(path, body)
