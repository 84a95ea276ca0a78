"""One seeded schedule.

The bootstrap, the workers with their roles, schedulers and handoffs, and the gateway's routing and
failover are the real code. gRPC, the clock and the engine's ranks are simulated.
"""

import asyncio
import contextlib
import hashlib
import logging
import os
import random
import time
import uuid
from collections import Counter
from functools import partial
from types import SimpleNamespace
from unittest import mock

from pdmesh.gateway.streaming import shared_prompt
from pdmesh.services.bootstrap import service as bootstrap

from pdmesh.config import settings
from pdmesh.errors import Code, RequestError, RestartError
from pdmesh.kv_transfer import pacing
from pdmesh.rpc.credentials import ClusterCredentials
from pdmesh.rpc.options import DEFAULT_HEARTBEAT
from pdmesh.rpc.server import RpcServer
from pdmesh.tasks import together
from pdmesh.v1.decode_pb2 import DecodeGenerateRequest
from pdmesh.v1.worker_pb2 import ROLE_PREFILL, WORKER_STATE_READY
from pdmesh.worker import node, server
from pdmesh.worker.role import load_role
from tests.simulation.clock import PROCESS, Loop, Process
from tests.simulation.engine import CONTEXT_LENGTH, SimulatedEngine
from tests.simulation.gateway import Gateway
from tests.simulation.network import Channel, Network, Server
from tests.simulation.rank import VOCAB_SIZE, undisturbed_answer

BUSY_S = 3.0
"""Requests and faults begin within this time."""
PATIENCE_S = 300.0


