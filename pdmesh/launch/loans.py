"""Workers under one `up` compute on each other's cores while those are idle.

They share a file with a byte for each worker, which it sets while it has no step to run.
A borrower's threads look at it between tasks, so the owner has its cores back within one.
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

VARIABLE = "PDMESH_SUPERVISOR_LOAN"


@dataclass(frozen=True)
class Terms:
    """One worker's byte, and its lender's byte and cores."""

    descriptor: int
    own: int
    lender: int
    cpus: str | None
    num_threads: int

    @property
    def environment(self) -> dict[str, str]:
        return {VARIABLE: json.dumps(asdict(self))}


def arrange(workers: Sequence[WorkerSettings]) -> dict[str | None, Terms]:
    """By worker id. Each borrows from the next, so no core has two borrowers."""
    if len(workers) < 2:
        return {}
    with tempfile.TemporaryFile() as file:
        file.truncate(len(workers))
        descriptor = os.dup(file.fileno())  # It stays open for restarts.
    terms = {}
    for own, worker in enumerate(workers):
        lender = workers[index := (own + 1) % len(workers)]
        threads = (lender.num_threads or 1) if worker.borrow_cores else 0
        terms[worker.worker_id] = Terms(descriptor, own, index, lender.cpus, threads)
    return terms


class Loan:
    """A worker's side of its terms."""

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self._is_idle = mmap.mmap(terms.descriptor, 0)
        self._is_idle[terms.own] = False

    @classmethod
    def of(cls, environ: Mapping[str, str]) -> Self | None:
        return cls(Terms(**json.loads(environ[VARIABLE]))) if VARIABLE in environ else None

    @property
    def lenders_byte(self) -> ctypes.c_bool:
        """It keeps the memory mapped."""
        return ctypes.c_bool.from_buffer(self._is_idle, self.terms.lender)

    @property
    def threads_now(self) -> int:
        return self.terms.num_threads if self._is_idle[self.terms.lender] else 0

    @contextmanager
    def lending(self) -> Iterator[None]:
        self._is_idle[self.terms.own] = True
        try:
            yield
        finally:
            self._is_idle[self.terms.own] = False
