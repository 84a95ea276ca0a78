"""python -m pdmesh.services.decode"""

import asyncio

from pdmesh.config.settings import DecodeSettings
from pdmesh.launch.process import run_service
from pdmesh.launch.watchdog import watch_event_loop
from pdmesh.tasks import until


async def serve(settings: DecodeSettings, drain: asyncio.Event) -> None:
    from .service import DecodeWorker  # Loads torch, so it waits until the flags are checked.

    await until(DecodeWorker(settings).run(drain), watch_event_loop(settings.watchdog_timeout_s))


if __name__ == "__main__":
    run_service("decode", DecodeSettings, serve)
