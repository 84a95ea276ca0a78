"""Which settings the nodes of one worker must agree on."""

from pdmesh.config.names import flag
from pdmesh.config.roles import role_of
from pdmesh.config.settings import ClusterSettings, WorkerSettings

OF_ONE_NODE = {
    *ClusterSettings.model_fields,
    *("host", "port", "advertise_host", "bootstrap", "transport_ports"),
    *("node_rank", "dist_init_addr", "dist_init_port", "join_timeout_s"),
    *("device", "cpus", "num_threads", "host_ranks", "rdma_devices", "rdma_gid_index"),
    *("worker_id", "log_level", "log_format", "profile_dir", "engine_python"),
}
"""These describe a machine and not the worker, so each node may have its own."""


def shared_settings(settings: WorkerSettings) -> dict[str, str]:
    """Returns the role and the other settings, each under the name that a message gives it."""
    values = settings.model_dump(exclude={*OF_ONE_NODE, "ranks_per_node"})
    values["nnodes"] = settings.num_nodes
    shared = {
        flag(name): "unset" if value is None else str(value) for name, value in values.items()
    }
    return {"the role": role_of(settings), **shared}
