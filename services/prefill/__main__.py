"""python -m pdmesh.services.prefill"""

from pdmesh.runtime.signals import die_on_sigint

if __name__ == "__main__":
    die_on_sigint()  # This comes before the slow imports.
    from pdmesh.config.settings import PrefillSettings
    from pdmesh.worker.main import run_worker

    run_worker("prefill", PrefillSettings)
