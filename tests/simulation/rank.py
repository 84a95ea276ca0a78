"""A rank with no tensors. A token's KV is a hash of all the tokens up to it.

So a step notices any page that isn't its sequence's own, and the next token depends on them all.
"""

import asyncio
import functools

from pdmesh.engine.scheduler.sequence import SequenceState
from pdmesh.engine.scheduler.steps import SequenceOutput
from pdmesh.kv_transfer.transport.base import TransportError
from pdmesh.v1.sampling_pb2 import Token
from pdmesh.v1.transport_pb2 import TransportEndpoint
from tests.simulation.clock import PROCESS, later

VOCAB_SIZE = 4
TOKEN_BYTES = 64
GARBAGE = 0, 0


def next_kv(previous_kv, token):
    return token, hash((previous_kv[1], token))


def sample(kv, seed, withheld_ids):
    token_ids = [token for token in range(VOCAB_SIZE) if token not in withheld_ids]
    return token_ids[(hash((kv[1], seed)) >> 20) % len(token_ids)]


def undisturbed_answer(prompt, count, sampling):
    kv = functools.reduce(next_kv, prompt, GARBAGE)
    answer = []
    for index in range(count):
        withheld_ids = sampling.withheld_token_ids if index < sampling.min_tokens else ()
        answer.append(sample(kv, sampling.seed, withheld_ids))
        kv = next_kv(kv, answer[-1])
    return answer


def rank_call(method):
    """The method is given `done`, which ends its call with a result or an error, at any time."""

    @functools.wraps(method)
    def call(self, *arguments):
        future = asyncio.Future()

        def done(result=None):
            if future.done():
                return
            if isinstance(result, Exception):
                future.set_exception(result)
            else:
                future.set_result(result)

        method(self, done, *arguments)
        return future

    return call


