"""Tells a request that no worker of the mesh can serve from one whose workers are away for now."""

from collections.abc import Collection, Sequence

from pdmesh.errors import Code, RequestError
from pdmesh.sampling.features import feature_names

from .snapshot import eligible_decodes
from .workers import Features, WorkerState


class UnsupportedError(RequestError):
    """Every worker of one role lacks at least one of `features`."""

    def __init__(self, features: Features, workers: Sequence[WorkerState]) -> None:
        self.features = features
        self._is_decode = workers[0].is_decode
        self._engines = sorted({worker.engine for worker in workers})
        super().__init__(Code.INVALID, self.reason(" together with ".join(feature_names(features))))

    def reason(self, subject: str) -> str:
        """`subject` names the features, in the words that the reader knows them by."""
        role = "decode" if self._is_decode else "prefill"
        engines = ", ".join(self._engines)
        reason = f"no {role} worker of this mesh supports {subject} (engine: {engines})"
        return reason if self._is_decode else f"{reason}, and gateway.local_prefill is never"


def find_unsupported(
    workers: Collection[WorkerState], features: Features, allows_local_prefill: bool
) -> UnsupportedError | None:
    """Workers count whether or not they are usable now. A role with no workers is only away."""
    decodes = eligible_decodes(workers)
    if error := _unsupported_by(decodes, features):
        return error
    if allows_local_prefill or any(worker.is_fake for worker in decodes):
        return None
    prefills = [worker for worker in workers if not (worker.is_decode or worker.mismatch)]
    return _unsupported_by(prefills, features)


def _unsupported_by(workers: Sequence[WorkerState], features: Features) -> UnsupportedError | None:
    """Blames one feature that all the workers lack, or failing that a combination."""
    lacks = [features & worker.missing_features for worker in workers]
    if not (lacks and all(lacks)):
        return None
    if lacked_by_all := features.intersection(*lacks):
        return UnsupportedError(frozenset({min(lacked_by_all)}), workers)
    return UnsupportedError(frozenset().union(*lacks), workers)
