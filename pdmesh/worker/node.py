"""What each of a worker's nodes works out from its own machine."""

from collections import Counter

from pdmesh.config.settings import WorkerSettings
from pdmesh.config.values import parse_ports
from pdmesh.kv_transfer.transport.available import candidates, check_rdma
from pdmesh.kv_transfer.transport.base import Network, TransportConfig
from pdmesh.rpc.addresses import advertised_host, check_reachable
from pdmesh.rpc.credentials import ClusterCredentials
from pdmesh.runtime.cores import this_machine


def with_threads(settings: WorkerSettings) -> WorkerSettings:
    """`num_threads` counts the threads of all the worker's nodes."""
    num_threads = settings.num_threads or this_machine().num_threads * settings.num_nodes
    return settings.model_copy(update={"num_threads": num_threads})


def configure_transports(settings: WorkerSettings, fallbacks: Counter[str]) -> TransportConfig:
    """Raises StartupError if peers couldn't reach this node's ranks as the settings ask."""
    host = advertised_host(settings)
    check_reachable(host, settings)
    credentials = ClusterCredentials.of(settings, settings.bootstrap)
    ports = parse_ports(settings.transport_ports) if settings.transport_ports else None
    transports = candidates(settings.transport, fallbacks)
    check_rdma(settings, transports)
    network = Network(settings.host, host, ports, credentials=credentials)
    return TransportConfig(transports, network, settings.staging_buffer_mb << 20)
