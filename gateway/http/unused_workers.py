"""Says which workers this gateway gives no requests although they run, and why."""

from collections.abc import Iterator, Sequence

from pdmesh.kv_transfer.protocol.unpaired import explain_unpaired

from ..routing.snapshot import eligible_decodes
from ..served_model import ServedModel


def explain_unused(models: Sequence[ServedModel]) -> dict[str, str]:
    """Returns a reason for each such worker, by incarnation."""
    names = [model.name for model in models]
    reasons = {}
    for model in models:
        for worker in model.router.workers.values():
            served = worker.info.served_model_name
            if served not in names:
                reason = f"it serves {served}, and this gateway serves {', '.join(names)}"
                reasons[worker.incarnation] = f"{reason}; see --served-model-name"
            elif worker.mismatch:
                reasons[worker.incarnation] = "it" + worker.mismatch.removeprefix(worker.id)
        reasons.update(_explain_passed_over(model))
    return reasons


def _explain_passed_over(model: ServedModel) -> Iterator[tuple[str, str]]:
    """These workers have the model, and its router still prefers others or can't use them."""
    router = model.router
    workers = [worker for worker in router.workers.values() if not worker.mismatch]
    unpaired = explain_unpaired([worker.remote.record for worker in workers])
    eligible = set(eligible_decodes(workers))
    for worker in workers:
        if worker.is_decode and worker not in eligible:
            yield worker.incarnation, "its transport is fake, and a real decode worker has joined"
        elif reason := unpaired.get(worker.incarnation):
            if not worker.is_decode or model.settings.local_prefill == "never":
                yield worker.incarnation, reason
            elif router.snapshot.can_hand_off:
                yield worker.incarnation, f"paired decode workers go first, and {reason}"
