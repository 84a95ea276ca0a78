"""python -m pdmesh.services.prefill"""

from pdmesh.config.settings import PrefillSettings
from pdmesh.worker.main import run_worker

if __name__ == "__main__":
    run_worker("prefill", PrefillSettings)
