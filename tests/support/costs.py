"""Measures what some work costs a running mesh in CPU time and memory, over all its processes."""

import contextlib
import resource
import threading
from dataclasses import dataclass

import psutil

from .processes import eventually

MB = 1 << 20
MAX_REFUSAL_CPU_S = 1.5
MAX_KEPT_BYTES = 50 * MB
MEMORY_HEADROOM_BYTES = 1024 * MB
SAMPLE_INTERVAL_S = 0.02


@dataclass
class Cost:
    cpu_s: float = 0.0
    peak_bytes: int = 0
    """The most resident memory that was seen, beyond what the mesh had before."""


class Meter:
    """`root_pid` is a process, such as `pdmesh up`, whose descendants all count."""

    def __init__(self, root_pid):
        self._root = psutil.Process(root_pid)

    def processes(self):
        return [self._root, *self._root.children(recursive=True)]

    def _total(self, measure):
        total = 0
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                total += measure(process)
        return total

    def cpu_s(self):
        """A child that has ended counts once its parent has waited for it."""
        return self._total(lambda process: sum(process.cpu_times()[:4]))

    def memory_bytes(self):
        return self._total(lambda process: process.memory_info().rss)

    def cap_memory(self, headroom_bytes=MEMORY_HEADROOM_BYTES):
        """Makes an allocation fail in any process whose data grows by more than this."""
        for process in self.processes():
            cap = process.memory_info().data + headroom_bytes
            soft, hard = process.rlimit(resource.RLIMIT_DATA)
            if soft == resource.RLIM_INFINITY or cap < soft:
                process.rlimit(resource.RLIMIT_DATA, (cap, hard))

    @contextlib.contextmanager
    def measuring(self):
        """Yields a `Cost`, which is complete once the block has ended."""
        cost = Cost()
        has_ended = threading.Event()
        bytes_before = self.memory_bytes()
        cpu_before_s = self.cpu_s()

        def sample():
            while not has_ended.wait(SAMPLE_INTERVAL_S):
                cost.peak_bytes = max(cost.peak_bytes, self.memory_bytes() - bytes_before)

        sampler = threading.Thread(target=sample)
        sampler.start()
        try:
            yield cost
        finally:
            has_ended.set()
            sampler.join()
            cost.cpu_s = self.cpu_s() - cpu_before_s

    def await_memory_back(self, bytes_before, timeout_s=20):
        eventually(
            lambda: self.memory_bytes() - bytes_before <= MAX_KEPT_BYTES,
            f"the mesh's memory to come back to within {MAX_KEPT_BYTES // MB} MB",
            timeout_s,
        )
