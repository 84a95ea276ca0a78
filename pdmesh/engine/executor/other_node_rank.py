"""A rank on any node of a worker but the first.

It works from its own node's settings and its own copy of the model. So neither a secret nor a
model's description has to cross the network.
"""

from pathlib import Path

from pdmesh.checkpoint.files import locate_copy
from pdmesh.checkpoint.fingerprint import fingerprint
from pdmesh.config.settings import WorkerSettings
from pdmesh.engine import build
from pdmesh.engine.executor.rank_worker import LoadRequest, RankWorker
from pdmesh.kv_transfer.transport.base import TransportConfig
from pdmesh.models.select import fetch
from pdmesh.v1.worker_pb2 import ModelFingerprint


class OtherNodeRank(RankWorker):
    """In each method, `original` is the model's folder on the first node."""

    def __init__(self, settings: WorkerSettings, index: int, config: TransportConfig) -> None:
        super().__init__(settings, index)
        self._transport_config = config

    def fingerprint_copy(self, original: Path) -> ModelFingerprint:
        settings = self._settings
        return fingerprint(locate_copy(settings.model, original), settings.model_overrides)

    def load_copy(self, original: Path, store: tuple[str, int]) -> int:
        settings = self._settings
        copy = {"model": str(locate_copy(settings.model, original)), "model_revision": None}
        folder, spec = fetch(settings.model_copy(update=copy))
        spec = build.choose_spec(settings, spec)
        geometries = build.choose_geometries(settings, spec, self.kernels)
        context_length = build.choose_context(settings, spec)
        return self.load(LoadRequest(folder, spec, geometries, context_length, store))

    def open_own_kv_cache(self, pool_pages: tuple[int, ...]) -> list[str]:
        return self.open_kv_cache(pool_pages, self._transport_config)
