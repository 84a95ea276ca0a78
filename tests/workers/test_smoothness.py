"""What keeps a handoff from stalling the running requests, or its own."""

import asyncio
import contextlib

import pytest

from pdmesh.kv.memory import KvMemory
from pdmesh.kv_transfer import pacing
from pdmesh.kv_transfer.connection import PeerConnection
from pdmesh.kv_transfer.transport.base import Link
from tests.support import tiny
from tests.support.in_process import until

PROMPT = tiny.prompt_of(150)
CHUNKS = {"chunked_prefill_size": 96}


@contextlib.asynccontextmanager
async def beside_a_running_request(mesh):
    call = mesh.call(tiny.prompt_of(5, "other"), 2000)
    await call.read()
    await until(lambda: mesh.decode.replica.is_decoding)
    yield
    assert mesh.decode.replica.is_decoding
    call.cancel()


@pytest.fixture
def reads(monkeypatch):
    """Records the size of each read."""
    sizes = []
    read = Link.read
    monkeypatch.setattr(pacing, "MIN_SLICE_BYTES", 1)
    monkeypatch.setattr(
        Link, "read", lambda link, plan: sizes.append(plan[0].num_bytes) or read(link, plan)
    )
    return sizes


@pytest.mark.parametrize(("ours", "theirs"), [(16, 16), (64, 16), (16, 48), (24, 16)])
async def test_a_chunk_is_read_in_slices_only_beside_running_requests(
    pair, model, reference, reads, ours, theirs
):
    both = {"kv_staging": "never", "prefix_cache": False}
    prefill = both | CHUNKS | {"page_size": ours}
    decode = both | {"page_size": theirs}
    async with pair(model, prefill, decode) as mesh:

        async def sizes_read():
            reads.clear()
            (answer,) = await mesh.answers([PROMPT], 4)
            assert [token.id for token in answer] == reference.greedy(PROMPT, 4)
            return list(reads)

        async with beside_a_running_request(mesh):
            sliced = await sizes_read()
        await mesh.at_baseline()
        whole = await sizes_read()
        assert len(whole) == 2 < len(sliced)
        assert sliced[0] == whole[0] * theirs // 96
        assert sum(sliced) == sum(whole)


async def test_a_held_first_token_is_sent_once_its_prompt_has_arrived(
    pair, model, reference, monkeypatch
):
    gate = asyncio.Event()

    async def late(*arguments, fetch=PeerConnection.fetch):
        await gate.wait()
        return await fetch(*arguments)

    async with pair(model, {}, {"hold_first_token": True, "prefix_cache": False}) as mesh:
        async with beside_a_running_request(mesh):
            monkeypatch.setattr(PeerConnection, "fetch", late)
            call = mesh.call(PROMPT, 4)
            first = asyncio.ensure_future(call.read())
            admitted = mesh.decode.scheduler.admitted
            await until(lambda: any(len(s.tokens) == len(PROMPT) + 1 for s in admitted[1:]))
            assert not (await asyncio.wait([first], timeout=0.05))[0]
            gate.set()
            replies = [await first, *[await call.read() for _ in range(3)]]
            assert [reply.token.id for reply in replies] == reference.greedy(PROMPT, 4)
        await mesh.at_baseline()
        gate.clear()
        alone = await mesh.call(PROMPT, 4).read()
        assert alone.token.id == reference.greedy(PROMPT, 1)[0]
        gate.set()


async def test_only_an_idle_worker_faults_pages_in_before_a_read_and_only_once(
    pair, model, reference, monkeypatch
):
    asked = []
    real = KvMemory.prefault
    pages = -(-len(PROMPT) // 16)

    async def late(*arguments, fetch=PeerConnection.fetch):
        await until(lambda: len(asked) >= pages)
        return await fetch(*arguments)

    monkeypatch.setattr(pacing, "PREFAULT_BYTES", 1)
    monkeypatch.setattr(KvMemory, "warm_up", lambda _: None)
    monkeypatch.setattr(KvMemory, "prefault", lambda *call: asked.append(call[1:]) or real(*call))
    async with pair(model, {}, {"page_size": 16, "prefix_cache": False}) as mesh:
        async with beside_a_running_request(mesh):
            await mesh.answers([PROMPT], 4)
            assert asked == [(0, 0, 1)]  # The other request came to an idle worker.
        await mesh.at_baseline()
        monkeypatch.setattr(PeerConnection, "fetch", late)
        for _ in range(2):
            (answer,) = await mesh.answers([PROMPT], 4)
            assert [token.id for token in answer] == reference.greedy(PROMPT, 4)
            assert asked == [(0, page, page + 1) for page in range(pages)]
