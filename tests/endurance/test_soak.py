"""Nothing grows with the number of requests, and a flood or a loss is answered at once."""

import asyncio
import gc
import itertools
import json
import os
import random
import re
import signal
import statistics
import time
from urllib.parse import urlsplit

import aiohttp
import pytest
import uvloop

from tests.support import tiny
from tests.support.processes import Up, eventually

REQUESTS, ROUNDS = 10_000, 10
RUNNING, QUEUED = 8, 8


def footprint(mesh):
    """By role: resident MB, open sockets and threads."""
    found = {}
    for process in mesh.children():
        role = process.cmdline()[3].rpartition(".")[2]
        sockets = len(process.net_connections("all"))
        found[role] = round(process.memory_info().rss / 1e6, 1), sockets, process.num_threads()
    return found


async def one(session, url, chance):
    """A third are abandoned: in the queue or the handoff, or after a few tokens."""
    is_abandoned, is_early = chance.random() < 1 / 3, chance.random() < 0.5
    prompt = tiny.prompt_of(chance.randint(1, 200), chance.random())
    body = {"prompt": prompt, "max_tokens": 200 if is_abandoned else 8, "ignore_eos": True}
    try:
        async with (
            asyncio.timeout(chance.random() * 0.05 if is_abandoned and is_early else 60),
            session.post(url + "/v1/completions", json=body | {"stream": True}) as response,
        ):
            assert response.status == 200
            if is_abandoned:
                await response.content.readline()
            else:
                assert (await response.read()).endswith(b"[DONE]\n\n")
    except TimeoutError:
        assert is_abandoned
    return is_abandoned


async def many(url, count, chance):
    async with aiohttp.ClientSession() as session:

        async def client():
            return sum([await one(session, url, chance) for _ in range(count // 10)])

        return sum(await asyncio.gather(*(client() for _ in range(10))))


@pytest.mark.timeout(1800)
def test_memory_sockets_and_threads_stay_flat(model):
    chance, readings, abandoned = random.Random(0), [], 0
    with Up(model, workers__max_total_tokens=4096) as mesh:
        for _ in range(ROUNDS):
            abandoned += asyncio.run(many(mesh.url, REQUESTS // ROUNDS, chance))
            mesh.await_idle()
            eventually(lambda: mesh.metric("pdmesh_answers_active") == 0)
            time.sleep(0.5)
            readings.append(footprint(mesh))
            print(readings[-1], flush=True)
        assert "Traceback" not in mesh.output
    print(f"{REQUESTS} requests, {abandoned} abandoned")
    for role, (megabytes, sockets, threads) in readings[1].items():
        last = readings[-1][role]
        assert last[0] < megabytes + 4, role
        assert last[1] <= sockets, role
        assert last[2] <= threads + 2, role  # Pools of threads fill as calls happen to overlap.


class Flood:
    """A bare HTTP client, since a library's would take the cores that are being measured."""

    def __init__(self, url):
        self._port, self._idle = urlsplit(url).port, []
        options = {"max_tokens": 64, "ignore_eos": True}
        bodies = (json.dumps({"prompt": tiny.prompt_of(64, n), **options}) for n in range(2000))
        head = "POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {}\r\n\r\n"
        self._requests = itertools.cycle([(head.format(len(x)) + x).encode() for x in bodies])

    async def ask(self):
        """Its status, how long that took, and whether it has all its tokens."""
        started = time.monotonic()
        line = (
            self._idle.pop()
            if self._idle
            else await asyncio.open_connection("127.0.0.1", self._port)
        )
        line[1].write(next(self._requests))
        head = await line[0].readuntil(b"\r\n\r\n")
        body = await line[0].readexactly(int(re.search(rb"content-length: (\d+)", head)[1]))
        self._idle.append(line)
        return int(head[9:12]), time.monotonic() - started, b'"completion_tokens":64' in body

    async def run(self):
        """The rate that it serves with every place taken, and the outcomes at ten times that."""
        started, finished = time.monotonic(), []

        async def client():
            while time.monotonic() < started + 10:
                finished.append(await self.ask())

        await asyncio.gather(*(client() for _ in range(RUNNING + QUEUED)))
        capacity = sum(is_whole for *_, is_whole in finished) / (time.monotonic() - started)
        chance, at, tasks = random.Random(0), time.monotonic(), []
        for _ in range(int(10 * capacity * 20)):
            at += chance.expovariate(10 * capacity)
            await asyncio.sleep(at - time.monotonic())
            tasks.append(asyncio.create_task(self.ask()))
        outcomes = [await task for task in tasks]
        for _, writer in self._idle:
            writer.close()
        return capacity, outcomes


def test_at_ten_times_capacity_the_admitted_finish_and_the_rest_are_refused_at_once(model):
    limits = {"decode__max_running_requests": RUNNING, "gateway__max_queued_requests": QUEUED}
    with Up(model, **limits) as mesh:
        gc.disable()  # A full collection here, with torch loaded, would be timed as the gateway's.
        capacity, results = uvloop.run(Flood(mesh.url).run())
        gc.enable()
        mesh.await_idle()
    refusals = sorted(seconds for status, seconds, _ in results if status == 429)
    finished = sum(is_whole for *_, is_whole in results)
    print(
        f"capacity {capacity:.0f}/s; of {len(results)} at ten times that, {finished} finished and "
        f"{len(refusals)} were refused, in ms: median {1e3 * statistics.median(refusals):.1f}, "
        f"p99 {1e3 * refusals[len(refusals) * 99 // 100]:.1f}, longest {1e3 * refusals[-1]:.1f}"
    )
    assert finished + len(refusals) == len(results)
    assert refusals[-1] < 0.05


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["kill", "freeze"])
def test_ready_turns_503_within_two_seconds_of_the_last_workers_loss(model, number):
    delays = []
    with Up(model, "--transport=grpc") as mesh:
        for turn in range(3 if number is signal.SIGKILL else 8):
            eventually(mesh.is_ready)
            time.sleep(1 + turn / 8)  # At another point between two pings each time.
            pid, started = mesh.workers()["decode-0"]["pid"], time.monotonic()
            os.kill(pid, number)
            eventually(lambda: not mesh.is_ready())
            delays.append(time.monotonic() - started)
            if number is signal.SIGSTOP:
                os.kill(pid, signal.SIGCONT)
    print(f"{number.name}: 503 after at most {max(delays):.2f} s")
    assert max(delays) < 2
