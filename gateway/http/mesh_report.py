"""Describes the models and their workers, as `/mesh` shows them."""

from collections import Counter
from collections.abc import Sequence

from ..request import Json
from ..served_model import ServedModel
from ..serving import Serving
from ..telemetry.worker_events import WorkerEvent
from .unused_workers import explain_unused
from .worker_reports import describe_workers


async def describe_mesh(serving: Serving) -> Json:
    events = serving.worker_events
    reports = await describe_workers(serving.dispatch.workers())
    unused = explain_unused(serving.models)
    for report in reports:
        report["unused_reason"] = unused.get(report["incarnation"])
        report["returned_at"] = events.returned_at(report["id"], report["incarnation"])
    models = [_describe_model(serving, model, reports) for model in serving.models]
    return {
        "model": models[0]["name"],
        "models": models,
        "workers": reports,
        "lost_workers": _lost_workers(events.lost(), models, reports),
    }


def _describe_model(serving: Serving, model: ServedModel, reports: Sequence[Json]) -> Json:
    reason = serving.admission.why_model_not_ready(model.router)
    num_ready = Counter(
        report["role"]
        for report in reports
        if (report["model"], report["state"]) == (model.name, "ready")
        and not report["unused_reason"]
    )
    return {
        "name": model.name,
        "ready": reason is None,
        "reason": reason,
        "context_length": model.context_length(),
        "answers_active": serving.admission.num_answers_of(model.router),
        "roles": {
            role: {"ready": num_ready[role], "expected": max(num_expected, num_ready[role])}
            for role, num_expected in model.router.expected.items()
        },
    }


def _lost_workers(
    lost: Sequence[WorkerEvent], models: Sequence[Json], reports: Sequence[Json]
) -> list[Json]:
    """A lost worker is listed for as long as its role is short of one, and its id isn't back."""
    listed_ids = {report["id"] for report in reports}
    num_missing = Counter(
        {
            (model["name"], role): counts["expected"] - counts["ready"]
            for model in models
            for role, counts in model["roles"].items()
        }
    )
    entries = []
    for event in lost:
        if event.worker not in listed_ids and num_missing[event.model, event.role] > 0:
            num_missing[event.model, event.role] -= 1
            entries.append(
                {
                    "id": event.worker,
                    "role": event.role,
                    "model": event.model,
                    "lost_at": event.time,
                }
            )
    return entries
