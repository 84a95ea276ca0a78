"""Lets the workers under one `up` compute on each other's cores while those are idle.

They share a file with one byte for each worker, which that worker sets while it has no step to
run. A borrower's threads check the byte between tasks, so the owner waits for one task at most.
"""

import ctypes
import json
import mmap
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Self

from pdmesh.config.settings import WorkerSettings

VARIABLE = "PDMESH_SUPERVISOR_CORE_SHARING"


@dataclass(frozen=True)
class SharingTerms:
    """What `up` tells one worker: where the idle flags are, and whose cores it may borrow."""

    descriptor: int
    """The file of idle flags, which the worker inherits."""
    own_index: int
    lender_index: int
    cpus: str | None
    """The lender's CPUs, if it is pinned."""
    num_threads: int
    """The threads that the worker may run on the lender's cores."""

    @property
    def environment(self) -> dict[str, str]:
        return {VARIABLE: json.dumps(asdict(self))}

    def set_vacant(self, is_vacant: bool) -> None:
        """The cores of a worker that has left count as idle, until another takes them."""
        os.pwrite(self.descriptor, bytes([is_vacant]), self.own_index)


def arrange(workers: Sequence[WorkerSettings]) -> dict[str | None, SharingTerms]:
    """Returns the terms by worker id. Each borrows from the next, so no core has two borrowers."""
    if len(workers) < 2:
        return {}
    with tempfile.TemporaryFile() as file:
        file.write(bytes(len(workers)))  # On a full disk, a mapped hole would raise SIGBUS.
        descriptor = os.dup(file.fileno())  # It stays open for workers that are restarted.
    terms = {}
    for index, worker in enumerate(workers):
        lender_index = (index + 1) % len(workers)
        lender = workers[lender_index]
        threads = (lender.num_threads or 1) if worker.borrow_cores else 0
        terms[worker.worker_id] = SharingTerms(
            descriptor, index, lender_index, lender.cpus, threads
        )
    return terms


class CoreSharing:
    """A worker's view of the idle flags."""

    def __init__(self, terms: SharingTerms) -> None:
        self.terms = terms
        self._is_idle = mmap.mmap(terms.descriptor, 0)
        self._is_idle[terms.own_index] = False

    @classmethod
    def of(cls, environ: Mapping[str, str]) -> Self | None:
        return cls(SharingTerms(**json.loads(environ[VARIABLE]))) if VARIABLE in environ else None

    @property
    def lender_idle_flag(self) -> ctypes.c_bool:
        """The flag for native threads to read. The file stays mapped while the flag lives."""
        return ctypes.c_bool.from_buffer(self._is_idle, self.terms.lender_index)

    @property
    def num_borrowed_threads(self) -> int:
        """The threads that may run on the lender's cores at this moment."""
        return self.terms.num_threads if self._is_idle[self.terms.lender_index] else 0

    @contextmanager
    def lending(self) -> Iterator[None]:
        self._is_idle[self.terms.own_index] = True
        try:
            yield
        finally:
            self._is_idle[self.terms.own_index] = False
