"""python -m pdmesh.services.prefill"""

from pdmesh.config.settings import PrefillSettings
from pdmesh.launch.process import run_service


async def serve(settings: PrefillSettings) -> None:
    from .service import PrefillWorker  # Loads torch, so it waits until the flags are checked.

    await PrefillWorker(settings).run()


if __name__ == "__main__":
    run_service("prefill", PrefillSettings, serve)
