"""A rank with no tensors. A token's KV is a hash of all the tokens up to it.

So a step notices any page that isn't its sequence's own, and the next token depends on them all.
"""

import asyncio

from pdmesh.engine.sequence import State
from pdmesh.engine.steps import Outcome
from pdmesh.transport.base import TransportError
from pdmesh.v1.sampling_pb2 import Token
from pdmesh.v1.transport_pb2 import TransportEndpoint
from tests.simulation.clock import PROCESS, later

VOCAB_SIZE = 4
TOKEN_BYTES = 64
GARBAGE = 0, 0


def extend(before, token):
    return token, hash((before[1], token))


def draw(kv, seed):
    return (hash((kv[1], seed)) >> 20) % VOCAB_SIZE


def undisturbed(prompt, count, seed):
    kv, answer = GARBAGE, []
    for token in prompt:
        kv = extend(kv, token)
    for _ in range(count):
        answer.append(draw(kv, seed))
        kv = extend(kv, answer[-1])
    return answer


class Rank:
    def __init__(self, world, scheduler):
        self._world, self._scheduler, self.process = world, scheduler, PROCESS.get()
        self._size = scheduler.geometry.page_size
        self.pool, self.staging, self._peers = {}, {}, {}
        self._number, self._packed_at = len(world.ranks), 0.0
        self._stepped_at, self._drawn = 0.0, {}
        world.ranks.append(self)

    def call(self, method, *arguments):
        future = asyncio.Future()

        def done(result=None):
            if not future.done():
                is_error = isinstance(result, Exception)
                (future.set_exception if is_error else future.set_result)(result)

        getattr(self, method.removeprefix("mover."))(done, *arguments)
        return future

    def places(self, pages, start, end):
        """`pages` begins with the one that holds `start`."""
        size = self._size
        return [(pages[at // size - start // size], at % size) for at in range(start, end)]

    def step(self, done, batch):
        now = asyncio.get_running_loop().time()
        self._stepped_at = max(now, self._stepped_at) + 0.002 + self._world.random.random() * 0.08
        later(self._stepped_at - now, lambda: done(self._compute(batch)))

    def _compute(self, batch):
        if not self.process.is_dead:
            self.check_pages()
        outcomes = [self._outcome(entry) for entry in batch.entries]
        self._drawn = {e.key: own.tokens for e, own in zip(batch.entries, outcomes, strict=True)}
        return outcomes

    def _outcome(self, entry):
        span, kv, tokens = entry.span, GARBAGE, []
        if self.process.is_dead:
            return Outcome()
        places = self.places(span.pages[0], 0, span.end)
        for place in places[: span.start]:
            found = self.pool.get(place, GARBAGE)
            kv = extend(kv, found[0])
            assert found == kv, "a step read KV that isn't its own"
        self._world.counts["overlapped rows"] += not entry.token_ids
        for at, token in enumerate(entry.token_ids or [self._drawn[entry.key][0].id], span.start):
            self.pool[places[at]] = kv = extend(kv, token)
            is_drawn = entry.sampling and at == span.end - span.num_guesses - 1 + len(tokens)
            if is_drawn and (not tokens or tokens[-1] == token):
                tokens.append(draw(kv, entry.sampling.seed))
        return Outcome([Token(id=id_) for id_ in tokens])

    def check_pages(self):
        scheduler, (pages,) = self._scheduler, self._scheduler.allocators
        held = {page for s in [*scheduler.admitted, *scheduler._in_step] for page in s.pages[0]}
        assert len(held) == pages.in_use, "a page is held by nobody, or by someone unrecorded"
        assert not held & pages._quarantined, "a page in quarantine has an owner"
        assert pages.free + pages.in_use + pages.cached + pages.quarantined == pages.total

    def prefault(self, done, pool, start, stop):
        assert 0 <= start < stop <= self._scheduler.allocators[pool].total
        later(0.001, done)

    def endpoint(self, done, name):
        done(TransportEndpoint(transport=name, metadata=str(self._number).encode()))

    def connect(self, done, key, plan, endpoints, timeout_s):
        self._peers[key] = self._world.ranks[int(endpoints[0].metadata)]
        self.test(done, key, timeout_s)

    def test(self, done, key, timeout_s):
        later(timeout_s, done, TransportError("the test read took too long"))
        self._read(key, done, lambda source: None)

    def disconnect(self, done, key):
        self._peers.pop(key, None)

    def prepare(self, done, leg, piece):
        def pack():
            for at, place in enumerate(self.places(piece.source_pages, piece.start, piece.end)):
                self.staging[piece.source_staging + at * TOKEN_BYTES] = self.pool.get(
                    place, GARBAGE
                )
            done({})

        now = asyncio.get_running_loop().time()  # Packs run in order, as on a real rank's thread.
        self._packed_at = max(now, self._packed_at) + 1e-4 + self._world.random.random() * 0.01
        later(self._packed_at - now, pack)

    def fetch(self, done, key, leg, piece):
        targets = self.places(piece.destination_pages, piece.start, piece.end)
        offsets = range(0, len(targets) * TOKEN_BYTES, TOKEN_BYTES)
        pages = set(piece.destination_pages)
        owner = next((s for s in self._scheduler.admitted if pages <= {*s.pages[0]}), None)

        def land(source):
            if source is None:
                values = [GARBAGE] * len(targets)
            elif leg.staged:
                values = [source.staging.get(piece.source_staging + at, GARBAGE) for at in offsets]
            else:
                places = source.places(piece.source_pages, piece.start, piece.end)
                values = [source.pool.get(place, GARBAGE) for place in places]
            is_withheld = pages <= self._scheduler.allocators[0]._quarantined
            is_awaited = owner and owner.state is State.RECEIVING
            assert is_withheld or is_awaited, "a read landed in pages that had been given away"
            self.pool.update(zip(targets, values, strict=True))
            return 1

        self._read(key, done, land)

    def _read(self, key, done, land):
        """It hangs while the peer is silent, and takes whatever the source then holds."""
        world, source = self._world, self._peers.get(key)
        if source is None:
            return done(TransportError("there is no link"))
        ends = self.process, source.process

        def attempt():
            if self.process.is_dead:
                done(TransportError("this process has gone"))
            elif self.process.is_cut_off or source.process.is_silent:
                later(0.2, attempt)
            elif source.process.is_dead or world.happens("read", *ends):
                land(None)
                done(TransportError("the read failed"))
            else:
                done(land(source))

        is_late = world.happens("late read", *ends)
        return later(world.random.uniform(1, 8) if is_late else world.latency_s(*ends), attempt)
