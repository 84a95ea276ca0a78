"""Says which tokens a grammar allows next, without letting a grammar harm this process.

Each grammar in use has a helper process, which compiles it and computes its masks under limits.
What is allowed depends only on the grammar and the answer so far. A helper only caches that state,
so it can be killed at any time, and no handoff, rejected draft token or retraction can advance a
grammar wrongly.

Everything here is called on the event loop.
"""

import asyncio
import contextlib
import itertools
from array import array
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from pdmesh.errors import GRAMMAR_FIELD, Code, RequestError, invalid
from pdmesh.sampling.grammar_messages import TOKEN_TYPE, Compile, Forget, Job
from pdmesh.sampling.grammar_process import ForkServer, HelperLostError, HelperProcess

MAX_BYTES = 1 << 30
"""Past this total, the largest helper is killed. It starts again if an answer needs it."""
MAX_UNUSED_BYTES = 128 << 20
"""The total for helpers that no request is using, which are kept in case their grammars return."""
REPLY_TIMEOUT_S = 120.0
MAX_LOSSES = 3
"""A job fails once this many helpers have been lost while it was the next to run."""

Masks = list[bytes]
"""The mask after an answer, then one after each of its draft tokens, as far as they are allowed."""


@dataclass(frozen=True)
class GrammarPolicy:
    max_compile_cpu_s: float
    keep_unused_s: float
    is_background: bool
    """Whether even an ordinary grammar's helper has the highest niceness."""


GATEWAY_POLICY = GrammarPolicy(max_compile_cpu_s=1.2, keep_unused_s=0, is_background=True)
"""The gateway only checks grammars, and may share its cores with workers of a low priority."""
WORKER_POLICY = GrammarPolicy(max_compile_cpu_s=2.4, keep_unused_s=10, is_background=False)
"""A worker has time to spare, so that it doesn't refuse what a faster gateway has accepted."""


@dataclass(slots=True)
class _Pending:
    job: Job
    masks: asyncio.Future[Masks]
    num_losses: int = 0


class _Helper:
    """Runs one grammar's jobs in order, on as many processes as that takes."""

    def __init__(
        self, server: ForkServer, grammar: str, policy: GrammarPolicy, on_growth: Callable[[], None]
    ) -> None:
        self._server = server
        self._compile = Compile(grammar, policy.max_compile_cpu_s)
        self._is_background = policy.is_background
        self._on_growth = on_growth
        self._queue: deque[_Pending] = deque()
        self._task: asyncio.Task[None] | None = None
        self.process = HelperProcess(server)
        self.is_compiled = False
        self.has_failed = False
        self.num_users = 0
        self.expiry: asyncio.TimerHandle | None = None

    @property
    def is_busy(self) -> bool:
        return bool(self._queue)

    def submit(self, job: Job) -> asyncio.Future[Masks]:
        pending = _Pending(job, asyncio.Future())
        self._queue.append(pending)
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._run())
        return pending.masks

    def kill(self) -> None:
        """Any jobs are run again, on a new process."""
        self.is_compiled = False
        self.process.close()

    def close(self) -> None:
        if self._task:
            self._task.cancel()
        self.kill()

    async def _run(self) -> None:
        while True:
            self._queue = deque(pending for pending in self._queue if not pending.masks.done())
            if not self._queue:
                return
            try:
                async with asyncio.timeout(REPLY_TIMEOUT_S):
                    await self._run_queued()
                continue
            except RequestError as error:
                self._on_refusal(error)
            except TimeoutError:
                message = f"the schema has had no turn on a CPU for {REPLY_TIMEOUT_S:g} s"
                self._on_refusal(RequestError(Code.OVERLOADED, message))
            except (HelperLostError, OSError) as error:
                self._on_loss(error)
            self.kill()

    async def _run_queued(self) -> None:
        if not self.is_compiled:
            self.process = HelperProcess(self._server)
            await self.process.compile(self._compile, self._is_background)
            self.is_compiled = True
        process = self.process
        process.send(pending.job for pending in self._queue)
        for _ in range(len(self._queue)):
            bytes_before = process.num_bytes
            reply = await process.reply()
            masks = self._queue.popleft().masks
            if reply.error:
                self.has_failed = True
                _fail(masks, invalid(GRAMMAR_FIELD, reply.error))
            elif not masks.done():
                masks.set_result(reply.masks)
            if process.num_bytes > bytes_before:
                self._on_growth()

    def _on_refusal(self, error: RequestError) -> None:
        """A grammar that doesn't compile fails every job. A mask fails only its own."""
        first = self._queue[0]
        if self.is_compiled and first.job.draft_tokens:
            first.job = first.job._replace(draft_tokens=())  # The answer may never go that way.
            return
        for pending in [first] if self.is_compiled else self._queue:
            _fail(pending.masks, error)

    def _on_loss(self, error: Exception) -> None:
        first = self._queue[0]
        first.num_losses += 1
        if first.num_losses >= MAX_LOSSES:
            message = f"no process could be kept running for the schema: {error!r}"
            _fail(first.masks, RequestError(Code.OVERLOADED, message))


