"""python -m pdmesh.services.decode"""

from pdmesh.config.settings import DecodeSettings
from pdmesh.launch.process import run_service


async def serve(settings: DecodeSettings) -> None:
    from .service import DecodeWorker  # Loads torch, so it waits until the flags are checked.

    await DecodeWorker(settings).run()


if __name__ == "__main__":
    run_service("decode", DecodeSettings, serve)
