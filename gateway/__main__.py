"""python -m pdmesh.gateway"""

from pdmesh.runtime.signals import die_on_sigint

if __name__ == "__main__":
    die_on_sigint()  # This comes before the slow imports.
    from pdmesh.config.settings import GatewaySettings
    from pdmesh.runtime.process import run_service

    from .app import serve

    run_service("gateway", GatewaySettings, serve)
