"""Measures one client's latency while another sends the costliest requests that it may."""

import asyncio
import itertools
import multiprocessing
import socket
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from urllib.parse import urlsplit

import numpy as np
import orjson
import requests
from results import ROOT, Table
from tables import number, table

from pdmesh.bench.load import LoadGenerator

sys.path.append(str(ROOT))
from tests.support import costly_bodies, costly_grammars

PROMPT_TOKENS = 256
ANSWER_TOKENS = 200
SETTLE_S = 0.5
NUM_LARGE_TEXTS = 24
NUM_UPLOADS = 32
UPLOAD_BYTES = 8 << 20
STALL_S = 2.0
QUIET = "nothing"


class Sender:
    """Each of its methods sends one kind of costly request, and waits for the end of it."""

    def __init__(self, url: str, key: str) -> None:
        self._url = url
        self._key = key
        self._counts = itertools.count(10_000)

    def _post(self, path: str, data: bytes) -> None:
        headers = {"Authorization": f"Bearer {self._key}", "Content-Type": "application/json"}
        with suppress(requests.ConnectionError):  # A refusal may come before the body has left.
            requests.post(self._url + path, data, headers=headers)

    def ref_chain(self) -> None:
        self._post(costly_bodies.CHAT, _encoded(costly_grammars.ref_chain_body))

    def nested_repeat(self) -> None:
        body = costly_grammars.nested_repeat_body(next(self._counts))
        self._post(costly_bodies.CHAT, orjson.dumps(body))

    def long_repeat(self) -> None:
        self._post(costly_bodies.CHAT, _encoded(costly_grammars.long_repeat_body))

    def digits(self) -> None:
        self._post(costly_bodies.COMPLETIONS, _encoded(costly_bodies.prompt_of_digits))

    def large_texts(self) -> None:
        data = _encoded(costly_bodies.large_text)
        with ThreadPoolExecutor(NUM_LARGE_TEXTS) as pool:
            for _ in range(NUM_LARGE_TEXTS):
                pool.submit(self._post, costly_bodies.COMPLETIONS, data)

    def large_tool(self) -> None:
        self._post(costly_bodies.CHAT, _encoded(costly_bodies.chat_with_a_large_tool))

    def stalled_uploads(self) -> None:
        address = urlsplit(self._url)
        head = (
            f"POST {costly_bodies.COMPLETIONS} HTTP/1.1\r\nHost: {address.netloc}\r\n"
            f"Authorization: Bearer {self._key}\r\nContent-Length: {UPLOAD_BYTES}\r\n\r\n"
        )
        data = head.encode() + b" " * (UPLOAD_BYTES - 1)
        with ExitStack() as stack:
            for _ in range(NUM_UPLOADS):
                upload = socket.create_connection((address.hostname, address.port))
                with suppress(ConnectionError):
                    stack.enter_context(upload).sendall(data)
            time.sleep(STALL_S)

    def echo(self) -> None:
        self._post(costly_bodies.COMPLETIONS, _encoded(costly_bodies.echoed_prompt))

    def token_ids(self) -> None:
        self._post(costly_bodies.COMPLETIONS, _encoded(costly_bodies.prompt_of_token_ids))


@cache
def _encoded(make_body: Callable[[], object]) -> bytes:
    return orjson.dumps(make_body())


KINDS: dict[str, Callable[[Sender], None]] = {
    "a chain of 3,000 `$ref`s": Sender.ref_chain,
    "`^(a{10000}){10000}$`": Sender.nested_repeat,
    "`^a{100000}$` with `n=48`": Sender.long_repeat,
    "a text of 5.2 MB": Sender.digits,
    "24 texts of 660 KB at once": Sender.large_texts,
    "a tool of 8 MB": Sender.large_tool,
    "32 stalled uploads of 8 MiB": Sender.stalled_uploads,
    "131,072 token ids": Sender.token_ids,
    "`echo` of 4,000 tokens, 20 logprobs, `n=10`": Sender.echo,
}


def _send_for_ever(url: str, key: str, kind: str) -> None:
    sender = Sender(url, key)
    while True:
        KINDS[kind](sender)


@contextmanager
def _sending(url: str, key: str, kind: str) -> Iterator[None]:
    """The sender has a process of its own, so that it can't hold up the client that measures."""
    if kind == QUIET:
        yield
        return
    process = multiprocessing.get_context("fork").Process(
        target=_send_for_ever, args=(url, key, kind)
    )
    process.start()
    try:
        yield
        if not process.is_alive():
            raise SystemExit(f"the client that sends {kind} has failed")
    finally:
        process.kill()
        process.join()


async def compare(url: str, other_key: str, load: LoadGenerator, runs: int) -> Table:
    """The kinds take turns, so that a slow spell of the machine falls on them all."""
    kinds = [QUIET, *KINDS]
    ttfts_ms: dict[str, list[float]] = {kind: [] for kind in kinds}
    itls_ms: dict[str, list[float]] = {kind: [] for kind in kinds}
    for _, kind in itertools.product(range(runs), kinds):
        with _sending(url, other_key, kind):
            await asyncio.sleep(SETTLE_S)
            timing = await load.request(PROMPT_TOKENS, ANSWER_TOKENS)
        ttfts_ms[kind].append(1e3 * timing.ttft_s)
        itls_ms[kind] += [1e3 * itl_s for itl_s in timing.itls_s]
    ttft_ms = {kind: statistics.median(ttfts_ms[kind]) for kind in kinds}
    itl_ms = {kind: float(np.percentile(itls_ms[kind], 99)) for kind in kinds}
    rows = [
        [
            kind,
            number(ttft_ms[kind]),
            number(ttft_ms[kind] / ttft_ms[QUIET], digits=2),
            number(itl_ms[kind], digits=1),
            number(itl_ms[kind] / itl_ms[QUIET], digits=2),
        ]
        for kind in kinds
    ]
    return table(
        ["The other client sends", "median TTFT, ms", "ratio", "p99 ITL, ms", "ratio"], rows
    )
