"""Workloads for any server with OpenAI's completions API, and the figures that they give.

Prompts are random token ids, so that no cache helps. Answers are greedy and of fixed length.
"""

import asyncio
import random
import statistics
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from itertools import pairwise

from pdmesh.bench.traces import PlannedRequest
from pdmesh.client.gateway import GatewayClient, GatewayError
from pdmesh.tasks import together

Figures = dict[str, float]
OnProgress = Callable[[int], None]
"""Is told how many events of an answer have come so far."""

FIRST_ORDINARY_TOKEN = 100
BANNING_BIAS = -100
NO_PENALTIES = {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
"""A server takes what a request leaves out from the checkpoint, even at temperature 0."""
INTERFERENCE_STREAMS = 4
INTERFERENCE_IN = 16
INTERFERENCE_OUT = 200
LONG_PROMPT_TOKENS = 1500
LONG_PROMPT_AFTER_S = 1.0
LONG_PROMPT_AFTER_TOKENS = 50
"""The first long prompt is sent after that time, or once a stream has this many tokens."""
LONG_PROMPT_EVERY_S = 12.0
MOST_LONG_PROMPTS = 3
"""Without a limit, each long prompt would prolong a slow server's streams and bring on another."""


@dataclass(frozen=True)
class Timing:
    sent_at: float
    arrivals: list[float]
    num_tokens: int

    @property
    def ttft_s(self) -> float:
        return self.arrivals[0] - self.sent_at

    @property
    def itls_s(self) -> list[float]:
        return [later - earlier for earlier, later in pairwise(self.arrivals)]


Send = Callable[[list[int], int], Awaitable[Timing]]
"""Sends a prompt and asks for this many tokens, or raises GatewayError."""


def now() -> float:
    """Returns the event loop's time, which in a simulation is virtual."""
    return asyncio.get_running_loop().time()


def ordinary_ids(vocab_size: int) -> range:
    return range(min(FIRST_ORDINARY_TOKEN, vocab_size // 2), vocab_size)


class RandomPrompts:
    """Makes planned requests' prompts. Requests with the same blocks share those tokens."""

    def __init__(self, vocab_size: int, source: random.Random) -> None:
        self._ids = ordinary_ids(vocab_size)
        self._random = source
        self.forget_blocks()

    def forget_blocks(self) -> None:
        """Gives every block new tokens, so that no later prompt finds an earlier one cached."""
        self._salt = self._random.random()

    def make(self, request: PlannedRequest) -> list[int]:
        prompt: list[int] = []
        for number, block in enumerate(request.blocks, 1):
            if len(prompt) >= request.input_len:
                break
            if length := round(number * request.block_tokens) - len(prompt):
                prompt += random.Random(f"{self._salt} {block}").choices(self._ids, k=length)
        rest = self._random.choices(self._ids, k=max(0, request.input_len - len(prompt)))
        return prompt[: request.input_len] + rest


class LoadGenerator:
    def __init__(
        self,
        gateway: GatewayClient,
        model: str,
        vocab_size: int,
        seed: int | None,
        banned: Iterable[int] = (),
    ) -> None:
        """No answer holds a `banned` token."""
        bias = dict.fromkeys(map(str, banned), BANNING_BIAS)
        self._options = {"logit_bias": bias} if bias else {}
        self._gateway = gateway
        self._model = model
        self._ids = ordinary_ids(vocab_size)
        self._random = random.Random(seed)

    async def request(
        self, input_len: int, output_len: int, on_progress: OnProgress | None = None
    ) -> Timing:
        prompt = self._random.choices(self._ids, k=input_len)
        return await self.send(prompt, output_len, on_progress)

    async def send(
        self, prompt: list[int], output_len: int, on_progress: OnProgress | None = None
    ) -> Timing:
        body = {
            "model": self._model,
            "prompt": prompt,
            "max_tokens": output_len,
            "temperature": 0,
            **NO_PENALTIES,
            "ignore_eos": True,
            "stream_options": {"include_usage": True},
            **self._options,
        }
        sent_at = now()
        arrivals = []
        num_tokens = 0
        async for event in self._gateway.stream("/v1/completions", body):
            if event["choices"]:
                arrivals.append(now())
                if on_progress:
                    on_progress(len(arrivals))
            num_tokens = (event.get("usage") or {}).get("completion_tokens", num_tokens)
        if num_tokens != output_len or not arrivals:
            raise GatewayError(f"{output_len} tokens were asked for, and {num_tokens} came")
        # Some servers close with an event that carries no token.
        return Timing(sent_at, arrivals[:output_len], num_tokens)

    async def chat(
        self, requests: int = 24, concurrency: int = 8, input_len: int = 256, output_len: int = 64
    ) -> Figures:
        """Runs a fixed number of clients. Each sends again as soon as it has its answer."""
        timings: list[Timing] = []
        unsent = iter(range(requests))

        async def client() -> None:
            for _ in unsent:
                timings.append(await self.request(input_len, output_len))

        started = now()
        await together(*(client() for _ in range(concurrency)))
        duration_s = now() - started
        return {
            "requests": len(timings),
            "duration_s": duration_s,
            "output_tokens_per_s": sum(timing.num_tokens for timing in timings) / duration_s,
            "median_first_token_s": statistics.median(timing.ttft_s for timing in timings),
            **_itl_figures(timings),
        }

    async def interference(self) -> Figures:
        """Runs streams with short prompts, and sends a few long prompts while the streams last."""
        long_prompts: list[asyncio.Task[Timing]] = []
        is_under_way: asyncio.Future[None] = asyncio.Future()

        def on_progress(num_events: int) -> None:
            if num_events >= LONG_PROMPT_AFTER_TOKENS and not is_under_way.done():
                is_under_way.set_result(None)

        streaming = asyncio.gather(
            *(
                self.request(INTERFERENCE_IN, INTERFERENCE_OUT, on_progress)
                for _ in range(INTERFERENCE_STREAMS)
            )
        )
        await asyncio.wait([is_under_way], timeout=LONG_PROMPT_AFTER_S)
        for _ in range(MOST_LONG_PROMPTS):
            long_prompts.append(asyncio.create_task(self.request(LONG_PROMPT_TOKENS, 1)))
            await asyncio.wait([streaming], timeout=LONG_PROMPT_EVERY_S)
            if streaming.done():
                break
        streams, answered = await asyncio.gather(streaming, asyncio.gather(*long_prompts))
        if max(stream.arrivals[-1] for stream in streams) <= answered[0].sent_at:
            raise GatewayError("the streams ended before the first long prompt was sent")
        return {
            "long_prompts": len(answered),
            "long_prompt_first_token_s": statistics.median(timing.ttft_s for timing in answered),
            **_itl_figures(streams),
        }


def _itl_figures(timings: list[Timing]) -> Figures:
    itls_s = [itl for timing in timings for itl in timing.itls_s]
    if not itls_s:
        return {}
    return {"median_gap_ms": statistics.median(itls_s) * 1e3, "longest_gap_ms": max(itls_s) * 1e3}
