"""All of a gateway's models, each with its own pipeline, and what they have in common."""

from collections.abc import Sequence

from opentelemetry.trace import Span

from pdmesh.membership.registry import RemoteWorker

from .admission import Admission
from .pipeline import Backlog, Outputs, ServingPipeline
from .preprocessor import PreparedRequest
from .quotas import Reservation
from .routing.dispatch import WorkerDispatch
from .served_model import ServedModel
from .telemetry.access_log import AccessLog
from .telemetry.history import History, ModelHistory
from .telemetry.metrics import Metrics, ModelMetrics
from .telemetry.timelines import Timelines
from .telemetry.worker_events import WorkerEvents


class Serving:
    def __init__(self, models: Sequence[ServedModel]) -> None:
        routers = [model.router for model in models]
        settings = models[0].settings
        self.models = models
        self.dispatch = WorkerDispatch(routers)
        self.admission = Admission(routers)
        self.metrics = Metrics()
        self.access_log = AccessLog([model.name for model in models], settings.access_log)
        self.worker_events = WorkerEvents()
        self._pipelines: dict[str | None, ServingPipeline] = {}
        histories = []
        for model in models:
            metrics = ModelMetrics(self.metrics, model.name)
            pipeline = ServingPipeline(model.settings, model, self.admission, Timelines(metrics))
            self._pipelines[model.name] = pipeline
            histories.append(ModelHistory(model.router, metrics.tokens))
        self.history = History(histories, lambda: self.admission.num_answers > 0)

    def on_worker(self, incarnation: str, remote: RemoteWorker | None) -> None:
        """The worker registry calls this at each change. None means that the worker is gone."""
        self.dispatch.on_worker(incarnation, remote)
        self.worker_events.on_worker(incarnation, remote)
        self.history.on_worker(incarnation, remote)

    def generate(
        self,
        prepared: PreparedRequest,
        reservation: Reservation,
        span: Span,
        backlog: Backlog | None,
    ) -> Outputs:
        """Returns the pipeline's own generator, so that no output passes through here."""
        self.history.wake()
        pipeline = self._pipelines[prepared.request.model]
        return pipeline.generate(prepared, reservation, span, backlog)
