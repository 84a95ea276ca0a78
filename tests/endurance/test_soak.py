"""Long runs: no resource grows with the requests, and overload or a lost worker shows at once."""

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

REQUESTS = 10_000
ROUNDS = 10
MAX_RUNNING = 8
MAX_QUEUED = 8


def footprint(mesh):
    """Returns each role's resident MB, open sockets and threads."""
    found = {}
    for process in mesh.children():
        role = process.cmdline()[3].rpartition(".")[2]
        sockets = len(process.net_connections("all"))
        found[role] = round(process.memory_info().rss / 1e6, 1), sockets, process.num_threads()
    return found


async def send_one(session, url, rng):
    """Abandons a third of the requests: in the queue or the handoff, or after a few tokens."""
    is_abandoned = rng.random() < 1 / 3
    is_early = rng.random() < 0.5
    prompt = tiny.prompt_of(rng.randint(1, 200), rng.random())
    body = {"prompt": prompt, "max_tokens": 200 if is_abandoned else 8, "ignore_eos": True}
    try:
        async with (
            asyncio.timeout(rng.random() * 0.05 if is_abandoned and is_early else 60),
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


async def send_many(url, count, rng):
    async with aiohttp.ClientSession() as session:

        async def client():
            return sum([await send_one(session, url, rng) for _ in range(count // 10)])

        return sum(await asyncio.gather(*(client() for _ in range(10))))


def fill_recent_requests(mesh, rng):
    """Sends requests until `/requests` forgets the first. Until then, the gateway grows."""
    first = f"/requests?id={mesh.request([5], 1).json()['id']}"
    eventually(lambda: mesh.get(first).ok)
    for _ in range(2 * ROUNDS):
        asyncio.run(send_many(mesh.url, REQUESTS // ROUNDS, rng))
        if mesh.get(first).status_code == 404:
            return
    pytest.fail(f"the gateway still remembers its first request after {2 * REQUESTS} others")


@pytest.mark.timeout(1800)
def test_memory_sockets_and_threads_stay_flat_over_many_requests(model):
    rng = random.Random(0)
    readings = []
    abandoned = 0
    with Up(model, workers__max_total_tokens=4096) as mesh:
        fill_recent_requests(mesh, rng)
        for _ in range(ROUNDS):
            abandoned += asyncio.run(send_many(mesh.url, REQUESTS // ROUNDS, rng))
            mesh.await_idle()
            eventually(lambda: mesh.metric("pdmesh_answers_active") == 0)
            time.sleep(0.5)
            readings.append(footprint(mesh))
            print(readings[-1], flush=True)
        assert "Traceback" not in mesh.output
    print(f"{REQUESTS} requests, {abandoned} abandoned")
    for role, (megabytes, sockets, threads) in readings[1].items():
        last_megabytes, last_sockets, last_threads = readings[-1][role]
        assert last_megabytes < megabytes + 4, role
        assert last_sockets <= sockets, role
        assert last_threads <= threads + 2, role  # Thread pools grow as calls happen to overlap.


class Flood:
    """A bare HTTP client, since a library's client would use the cores that are being measured."""

    def __init__(self, url):
        self._port = urlsplit(url).port
        self._idle = []
        options = {"max_tokens": 64, "ignore_eos": True}
        bodies = (json.dumps({"prompt": tiny.prompt_of(64, n), **options}) for n in range(2000))
        head = "POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {}\r\n\r\n"
        self._requests = itertools.cycle([(head.format(len(x)) + x).encode() for x in bodies])

    async def ask(self):
        """Returns a response's status, its latency, and whether it has all its tokens."""
        started = time.monotonic()
        if self._idle:
            reader, writer = self._idle.pop()
        else:
            reader, writer = await asyncio.open_connection("127.0.0.1", self._port)
        writer.write(next(self._requests))
        head = await reader.readuntil(b"\r\n\r\n")
        body = await reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1]))
        self._idle.append((reader, writer))
        return int(head[9:12]), time.monotonic() - started, b'"completion_tokens":64' in body

    async def run(self):
        """Returns the mesh's request rate when full, and the outcomes at ten times that rate."""
        started = time.monotonic()
        finished = []

        async def client():
            while time.monotonic() < started + 10:
                finished.append(await self.ask())

        await asyncio.gather(*(client() for _ in range(MAX_RUNNING + MAX_QUEUED)))
        capacity = sum(is_whole for *_, is_whole in finished) / (time.monotonic() - started)
        rng = random.Random(0)
        due = time.monotonic()
        tasks = []
        for _ in range(int(10 * capacity * 20)):
            due += rng.expovariate(10 * capacity)
            await asyncio.sleep(due - time.monotonic())
            tasks.append(asyncio.create_task(self.ask()))
        outcomes = [await task for task in tasks]
        for _, writer in self._idle:
            writer.close()
        return capacity, outcomes


def test_at_ten_times_capacity_the_admitted_finish_and_the_rest_are_refused_at_once(model):
    limits = {
        "decode__max_running_requests": MAX_RUNNING,
        "gateway__max_queued_requests": MAX_QUEUED,
    }
    with Up(model, **limits) as mesh:
        # With torch loaded, a full collection in this process would count as gateway latency.
        gc.disable()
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
            time.sleep(1 + turn / 8)  # Each turn hits a different moment between two pings.
            pid = mesh.workers()["decode-0"]["pid"]
            started = time.monotonic()
            os.kill(pid, number)
            eventually(lambda: not mesh.is_ready())
            delays.append(time.monotonic() - started)
            if number is signal.SIGSTOP:
                os.kill(pid, signal.SIGCONT)
    print(f"{number.name}: 503 after at most {max(delays):.2f} s")
    assert max(delays) < 2