def _fail(masks: asyncio.Future[Masks], error: RequestError) -> None:
    if not masks.done():
        masks.set_exception(error)


class Constraint:
    """One answer's use of a grammar."""

    def __init__(self, helper: _Helper, key: int) -> None:
        self._helper = helper
        self._key = key
        self._asked: asyncio.Future[Masks] | None = None

    @property
    def is_quick(self) -> bool:
        """Whether the grammar's last masks were cheap, so that a step may wait for the next."""
        return self._helper.is_compiled and self._helper.process.has_credit

    def masks(
        self, answer: Sequence[int], draft_tokens: Sequence[int] = ()
    ) -> asyncio.Future[Masks]:
        """The future may raise RequestError. Only one may be pending at a time."""
        packed = array(TOKEN_TYPE, answer).tobytes()
        self._asked = self._helper.submit(Job(self._key, packed, tuple(draft_tokens)))
        return self._asked

    def ask(
        self,
        answer: Sequence[int],
        draft_tokens: Sequence[int],
        on_masks: Callable[[Masks], None],
        on_error: Callable[[RequestError], None],
    ) -> asyncio.Future[Masks]:
        """Works as `masks` does, and calls back with the outcome unless the answer ends first."""

        def report(asked: asyncio.Future[Masks]) -> None:
            if asked.cancelled():
                return
            try:
                masks = asked.result()
            except RequestError as error:
                on_error(error)
            else:
                on_masks(masks)

        asked = self.masks(answer, draft_tokens)
        asked.add_done_callback(report)
        return asked

    def close(self) -> None:
        if self._asked:
            self._asked.cancel()
        self._helper.process.send([Forget(self._key)])


class Grammars:
    def __init__(
        self, folder: Path, vocab_size: int, policy: GrammarPolicy = WORKER_POLICY
    ) -> None:
        self._server = ForkServer(folder, vocab_size)
        self._policy = policy
        self._helpers: dict[str, _Helper] = {}
        """The grammar that was least recently begun comes first."""
        self._keys = itertools.count()

    async def prepare(self, grammar: str) -> None:
        """Compiles a grammar, or raises RequestError."""
        with self.constrain(grammar) as constraint:
            await constraint.masks([])

    @contextlib.contextmanager
    def constrain(self, grammar: str) -> Iterator[Constraint]:
        helper = self._helpers.pop(grammar, None)
        helper = helper or _Helper(self._server, grammar, self._policy, self._trim)
        self._helpers[grammar] = helper
        if helper.expiry:
            helper.expiry.cancel()
        helper.num_users += 1
        constraint = Constraint(helper, next(self._keys))
        try:
            yield constraint
        finally:
            constraint.close()
            helper.num_users -= 1
            if not helper.num_users:
                self._on_unused(grammar, helper)

    def close(self) -> None:
        """Ends every process. They also end unasked when this process does."""
        for grammar in list(self._helpers):
            self._drop(grammar)
        self._server.close()

    def _on_unused(self, grammar: str, helper: _Helper) -> None:
        """Neither a failure nor work that nobody awaits is kept."""
        keep_s = self._policy.keep_unused_s
        if helper.has_failed or helper.is_busy or not (helper.is_compiled and keep_s):
            self._drop(grammar)
        else:
            helper.expiry = asyncio.get_running_loop().call_later(keep_s, self._drop, grammar)
            self._trim()

    def _trim(self) -> None:
        unused = {text: helper for text, helper in self._helpers.items() if not helper.num_users}
        unused_bytes = sum(helper.process.num_bytes for helper in unused.values())
        for grammar, helper in unused.items():
            if unused_bytes > MAX_UNUSED_BYTES:
                unused_bytes -= helper.process.num_bytes
                self._drop(grammar)
        helpers = self._helpers.values()
        while sum(helper.process.num_bytes for helper in helpers) > MAX_BYTES:
            max(helpers, key=lambda helper: helper.process.num_bytes).kill()

    def _drop(self, grammar: str) -> None:
        helper = self._helpers.pop(grammar)
        if helper.expiry:
            helper.expiry.cancel()
        helper.close()
