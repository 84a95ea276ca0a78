"""Runs stages one after another, so that a slow or failing one leaves the others their time."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

INTERRUPT_GRACE_S = 4
"""After SIGINT, pytest has this long to list the failures so far."""
MAX_DETAIL_LINES = 8
LAST_LINES = 3

Status = Literal["ok", "failed", "out of time", "not run"]


@dataclass(frozen=True)
class Stage:
    name: str
    command: list[str]
    budget_s: float
    """The stages before it must leave it this much time."""
    needs: tuple[str, ...] = ()


@dataclass(frozen=True)
class StageResult:
    name: str
    status: Status
    duration_s: float = 0.0
    details: list[str] = field(default_factory=list)
    """Why the stage didn't pass, or else the last line that it printed."""


@dataclass(frozen=True)
class StageRunner:
    folder: Path
    environ: dict[str, str]
    log_path: Path

    def run_all(self, stages: Sequence[Stage], time_limit_s: float) -> Iterator[StageResult]:
        """A stage may take all of the time that the budgets of the later stages leave."""
        deadline = time.monotonic() + time_limit_s
        passed = set()
        for index, stage in enumerate(stages):
            if missing := [name for name in stage.needs if name not in passed]:
                yield StageResult(stage.name, "not run", details=[f"it needs {missing[0]}"])
                continue
            reserved_s = sum(later.budget_s for later in stages[index + 1 :])
            result = self._run(stage, deadline - reserved_s - time.monotonic())
            if result.status == "ok":
                passed.add(stage.name)
            yield result

    def _run(self, stage: Stage, timeout_s: float) -> StageResult:
        started = time.monotonic()
        status: Status
        with self.log_path.open("ab", buffering=0) as log:
            log.write(f"\n===== {stage.name} =====\n".encode())
            offset = log.tell()
            process = subprocess.Popen(
                stage.command,
                cwd=self.folder,
                env=self.environ,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=0,
            )
            try:
                status = "failed" if process.wait(timeout_s) else "ok"
            except subprocess.TimeoutExpired:
                status = "out of time"
            finally:
                _end_group(process)
        output = self.log_path.read_bytes()[offset:].decode(errors="replace")
        details = _details(output, status)
        if status == "failed" and process.returncode < 0:
            details.append(f"it died of {signal.Signals(-process.returncode).name}")
        return StageResult(stage.name, status, time.monotonic() - started, details)


def _end_group(process: subprocess.Popen[bytes]) -> None:
    """Ends the stage and what it has started, which would keep the next stage from the GPU."""
    with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
        os.killpg(process.pid, signal.SIGINT)
        process.wait(INTERRUPT_GRACE_S)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _details(output: str, status: Status) -> list[str]:
    lines = [line for line in output.splitlines() if line.strip()]
    if status == "ok":
        return lines[-1:]
    # Both pytest and `pdmesh doctor` begin a line with these words for each failure.
    failures = [line for line in lines[:-1] if line.startswith(("FAIL", "ERROR "))]
    return failures[:MAX_DETAIL_LINES] + lines[-1:] if failures else lines[-LAST_LINES:]
