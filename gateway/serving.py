"""All of a gateway's models, each with its own pipeline, and what they have in common."""

from collections.abc import Sequence
from operator import itemgetter

from opentelemetry.trace import Span

from .admission import Admission
from .pipeline import Backlog, Outputs, ServingPipeline
from .preprocessor import PreparedRequest
from .quotas import Reservation
from .request import Json
from .routing.dispatch import WorkerDispatch
from .served_model import ServedModel
from .telemetry.metrics import Metrics, ModelMetrics
from .telemetry.timelines import Timelines


class Serving:
    def __init__(self, models: Sequence[ServedModel]) -> None:
        routers = [model.router for model in models]
        self.models = models
        self.dispatch = WorkerDispatch(routers)
        self.admission = Admission(routers)
        self.metrics = Metrics()
        self._timelines = [Timelines(ModelMetrics(self.metrics, model.name)) for model in models]
        self._pipelines: dict[str | None, ServingPipeline] = {
            model.name: ServingPipeline(model.settings, model, self.admission, timelines)
            for model, timelines in zip(models, self._timelines, strict=True)
        }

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

    def recent_answers(self) -> list[Json]:
        """Returns the entries of `/requests`, newest first."""
        answers = [each.describe() for timelines in self._timelines for each in timelines.recent]
        return sorted(answers, key=itemgetter("created"), reverse=True)
