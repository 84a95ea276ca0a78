"""Where a request's time goes, as the gateway is told with its tokens."""

import time

from pdmesh.v1.decode_pb2 import Stage


class Stages:
    def __init__(self, worker_id: str) -> None:
        self._worker_id = worker_id
        self._began = time.monotonic()
        self._unsent: list[Stage] = []

    def add(
        self,
        name: str,
        start: float,
        end: float | None = None,
        worker: str = "",
        num_bytes: int = 0,
    ) -> None:
        """By default it ends now, and was this worker's."""
        stage = Stage(name=name, worker=worker or self._worker_id, num_bytes=num_bytes)
        stage.start_s, stage.duration_s = start - self._began, (end or time.monotonic()) - start
        self._unsent.append(stage)

    def take(self) -> list[Stage]:
        unsent, self._unsent = self._unsent, []
        return unsent
