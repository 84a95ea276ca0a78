"""What the HTTP and gRPC servers share to take a request in: admission, and reading its body."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from .admission import Admission
from .catalog import Catalog, read_for_model
from .job_runner import JobRunner
from .jobs import Refusal, Result
from .limits import Data
from .quotas import Reservation
from .served_model import ServedModel


class Intake:
    def __init__(self, models: Sequence[ServedModel], admission: Admission) -> None:
        self.admission = admission
        self.jobs = JobRunner()
        self._models = models

    def catalog(self, why_full: Mapping[str, str] | None = None) -> Catalog:
        """Returns the models as they are served now."""
        return Catalog([model.preprocessor() for model in self._models], why_full)

    async def read(
        self,
        read: Callable[[Data, Catalog], Result],
        data: bytearray,
        reservation: Reservation,
    ) -> Result:
        """Runs `read` on the body, as a job. It then empties `data`, whoever else refers to it.

        From then on, the request's place is among those of the model that the body has named.
        """
        catalog = self.catalog(self.admission.why_full(reservation))
        job = partial(read_for_model, read, data, catalog)
        model_name, outcome = await self.jobs.run(job, reservation.tenant, len(data))
        data.clear()
        reservation.release_body()
        if model_name:
            self.admission.assign(reservation, model_name)
        if isinstance(outcome, Refusal):
            raise outcome.to_error()
        return outcome
