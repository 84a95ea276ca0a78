"""Which processes count as frozen."""

import asyncio
import signal
import subprocess

import psutil
import pytest

from pdmesh.errors import RestartError
from pdmesh.runtime import watchdog
from tests.support.processes import eventually, freeze


@pytest.fixture
def start():
    started = []

    def start_process(script):
        started.append(subprocess.Popen(["sh", "-c", script]))
        return started[-1]

    yield start_process
    for process in started:
        process.kill()
        process.wait()


class EnoughChecksError(Exception):
    pass


async def watch(monkeypatch, process, before_check=lambda number: None, num_checks=10):
    """Runs the watcher with no pauses, and calls `before_check` in the place of each."""
    numbers = iter(range(num_checks))

    async def pause(_):
        if (number := next(numbers, None)) is None:
            raise EnoughChecksError
        before_check(number)

    monkeypatch.setattr(asyncio, "sleep", pause)
    await watchdog.watch_process("rank-1", process.pid)


async def test_a_process_that_stays_stopped_is_named_and_killed(start, monkeypatch):
    process = start("exec sleep 999")
    freeze(process.pid)
    with pytest.raises(RestartError, match=f"rank-1 is frozen .* process {process.pid}"):
        await watch(monkeypatch, process)
    assert process.wait() == -signal.SIGKILL


@pytest.mark.parametrize("script", ["exec sleep 999", "while :; do :; done"])
async def test_a_process_that_waits_or_computes_is_not_frozen(start, monkeypatch, script):
    with pytest.raises(EnoughChecksError):
        await watch(monkeypatch, start(script))


async def test_brief_stops_do_not_add_up(start, monkeypatch):
    process = start("exec sleep 999")

    def stop_or_resume(number):
        if number % watchdog.FROZEN_AFTER_CHECKS:
            freeze(process.pid)
        else:
            process.send_signal(signal.SIGCONT)

    with pytest.raises(EnoughChecksError):
        await watch(monkeypatch, process, stop_or_resume)


async def test_a_process_that_runs_between_its_stops_is_not_frozen(start, monkeypatch):
    process = start("while :; do :; done")
    cpu_times = psutil.Process(process.pid).cpu_times

    def run_a_little(_):
        before = cpu_times()
        process.send_signal(signal.SIGCONT)
        eventually(lambda: cpu_times() != before)
        freeze(process.pid)

    with pytest.raises(EnoughChecksError):
        await watch(monkeypatch, process, run_a_little, watchdog.FROZEN_AFTER_CHECKS + 1)
