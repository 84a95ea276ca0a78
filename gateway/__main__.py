"""python -m pdmesh.gateway"""

from pdmesh.config.settings import GatewaySettings
from pdmesh.runtime.process import run_service

from .app import serve

if __name__ == "__main__":
    run_service("gateway", GatewaySettings, serve)
