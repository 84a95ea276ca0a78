"""Nothing grows with the number of requests, and a flood or a loss is answered at once."""

import asyncio
import gc
import os
import random
import signal
import statistics
import time

import aiohttp
import pytest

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


async def flood(url, rate, seconds):
    """Requests at random times. For each: its status, how long that took, and if it finished."""
    chance = random.Random(0)
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:

        async def ask():
            body = {"prompt": tiny.prompt_of(64, chance.random()), "max_tokens": 64}
            started = time.monotonic()
            async with session.post(url + "/v1/completions", json=body | {"ignore_eos": True}) as r:
                reply = await r.json()
            is_whole = r.status == 200 and reply["usage"]["completion_tokens"] == 64
            return r.status, time.monotonic() - started, is_whole

        if rate is None:  # As many as fit, all the time.

            async def client():
                deadline, results = time.monotonic() + seconds, []
                while time.monotonic() < deadline:
                    results.append(await ask())
                return results

            clients = await asyncio.gather(*(client() for _ in range(RUNNING + QUEUED)))
            return [result for results in clients for result in results]
        at, tasks = time.monotonic(), []
        for _ in range(int(rate * seconds)):
            at += chance.expovariate(rate)
            await asyncio.sleep(at - time.monotonic())
            tasks.append(asyncio.create_task(ask()))
        return await asyncio.gather(*tasks)


def test_at_ten_times_capacity_the_admitted_finish_and_the_rest_are_refused_at_once(model):
    limits = {"decode__max_running_requests": RUNNING, "gateway__max_queued_requests": QUEUED}
    with Up(model, **limits) as mesh:
        started = time.monotonic()
        capacity = len(asyncio.run(flood(mesh.url, None, 10))) / (time.monotonic() - started)
        gc.disable()  # A full collection here, with torch loaded, would be timed as the gateway's.
        results = asyncio.run(flood(mesh.url, 10 * capacity, 20))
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
