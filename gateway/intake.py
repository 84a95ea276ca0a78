"""What the HTTP and gRPC servers share to take a request in: admission, and reading its body."""

from collections.abc import Callable
from functools import partial

from .admission import Admission
from .job_runner import JobRunner
from .jobs import Result
from .limits import Data
from .preprocessor import Preprocessor
from .quotas import Reservation
from .served_model import ServedModel


class Intake:
    def __init__(self, model: ServedModel, admission: Admission) -> None:
        self.admission = admission
        self.jobs = JobRunner()
        self._model = model

    async def read(
        self,
        read: Callable[[Data, Preprocessor], Result],
        data: bytearray,
        reservation: Reservation,
    ) -> Result:
        """Runs `read` on the body, as a job. It then empties `data`, whoever else refers to it."""
        job = partial(read, data, self._model.preprocessor())
        result = await self.jobs.run(job, reservation.tenant, len(data))
        data.clear()
        reservation.release_body()
        return result
