"""Runs the bootstrap service, as `python -m pdmesh.services.bootstrap`."""

from pdmesh.config.settings import BootstrapSettings
from pdmesh.runtime.process import run_service

from .service import serve

if __name__ == "__main__":
    run_service("bootstrap", BootstrapSettings, serve)