class SimulatedRank:
    """It is a replica's `Executor`, and that replica's only `TransferRank`."""

    is_on_cpu = True

    def __init__(self, world, scheduler):
        self._world = world
        self._scheduler = scheduler
        self._page_size = scheduler.geometry.page_size
        self.process = PROCESS.get()
        self.transfer_ranks = [self]
        self.kv = {}
        """The KV in each slot, which is a page and an offset in it."""
        self.staging = {}
        self._peers = {}
        self._number = len(world.ranks)
        self._last_step_end = 0.0
        self._last_pack_end = 0.0
        self._last_sampled = {}
        world.ranks.append(self)

    def slots(self, pages, start, end):
        """`pages` begins with the one that holds `start`."""
        size = self._page_size
        return [(pages[at // size - start // size], at % size) for at in range(start, end)]

    def check_pages(self):
        scheduler = self._scheduler
        (allocator,) = scheduler.allocators
        sequences = [*scheduler.admitted, *scheduler.sequences_in_step]
        held = {page for sequence in sequences for page in sequence.pages[0]}
        assert len(held) == allocator.in_use, "a page is held by nobody, or by someone unrecorded"
        assert not held & allocator.quarantined_pages, "a page in quarantine has an owner"
        counts = allocator.free, allocator.in_use, allocator.cached, allocator.quarantined
        assert sum(counts) == allocator.total

    # As an executor.

    def execute(self, model_input):
        return [self._step(model_input)]

    @rank_call
    def _step(self, done, model_input):
        now = asyncio.get_running_loop().time()
        duration_s = 0.002 + self._world.random.random() * 0.08
        self._last_step_end = max(now, self._last_step_end) + duration_s
        later(self._last_step_end - now, lambda: done(self._compute(model_input.sequences)))

    def _compute(self, sequences):
        if self.process.is_dead:
            return [SequenceOutput() for _ in sequences]
        self.check_pages()
        outputs = [self._compute_sequence(sequence) for sequence in sequences]
        self._last_sampled = {
            sequence.key: output.tokens for sequence, output in zip(sequences, outputs, strict=True)
        }
        return outputs

    def _compute_sequence(self, sequence):
        span = sequence.span
        slots = self.slots(span.pages[0], 0, span.end)
        kv = GARBAGE
        for slot in slots[: span.start]:
            found = self.kv.get(slot, GARBAGE)
            kv = next_kv(kv, found[0])
            assert found == kv, "a step read KV that isn't its own"
        token_ids = sequence.token_ids
        if not token_ids:
            self._world.counts["overlapped rows"] += 1
            token_ids = [self._last_sampled[sequence.key][0].id]
        first_sampled = span.end - span.num_draft_tokens - 1
        sampled = []
        for position, token in enumerate(token_ids, span.start):
            kv = next_kv(kv, token)
            self.kv[slots[position]] = kv
            is_next_to_sample = sequence.sampling and position == first_sampled + len(sampled)
            if is_next_to_sample and (not sampled or sampled[-1] == token):
                withheld_ids = sequence.sampling.withheld_at(position + 1)
                sampled.append(sample(kv, sequence.sampling.seed, withheld_ids))
        return SequenceOutput([Token(id=token) for token in sampled])

    # As a rank in handoffs.

    @rank_call
    def prefault(self, done, pool, start_page, end_page):
        assert 0 <= start_page < end_page <= self._scheduler.allocators[pool].total
        later(0.001, done)

    @rank_call
    def endpoint(self, done, transport):
        done(TransportEndpoint(transport=transport, metadata=str(self._number).encode()))

    @rank_call
    def warm_up_packing(self, done, plan):
        done()

    def connect(self, connection_id, plan, endpoints, timeout_s):
        self._peers[connection_id] = self._world.ranks[int(endpoints[0].metadata)]
        return self.test_links(connection_id, timeout_s)

    @rank_call
    def test_links(self, done, connection_id, timeout_s):
        later(timeout_s, done, TransportError("the test read took too long"))
        self._read(connection_id, done, lambda source: None)

    @rank_call
    def disconnect(self, done, connection_id):
        self._peers.pop(connection_id, None)
        done()

    @rank_call
    def prepare(self, done, pool_plan, chunk):
        def pack():
            for index, slot in enumerate(self.slots(chunk.source_pages, chunk.start, chunk.end)):
                self.staging[chunk.source_staging + index * TOKEN_BYTES] = self.kv.get(
                    slot, GARBAGE
                )
            done({})

        now = asyncio.get_running_loop().time()  # Packs run in order, as on a real rank's thread.
        duration_s = 1e-4 + self._world.random.random() * 0.01
        self._last_pack_end = max(now, self._last_pack_end) + duration_s
        later(self._last_pack_end - now, pack)

    @rank_call
    def fetch(self, done, connection_id, pool_plan, chunk):
        targets = self.slots(chunk.destination_pages, chunk.start, chunk.end)
        offsets = range(0, len(targets) * TOKEN_BYTES, TOKEN_BYTES)
        pages = set(chunk.destination_pages)
        owner = next((s for s in self._scheduler.admitted if pages <= {*s.pages[0]}), None)

        def land(source):
            if source is None:
                values = [GARBAGE] * len(targets)
            elif pool_plan.staged:
                values = [source.staging.get(chunk.source_staging + at, GARBAGE) for at in offsets]
            else:
                slots = source.slots(chunk.source_pages, chunk.start, chunk.end)
                values = [source.kv.get(slot, GARBAGE) for slot in slots]
            is_quarantined = pages <= self._scheduler.allocators[0].quarantined_pages
            is_awaited = owner and owner.state is SequenceState.RECEIVING
            assert is_quarantined or is_awaited, "a read landed in pages that had been given away"
            self.kv.update(zip(targets, values, strict=True))
            return 1

        self._read(connection_id, done, land)

    def _read(self, connection_id, done, land):
        """A read hangs while the peer is silent, and takes whatever the source then holds."""
        world = self._world
        source = self._peers.get(connection_id)
        if source is None:
            done(TransportError("there is no link"))
            return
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
        later(world.random.uniform(1, 8) if is_late else world.latency_s(*ends), attempt)
