"""One seeded schedule.

The bootstrap, both workers' services, their engines, schedulers and handoffs, and the gateway's
routing and failover are the real code. gRPC, the clock and the ranks are simulated.
"""

import asyncio
import contextlib
import dataclasses
import hashlib
import logging
import random
import time
import uuid
from collections import Counter
from types import SimpleNamespace
from unittest import mock

from opentelemetry.trace import INVALID_SPAN
from pdmesh.gateway.admission import Admission
from pdmesh.gateway.metrics import Metrics
from pdmesh.gateway.relay import Relay
from pdmesh.gateway.router import Router
from pdmesh.gateway.timelines import Timeline
from pdmesh.services.bootstrap import service as bootstrap
from pdmesh.services.decode.service import DecodeWorker
from pdmesh.services.prefill.service import PrefillWorker

from pdmesh.config import settings
from pdmesh.engine.limits import Limits
from pdmesh.engine.scheduler import Scheduler
from pdmesh.errors import Code, RequestError, RestartError
from pdmesh.kv.geometry import CacheGroup, Geometry, KvDtype, Layout
from pdmesh.rpc.access import Access
from pdmesh.rpc.options import Heartbeat
from pdmesh.rpc.roster import Roster
from pdmesh.rpc.server import RpcServer
from pdmesh.tasks import together
from pdmesh.v1.decode_pb2 import DecodeGenerateRequest
from pdmesh.v1.worker_pb2 import WORKER_STATE_READY, WorkerInfo
from pdmesh.worker import lanes, receiving, worker
from pdmesh.worker.cache_feed import CacheFeed
from pdmesh.worker.replica import Replica
from tests.simulation.clock import PROCESS, Loop, Process
from tests.simulation.network import Channel, Network, Server
from tests.simulation.rank import VOCAB_SIZE, Rank, undisturbed

CONTEXT = 64
BUSY_S = 3.0
"""Requests and faults begin within this time."""
PATIENCE_S = 300.0
METRICS = Metrics()
SHARD = SimpleNamespace(kernels=SimpleNamespace(name="none", device=SimpleNamespace(type="cpu")))


class Loading:
    """In place of loading a model."""

    async def _load(self, _):
        world, own = self.world, self._settings
        await asyncio.sleep(world.random.random() * 0.3)
        geometry = Geometry(own.page_size, Layout.NHD, KvDtype.FLOAT32, (CacheGroup(1, 1, 8, 8),))
        pages, seats = own.max_total_tokens // own.page_size, own.max_running_requests
        limits = Limits((pages,), own.chunked_prefill_size, seats, 64, 3, 2, own.prefix_cache)
        scheduler = Scheduler(geometry, dataclasses.replace(limits, max_guesses=own.max_guesses))
        self.info.policy.staging_bytes = staging_bytes = world.random.choice([1024, 8192])
        replica = Replica(0, [Rank(world, scheduler)], staging_bytes)
        self.lanes = [
            lanes.Lane(replica, lanes.make_engine(own, scheduler, self.registration.touch, True))
        ]
        self.vocab_size, self._replicas_in_step = VOCAB_SIZE, 1
        self._cache_feed = CacheFeed(scheduler.allocators)
        offer = {"context_length": CONTEXT, "max_running_requests": seats, "transports": ["grpc"]}
        model = {"geometries": [geometry.to_proto()], "fingerprint": {"weights": "the same"}}
        self.info.MergeFrom(WorkerInfo(**offer, **model))


class Prefill(Loading, PrefillWorker):
    pass


class Decode(Loading, DecodeWorker):
    pass


