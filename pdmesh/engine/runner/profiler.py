"""Records a range of one rank's model steps."""

import contextlib
import itertools
import logging
from collections.abc import Iterator
from pathlib import Path

import torch

from pdmesh.config.settings import WorkerSettings
from pdmesh.config.values import parse_steps
from pdmesh.errors import StartupError

log = logging.getLogger(__name__)


class Profiler:
    def __init__(self, settings: WorkerSettings, rank: int, device: torch.device) -> None:
        self._steps = parse_steps(str(settings.profile_steps))
        self._is_nsys = settings.profiler == "nsys"
        self._path = Path(settings.profile_dir, f"{settings.worker_id}.rank-{rank}.json")
        self._step_numbers = itertools.count()
        self._recording = contextlib.ExitStack()
        if self._is_nsys and device.type != "cuda":
            raise StartupError("--profiler nsys marks its steps through CUDA; on a CPU use torch")
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise StartupError(
                f"can't make --profile-dir {self._path.parent}: {error.strerror}"
            ) from None

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        """Wraps every step. It records and marks those that `profile_steps` names."""
        number = next(self._step_numbers)
        if number not in self._steps:
            yield
            return
        if number == self._steps[0]:
            recorder = torch.cuda.profiler.profile() if self._is_nsys else self._torch_profile()
            self._recording.enter_context(recorder)
        mark = torch.cuda.nvtx.range if self._is_nsys else torch.profiler.record_function
        with mark(f"step {number}"):
            yield
        if number == self._steps[-1]:
            self._recording.close()

    @contextlib.contextmanager
    def _torch_profile(self) -> Iterator[None]:
        """Records Python's stacks too, since the native kernels are not torch's operations."""
        with torch.profiler.profile(with_stack=True) as profile:
            yield
        profile.export_chrome_trace(str(self._path))
        if self._path.exists():
            log.info("wrote %s", self._path)
        else:  # torch raises no error for this.
            log.error("can't write %s; is its disk full?", self._path)
