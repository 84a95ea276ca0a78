"""python -m pdmesh.services.prefill"""

import asyncio

from pdmesh.config.settings import PrefillSettings
from pdmesh.launch.process import run_service
from pdmesh.launch.watchdog import watch_event_loop
from pdmesh.tasks import until


async def serve(settings: PrefillSettings, drain: asyncio.Event) -> None:
    from .service import PrefillWorker  # Loads torch, so it waits until the flags are checked.

    await until(PrefillWorker(settings).run(drain), watch_event_loop(settings.watchdog_timeout_s))


if __name__ == "__main__":
    run_service("prefill", PrefillSettings, serve)
