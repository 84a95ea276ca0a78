"""python -m pdmesh.gateway"""

from pdmesh.config.settings import GatewaySettings
from pdmesh.launch.process import run_service

from .service import serve

if __name__ == "__main__":
    run_service("gateway", GatewaySettings, serve)
