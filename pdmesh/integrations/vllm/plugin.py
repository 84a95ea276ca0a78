"""The entry points through which vLLM finds pdmesh. Every vLLM process imports this file."""

from typing import Any

CONNECTOR = "PdmeshConnector"
CONNECTOR_MODULE = "pdmesh.integrations.vllm.connector"


def register_connector() -> None:
    """Lets `--kv-transfer-config` name the connector without its module."""
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    KVConnectorFactory.register_connector(CONNECTOR, CONNECTOR_MODULE, CONNECTOR)


class JoinPlugin:
    """Runs a worker inside `vllm serve`, if `VLLM_PLUGINS` names pdmesh."""

    name = "pdmesh"
    required_tasks = None

    def attach_router(self, app: Any) -> None:
        """The worker has a gRPC server of its own, and adds no route."""

    async def init_state(self, engine_client: Any, state: Any, args: Any) -> None:
        from pdmesh.integrations.vllm.join import join

        state.pdmesh_worker = join(engine_client)
