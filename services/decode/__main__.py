"""python -m pdmesh.services.decode"""

from pdmesh.config.settings import DecodeSettings
from pdmesh.worker.main import run_worker

if __name__ == "__main__":
    run_worker("decode", DecodeSettings)
