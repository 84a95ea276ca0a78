"""All of a gateway's models, each with its own pipeline, and what they have in common."""

from collections.abc import Sequence

from opentelemetry.trace import Span

from .admission import Admission
from .pipeline import Backlog, Outputs, ServingPipeline
from .preprocessor import PreparedRequest
from .quotas import Reservation
from .routing.dispatch import WorkerDispatch
from .served_model import ServedModel
from .telemetry.access_log import AccessLog
from .telemetry.metrics import Metrics, ModelMetrics
from .telemetry.timelines import Timelines


class Serving:
    def __init__(self, models: Sequence[ServedModel]) -> None:
        routers = [model.router for model in models]
        settings = models[0].settings
        self.models = models
        self.dispatch = WorkerDispatch(routers)
        self.admission = Admission(routers)
        self.metrics = Metrics()
        self.access_log = AccessLog([model.name for model in models], settings.access_log)
        self._pipelines: dict[str | None, ServingPipeline] = {}
        for model in models:
            timelines = Timelines(ModelMetrics(self.metrics, model.name))
            pipeline = ServingPipeline(model.settings, model, self.admission, timelines)
            self._pipelines[model.name] = pipeline

    def generate(
        self,
        prepared: PreparedRequest,
        reservation: Reservation,
        span: Span,
        backlog: Backlog | None,
    ) -> Outputs:
        """Returns the pipeline's own generator, so that no output passes through here."""
        pipeline = self._pipelines[prepared.request.model]
        return pipeline.generate(prepared, reservation, span, backlog)