class World:
    def __init__(self, seed):
        self.random = chance = random.Random(seed)
        self.counts = Counter()
        self.digest = hashlib.sha256()
        self.network = Network(self)
        self.ranks = []
        self.processes = {}
        self.workers = {}
        # In half of the schedules one worker of each role is spared, and no request may fail.
        self.spared = {"prefill-0", "decode-0", "gateway"} if chance.random() < 0.5 else set()
        counts = {
            role: 2 if self.spared else chance.choice([1, 2]) for role in ("prefill", "decode")
        }
        self.names = [f"{role}-{index}" for role in counts for index in range(counts[role])]
        kinds = "message", "read", "late read", "late message"
        self.odds = {kind: chance.choice([0, 0, 0.02, 0.1]) for kind in kinds}
        self.switches = chance.choice([0, 1, 3])
        self.settings = settings.GatewaySettings(
            model="m",
            local_prefill=chance.choice(["never", "never", "fallback", "auto"]),
            routing_policy=chance.choice(["cache_aware", "round_robin"]),
            max_retries=100 if self.spared else 3,
        )

    def record(self, *event):
        self.digest.update(repr((round(time.monotonic(), 6), event)).encode())

    def happens(self, kind, *processes):
        is_spared = all(process.name in self.spared for process in processes)
        happens = not is_spared and self.random.random() < self.odds.get(kind, 0)
        if happens:
            self.counts[kind] += 1
        return happens

    def latency_s(self, *processes):
        is_late = self.happens("late message", *processes)
        return self.random.random() * (0.9 if is_late else 0.005)

    # Processes.

    def start(self, name):
        process = self.processes[name] = Process(name)
        process.drain = asyncio.Event()
        process.spawn(self._live(process))

    async def _live(self, process):
        """As under `up`: whatever exits is started again."""
        try:
            if process.name == "bootstrap":
                await bootstrap.serve(settings.BootstrapSettings(port=1, lease_s=4), process.drain)
            else:
                self.workers[process.name] = self._make_worker(process.name, process.drain)
                await self.workers[process.name].run()
        except RestartError:
            self.counts["stuck in quarantine"] += 1
        self.outside.spawn(self._restart(process, 0.5))

    def _make_worker(self, name, drain):
        choice = self.random.choice
        role = name.partition("-")[0]
        own = {
            "model": "m",
            "bootstrap": "127.0.0.1:1",
            "port": 2 + self.names.index(name),
            "worker_id": name,
            "transport": "grpc",
            "num_threads": 1,
            "page_size": choice([2, 4, 8]),
            "max_total_tokens": choice([CONTEXT_LENGTH, 96, 256]),
            "chunked_prefill_size": choice([5, 16, 64]),
            "max_running_requests": choice([2, 8]),
            "prefix_cache": choice([True, True, False]),
        }
        if role == "decode":
            own |= {"transfer_timeout_s": 2, "handoff_timeout_s": 20, "handshake_timeout_s": 3}
            own |= {"speculative_algorithm": choice(["none", "ngram"]), "short_prompt_tokens": 8}
            own |= {"hold_first_token": choice([False, True])}
            if own["speculative_algorithm"] == "none":
                own |= {"overlap_scheduling": choice([False, True])}
            chosen = settings.DecodeSettings(**own, kv_staging=choice(["auto", "never"]))
        else:
            chosen = settings.PrefillSettings(**own, hold_timeout_s=choice([1, 5]))
        staging_bytes = choice([1024, 8192])  # No setting is small enough to make chunks wait.
        make_engine = partial(SimulatedEngine, self, staging_bytes)
        worker = server.Worker(chosen, load_role(role), make_engine, drain)
        worker.info.policy.staging_bytes = staging_bytes
        return worker

    def _kill(self, process):
        process.is_dead = True
        process.is_cut_off = False
        process.thaw()
        self.network.on_change(process)
        for task in list(process.tasks):
            task.cancel()

    async def _restart(self, process, pause_s):
        if not process.is_dead:
            self._kill(process)
            await asyncio.sleep(pause_s)
            self.start(process.name)

    async def _fault(self):
        chance = self.random
        await asyncio.sleep(chance.random() * BUSY_S)
        victims = [name for name in [*self.names, "bootstrap"] if name not in self.spared]
        process = self.processes[chance.choice(victims)]
        lasts_s = chance.choice([0.2, 1.5, 7])
        kind = chance.choice(["kill", "drain", "freeze", "partition", "reset"])
        if process.is_dead or process.is_silent:
            return
        self.counts[kind] += 1
        self.record(kind, process.name)
        if kind == "kill":
            await self._restart(process, lasts_s)
        elif kind == "drain":
            process.drain.set()
        elif kind == "reset":
            for call in list(self.network.calls):
                if process in (call.client, call.server) and chance.random() < 0.7:
                    call.reset()
        else:
            process.is_frozen = kind == "freeze"
            process.is_cut_off = kind == "partition"
            self.network.on_change(process)
            await asyncio.sleep(lasts_s)
            process.is_cut_off = False
            process.thaw()
            self.network.on_change(process)

    async def _switch(self):
        """An operator switches a worker. A spared one stays, so that each role always has one."""
        await asyncio.sleep(self.random.random() * BUSY_S)
        name = self.random.choice([name for name in self.names if name not in self.spared])
        if await self.gateway.switch(name):
            self.counts["switch"] += 1
            self.record("switch", name)

    # Clients.

    async def _ask(self, may_fail):
        """Sends a request, which may have several choices."""
        chance = self.random
        shared = [1, 2, 3, 0] * 5
        tokens = shared[: chance.randrange(21)] + chance.choices(range(4), k=chance.randint(1, 16))
        prompt = shared_prompt.SharedPrompt(tokens)
        request = {
            "max_tokens": chance.choice([1, 2, 12, CONTEXT_LENGTH - 36]),
            "priority": chance.choice([0, 0, -1, 1]),
            "tenant": chance.choice("aab"),
        }
        sampling = {"min_tokens": chance.choice([0, 0, 1, 7, 20]), "withheld_token_ids": [1]}
        choices = [
            DecodeGenerateRequest(**request, sampling=sampling | {"seed": chance.getrandbits(32)})
            for _ in range(chance.choice([1, 1, 1, 3]))
        ]
        await together(*(self._answer(choice, prompt, may_fail) for choice in choices))

    async def _answer(self, request, prompt, may_fail):
        answer = []
        expected = undisturbed_answer(prompt.token_ids, request.max_tokens, request.sampling)

        def on_token(token_id):
            answer.append(token_id)
            assert answer == expected[: len(answer)], "a token was changed"

        try:
            await self.gateway.generate(request, prompt, on_token)
            assert answer == expected, "tokens were lost"
            self.counts["answered"] += 1
        except RequestError as error:
            is_typed = error.code in (Code.UNAVAILABLE, Code.OVERLOADED)
            if not (may_fail and is_typed):
                raise
            self.counts["typed error"] += 1

    async def _client(self):
        await asyncio.sleep(self.random.random() * BUSY_S)
        stays_s = self.random.random() * 0.6 if self.random.random() < 0.25 else None
        try:
            async with asyncio.timeout(stays_s):
                await self._ask(may_fail=not self.spared)
        except TimeoutError:
            self.counts["abandoned"] += 1

    # The schedule.

    def _is_at_rest(self):
        """Every pair is in use, and every pool is at its baseline."""
        num_prefills = sum(worker.info.role == ROLE_PREFILL for worker in self.workers.values())
        for name in self.names:
            if (worker := self.workers.get(name)) is None or self.processes[name].is_dead:
                return False
            status = worker.status.load()
            held = status.pages_in_use, status.pages_quarantined, status.staging_bytes_in_use
            if any(held) or status.requests_active or status.state != WORKER_STATE_READY:
                return False
            if worker.lifecycle.drain_requested.is_set() or self.processes[name].drain.is_set():
                return False
            if not self.gateway.routes_to(worker.info.incarnation, num_prefills):
                return False
        return self.gateway.is_idle

    async def _rest(self):
        while not self._is_at_rest():
            await asyncio.sleep(0.3)

    async def _restore_lost_roles(self):
        """A killed worker comes back with its first role, which may leave the other with none."""
        if len({worker.info.role for worker in self.workers.values()}) == 1:
            while self.processes["bootstrap"].is_dead:  # Requests don't need it, but changes do.
                await asyncio.sleep(0.3)
            assert await self.gateway.switch(self.names[0]), "a mesh at rest refused a switch"
            await self._rest()

    async def _schedule(self):
        odds = self.odds
        self.odds = {}
        for name in ["bootstrap", *self.names]:
            self.start(name)
        gateway = Process("gateway")
        gateway.spawn(self.gateway.run("127.0.0.1:1", self.random.choice([0, 0.3])))
        await self._rest()
        self.odds = odds
        clients = [gateway.spawn(self._client()) for _ in range(self.random.randint(3, 9))]
        faults = [self._fault() for _ in range(self.random.randint(0, 5))]
        switches = [gateway.spawn(self._switch()) for _ in range(self.switches)]
        await asyncio.gather(*clients, *faults, *switches)
        self.odds = {}
        await self._rest()
        await gateway.spawn(self._restore_lost_roles())
        await gateway.spawn(self._ask(may_fail=False))
        await self._rest()
        for rank in self.ranks:
            if not rank.process.is_dead:
                rank.check_pages()
        for worker in self.workers.values():
            self.counts["retracted"] += worker.status.load().requests_retracted

    async def run(self):
        """An exception in any task or callback fails the schedule."""
        loop = asyncio.get_running_loop()
        failed = asyncio.Future()

        def on_error(_, context):
            if not failed.done():
                failed.set_exception(context.get("exception") or RuntimeError(context["message"]))

        loop.set_exception_handler(on_error)
        self.outside = Process("outside")
        self.gateway = Gateway(self.settings, VOCAB_SIZE, self.counts)
        schedule = asyncio.create_task(self._schedule())
        await asyncio.wait([schedule, failed], timeout=PATIENCE_S, return_when="FIRST_COMPLETED")
        loop.set_exception_handler(lambda *_: None)
        if failed.done():
            failed.result()
        assert schedule.done(), "a request never ended, a page leaked, or a peer stayed banned"
        schedule.result()


