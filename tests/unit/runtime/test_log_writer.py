"""A log that is blocked, full or flooded."""

import logging
import os
import re

import pytest

from pdmesh.telemetry import log_limits, log_writer
from pdmesh.telemetry.log_limits import MAX_LINES, MAX_SAME_LINES, RepeatLimit
from pdmesh.telemetry.log_writer import MAX_QUEUED_BYTES, LogWriter, make_pipe_nonblocking
from tests.support.processes import PATIENCE_S, eventually

LINE_BYTES = 1000


@pytest.fixture
def pipe():
    reading, writing = os.pipe()
    with open(reading) as reader, open(writing, "w"):
        yield reader, writing


@pytest.mark.parametrize("is_blocking", [True, False])
def test_a_blocked_log_keeps_its_newest_lines_and_counts_the_rest(pipe, is_blocking):
    reader, descriptor = pipe
    os.set_blocking(descriptor, is_blocking)
    writer = LogWriter(descriptor)
    num_lines = 3 * MAX_QUEUED_BYTES // LINE_BYTES
    for number in range(num_lines):
        writer.write(f"{number:{LINE_BYTES - 1}}\n")
    writer.drain(0.01)
    kept = []
    num_dropped = 0
    while kept[-1:] != [num_lines - 1]:
        if match := re.match(r"(\d+) lines were dropped", line := reader.readline()):
            num_dropped += int(match[1])
        else:
            kept.append(int(line))
    assert kept == sorted(kept)
    assert len(kept) + num_dropped == num_lines
    assert len(kept) * LINE_BYTES < 1.2 * MAX_QUEUED_BYTES


def test_a_line_to_a_healthy_log_is_out_when_the_write_returns(tmp_path, monkeypatch):
    monkeypatch.setattr(log_writer, "WAIT_ALLOWANCE_S", PATIENCE_S)
    path = tmp_path / "log"
    with path.open("w") as file:
        writer = LogWriter(file.fileno())
        for number in range(1, 50):
            writer.write("line\n")
            assert path.read_text() == "line\n" * number


def test_lines_lost_to_a_full_disk_are_counted_once_there_is_room(tmp_path):
    path = tmp_path / "log"
    with open("/dev/full", "w") as log, path.open("w") as with_room:
        writer = LogWriter(log.fileno())
        for text in ("one\n", "two\nthree\n"):
            writer.write(text)
        writer.drain(PATIENCE_S)
        os.dup2(with_room.fileno(), log.fileno())
        writer.write("four\n")
        writer.drain(PATIENCE_S)
    assert path.read_text() == "3 lines were dropped\nfour\n"


def test_only_this_process_stops_waiting_for_a_full_pipe(pipe):
    _, inherited = pipe
    with open(os.dup(inherited), "wb") as own:
        make_pipe_nonblocking(own.fileno())
        assert not os.get_blocking(own.fileno())
    assert os.get_blocking(inherited)


@pytest.fixture
def limited(caplog):
    limit = RepeatLimit()
    caplog.set_level(logging.INFO)
    caplog.handler.addFilter(limit)
    yield limit
    caplog.handler.removeFilter(limit)


def test_a_repeated_warning_is_counted_and_hides_no_other(limited, caplog, monkeypatch):
    monkeypatch.setattr(log_limits, "PERIOD_S", 0.5)
    monkeypatch.setattr(log_limits, "time", type("Clock", (), {"monotonic": float}))
    for text in ["junk"] * 100 + ["news"]:
        logging.warning("%s", text)
    assert caplog.messages[: MAX_SAME_LINES + 1] == ["junk"] * MAX_SAME_LINES + ["news"]
    summary = f"left out {100 - MAX_SAME_LINES} more lines like this: junk"
    eventually(lambda: summary in caplog.messages)


def test_warnings_that_all_differ_are_limited_too_but_info_is_not(limited, caplog):
    for number in range(2 * MAX_LINES):
        logging.warning("request %d", number)
        logging.info("detail")
    limited.report_all()
    assert sum(message.startswith("request") for message in caplog.messages) == MAX_LINES
    assert caplog.messages.count("detail") == 2 * MAX_LINES
    assert caplog.messages[-1].startswith(f"left out {MAX_LINES} more")
