"""python -m pdmesh.services.decode"""

from pdmesh.runtime.signals import die_on_sigint

if __name__ == "__main__":
    die_on_sigint()  # This comes before the slow imports.
    from pdmesh.config.settings import DecodeSettings
    from pdmesh.worker.main import run_worker

    run_worker("decode", DecodeSettings)
