"""Times the stages of a request. They reach the gateway with the request's next token."""

import time

from pdmesh.v1.decode_pb2 import Stage


class StageTimes:
    def __init__(self, worker_id: str) -> None:
        self._worker_id = worker_id
        self._request_start = time.monotonic()
        self._unsent: list[Stage] = []

    def add(
        self,
        name: str,
        start: float,
        end: float | None = None,
        worker: str = "",
        num_bytes: int = 0,
    ) -> None:
        """Times are monotonic. By default the stage ends now, and took place on this worker."""
        stage = Stage(
            name=name,
            worker=worker or self._worker_id,
            num_bytes=num_bytes,
            start_s=start - self._request_start,
            duration_s=(end or time.monotonic()) - start,
        )
        self._unsent.append(stage)

    def take(self) -> list[Stage]:
        unsent = self._unsent
        self._unsent = []
        return unsent
