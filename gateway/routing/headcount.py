"""How many workers of each role a model should have, so that a lost one can be missed."""

from collections.abc import Iterable

from .workers import WorkerState


class Headcount:
    """It follows the changes that are made on purpose, through whichever gateway or launcher."""

    def __init__(self, prefill: int, decode: int) -> None:
        self.by_role = {"prefill": prefill, "decode": decode}

    def on_drain(self, worker: WorkerState) -> None:
        self.by_role[worker.role] = max(0, self.by_role[worker.role] - 1)

    def include(self, workers: Iterable[WorkerState]) -> None:
        """Raises each count to the usable workers. Two incarnations with one id count once."""
        usable = {(worker.role, worker.id) for worker in workers if worker.is_usable}
        roles = [role for role, _ in usable]
        for role, count in self.by_role.items():
            self.by_role[role] = max(count, roles.count(role))