class World:
    def __init__(self, seed):
        self.random = chance = random.Random(seed)
        self.counts, self.digest = Counter(), hashlib.sha256()
        self.network, self.ranks = Network(self), []
        self.processes, self.workers = {}, {}
        # In half of the schedules one worker of each role is spared, and no request may fail.
        self.spared = {"prefill-0", "decode-0", "gateway"} if chance.random() < 0.5 else set()
        counts = {
            role: 2 if self.spared else chance.choice([1, 2]) for role in ("prefill", "decode")
        }
        self.names = [f"{role}-{index}" for role in counts for index in range(counts[role])]
        kinds = "message", "read", "late read", "late message"
        self.odds = {kind: chance.choice([0, 0, 0.02, 0.1]) for kind in kinds}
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
        self.counts[kind] += happens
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
                self.workers[process.name] = self._worker(process.name)
                await self.workers[process.name].run(process.drain)
        except RestartError:
            self.counts["stuck in quarantine"] += 1
        self.outside.spawn(self._restart(process, 0.5))

    def _worker(self, name):
        choice, is_decode = self.random.choice, name.startswith("decode")
        own = {
            "model": "m",
            "bootstrap": "127.0.0.1:1",
            "port": 2 + self.names.index(name),
            "worker_id": name,
            "transport": "grpc",
            "num_threads": 1,
            "page_size": choice([2, 4, 8]),
            "max_total_tokens": choice([CONTEXT, 96, 256]),
            "chunked_prefill_size": choice([5, 16, 64]),
            "max_running_requests": choice([2, 8]),
            "prefix_cache": choice([True, True, False]),
        }
        if is_decode:
            own |= {"transfer_timeout_s": 2, "handoff_timeout_s": 20, "handshake_timeout_s": 3}
            own |= {"speculative_algorithm": choice(["none", "ngram"]), "short_prompt_tokens": 8}
            own |= {"hold_first_token": choice([False, True])}
            if own["speculative_algorithm"] == "none":
                own |= {"overlap_scheduling": choice([False, True])}
            made = Decode(settings.DecodeSettings(**own, kv_staging=choice(["auto", "never"])))
        else:
            made = Prefill(settings.PrefillSettings(**own, hold_timeout_s=choice([1, 5])))
        made.world = self
        return made

    def _kill(self, process):
        process.is_dead, process.is_cut_off = True, False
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
        process, lasts_s = self.processes[chance.choice(victims)], chance.choice([0.2, 1.5, 7])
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
            process.is_frozen, process.is_cut_off = kind == "freeze", kind == "partition"
            self.network.on_change(process)
            await asyncio.sleep(lasts_s)
            process.is_cut_off = False
            process.thaw()
            self.network.on_change(process)

    # Clients.

    async def _gateway(self):
        async def watch_caches():
            while await self.router.changed.wait():
                self.router.changed.clear()
                self.router.watch_caches()

        heartbeat = Heartbeat(self.settings.heartbeat_s, self.settings.heartbeat_timeout_s)
        roster = Roster(
            "127.0.0.1:1", Access(), heartbeat, self.router.on_member, follows_loads=True
        )
        handovers = self.admission.hand_over(self.random.choice([0, 0.3]))
        await together(roster.run(), watch_caches(), handovers)

    async def _ask(self, may_fail):
        chance, answer = self.random, []
        shared = [1, 2, 3, 0] * 5
        prompt = shared[: chance.randrange(21)] + chance.choices(range(4), k=chance.randint(1, 16))
        count, seed = chance.choice([1, 2, 12, CONTEXT - 36]), chance.getrandbits(32)
        request = DecodeGenerateRequest(token_ids=prompt, max_tokens=count, sampling={"seed": seed})
        timeline = Timeline(METRICS, "", 0, "")
        relay = Relay(self.router, self.settings, request, VOCAB_SIZE, INVALID_SPAN, timeline)
        expected = undisturbed(prompt, count, seed)
        try:
            with self.admission.holding(relay):
                async with contextlib.aclosing(relay.tokens()) as replies:
                    async for reply in replies:
                        answer.append(reply.token.id)
                        assert answer == expected[: len(answer)], "a token was changed"
            assert answer == expected, "tokens were lost"
            self.counts["answered"] += 1
        except RequestError as error:
            is_typed = error.code in (Code.UNAVAILABLE, Code.OVERLOADED)
            if not (may_fail and is_typed):
                raise
            self.counts["typed error"] += 1
        finally:
            self.counts.update(timeline.describe()["failovers"])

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
        num_prefills = sum(name.startswith("prefill") for name in self.names)
        for name in self.names:
            if (running := self.workers.get(name)) is None or self.processes[name].is_dead:
                return False
            status, member = (
                running.record().status,
                self.router.members.get(running.info.incarnation),
            )
            held = status.pages_in_use, status.pages_quarantined, status.staging_bytes_in_use
            if any(held) or status.requests_active or status.state != WORKER_STATE_READY:
                return False
            if not (member and member.is_usable) or running.life.drain.is_set():
                return False
            if (
                member.is_decode
                and len(member.agreed & self.router._fleet.prefills.keys()) != num_prefills
            ):
                return False
        return not any(
            seat.sent for member in self.router.members.values() for seat in member.seats
        )

    async def _rest(self):
        while not self._is_at_rest():
            await asyncio.sleep(0.3)

    async def _schedule(self):
        odds, self.odds = self.odds, {}
        for name in ["bootstrap", *self.names]:
            self.start(name)
        gateway = Process("gateway")
        gateway.spawn(self._gateway())
        await self._rest()
        self.odds = odds
        clients = [gateway.spawn(self._client()) for _ in range(self.random.randint(3, 9))]
        await asyncio.gather(*clients, *(self._fault() for _ in range(self.random.randint(0, 5))))
        self.odds = {}
        await self._rest()
        await gateway.spawn(self._ask(may_fail=False))
        await self._rest()
        for rank in self.ranks:
            if not rank.process.is_dead:
                rank.check_pages()
        for running in self.workers.values():
            self.counts["retracted"] += running.record().status.requests_retracted

    async def run(self):
        """An exception in any task or callback fails the schedule."""
        loop, failed = asyncio.get_running_loop(), asyncio.Future()

        def on_error(_, context):
            if not failed.done():
                failed.set_exception(context.get("exception") or RuntimeError(context["message"]))

        loop.set_exception_handler(on_error)
        self.outside = Process("outside")
        self.router = Router(self.settings, "")
        self.admission = Admission(self.router, 1000)
        schedule = asyncio.create_task(self._schedule())
        await asyncio.wait([schedule, failed], timeout=PATIENCE_S, return_when="FIRST_COMPLETED")
        loop.set_exception_handler(lambda *_: None)
        if failed.done():
            failed.result()
        assert schedule.done(), "a request never ended, a page leaked, or a peer stayed banned"
        schedule.result()


def simulate(seed, verbose=False):
    """Raises if an invariant is broken. Returns what happened, as counts and as a digest."""
    world, loop = World(seed), Loop()

    def dial(_, api, address, heartbeat):
        return Channel(world.network, address, heartbeat)

    def stamp(record):
        record.msg = f"{loop.now:8.3f} {PROCESS.get().name}: {record.msg}"
        return True

    logger, handler = logging.getLogger("pdmesh"), logging.StreamHandler()
    handler.addFilter(stamp)
    with contextlib.ExitStack() as stack:
        for target, name, value in [
            (time, "monotonic", loop.time),
            (uuid, "uuid4", lambda: uuid.UUID(int=world.random.getrandbits(128))),
            (worker, "os", SimpleNamespace(getpid=lambda: 1)),  # It would change a record's length.
            (Access, "_dial", dial),
            (Access, "of", lambda *_: Access()),
            (RpcServer, "inside", lambda host, port, *_: Server(world.network, port)),
            (worker, "Shard", lambda *_: SHARD),
            (worker, "check_reachable", lambda *_: None),
            (logger, "handlers", [handler] if verbose else [logging.NullHandler()]),
            (logger, "propagate", False),
            (receiving, "SLICE_BYTES", 1),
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
