"""What the HTTP and gRPC servers share to take a request in: admission, and reading its body."""

from collections.abc import Callable
from functools import partial

from .admission import Admission
from .catalog import Catalog
from .job_runner import JobRunner
from .jobs import Result
from .limits import Data
from .quotas import Reservation
from .served_model import ServedModel


class Intake:
    def __init__(self, model: ServedModel, admission: Admission) -> None:
        self.admission = admission
        self.jobs = JobRunner()
        self._model = model

    def catalog(self) -> Catalog:
        """Returns the models as they are served now."""
        return Catalog([self._model.preprocessor()])

    async def read(
        self,
        read: Callable[[Data, Catalog], Result],
        data: bytearray,
        reservation: Reservation,
    ) -> Result:
        """Runs `read` on the body, as a job. It then empties `data`, whoever else refers to it."""
        job = partial(read, data, self.catalog())
        result = await self.jobs.run(job, reservation.tenant, len(data))
        data.clear()
        reservation.release_body()
        return result