def simulate(seed, verbose=False):
    """Raises if an invariant is broken. Returns what happened, as counts and as a digest."""
    world = World(seed)
    loop = Loop()

    def open_channel(_, address, heartbeat=DEFAULT_HEARTBEAT):
        return Channel(world.network, address, heartbeat)

    def stamp(record):
        record.msg = f"{loop.now:8.3f} {PROCESS.get().name}: {record.msg}"
        return True

    logger = logging.getLogger("pdmesh")
    handler = logging.StreamHandler()
    handler.addFilter(stamp)
    with contextlib.ExitStack() as stack:
        for target, name, value in [
            (time, "monotonic", loop.time),
            (uuid, "uuid4", lambda: uuid.UUID(int=world.random.getrandbits(128))),
            (os, "getpid", lambda: 1),  # It would change a record's length.
            (ClusterCredentials, "channel", open_channel),
            (ClusterCredentials, "of", lambda *_: ClusterCredentials()),
            (RpcServer, "for_cluster", lambda host, port, *_: Server(world.network, port)),
            (node, "check_reachable", lambda *_: None),
            (logger, "handlers", [handler] if verbose else [logging.NullHandler()]),
            (logger, "propagate", False),
            (pacing, "MIN_SLICE_BYTES", 1),
            (shared_prompt, "MIN_SHARED_TOKENS", 1),
        ]:
            stack.enter_context(mock.patch.object(target, name, value))
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.DEBUG if verbose else logging.CRITICAL)
        try:
            loop.run_until_complete(world.run())
            return SimpleNamespace(counts=world.counts.copy(), digest=world.digest.hexdigest())
        finally:
            logger.setLevel(logging.CRITICAL)
            loop.run_until_complete(_tear_down(world))
            loop.close()


async def _tear_down(world):
    world.start = lambda _: None
    for process in world.processes.values():
        process.is_dead = True
        process.thaw()
    while tasks := asyncio.all_tasks() - {asyncio.current_task()}:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks, timeout=1)
