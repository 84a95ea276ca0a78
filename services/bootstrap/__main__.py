"""Runs the bootstrap service, as `python -m pdmesh.services.bootstrap`."""

from pdmesh.runtime.signals import die_on_sigint

if __name__ == "__main__":
    die_on_sigint()  # This comes before the slow imports.
    from pdmesh.config.settings import BootstrapSettings
    from pdmesh.runtime.process import run_service

    from .service import serve

    run_service("bootstrap", BootstrapSettings, serve)
