"""The processes that run llguidance: a fork server, and its children, the helpers.

The fork server loads the tokenizer, and has one thread, so it can safely fork a helper for each
grammar. The kernel ends a helper that passes a limit on CPU time, memory or stack.
"""

import contextlib
import os
import pickle
import resource
import signal
import socket
import sys
import time
from array import array
from collections import OrderedDict, deque
from pathlib import Path
from typing import NoReturn

import psutil
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from tokenizers import Tokenizer

from pdmesh.checkpoint.vocabulary import eos_ids
from pdmesh.sampling.grammar_messages import (
    LENGTH_BYTES,
    MAX_GROWTH_BYTES,
    MAX_MASK_CPU_S,
    MAX_STACK_BYTES,
    TOKEN_TYPE,
    Compile,
    Death,
    Forget,
    Job,
    Reply,
)

ADDED_NICENESS = 5
MAX_ERROR_CHARACTERS = 300
MAX_REMEMBERED_MASKS = 32
"""The choices of one request often begin alike, and then need the same masks."""
MAX_DEAD_SOCKETS = 64
"""A dead helper's socket stays open for a while, or a reset could overtake its `Death`."""
TOKENS_PER_TIMER = 256
"""A resumed answer is consumed in parts of this size, each of which has MAX_MASK_CPU_S."""


class _RefusedError(Exception):
    """llguidance has refused the grammar, or the answer so far."""


class _Helper:
    def __init__(self, tokenizer: LLTokenizer | str) -> None:
        """In the place of a tokenizer that couldn't be loaded, it is given the reason."""
        self._tokenizer = tokenizer
        self._process = psutil.Process()
        self._first_bytes = self._num_bytes = self._process.memory_info().rss
        self._inherited_limit = resource.getrlimit(resource.RLIMIT_DATA)
        self._matchers: dict[int, tuple[LLMatcher, bytes]] = {}
        """Each answer's matcher and the tokens that it has consumed, by the answer's key."""
        self._masks: OrderedDict[bytes, bytes] = OrderedDict()
        self._num_computed = 0

    def serve(self, service: socket.socket) -> NoReturn:
        _send(service, os.getpid())
        incoming = service.makefile("rb")
        while True:
            message = pickle.load(incoming)
            if isinstance(message, Forget):
                self._matchers.pop(message.key, None)
            else:
                _send(service, self._reply_to(message))

    def _reply_to(self, message: Compile | Job) -> Reply:
        _lower_limit(
            resource.RLIMIT_DATA, self._num_bytes + MAX_GROWTH_BYTES, self._inherited_limit
        )
        self._num_computed = 0
        masks = []
        error = ""
        try:
            masks = self._compile(message) if isinstance(message, Compile) else self._run(message)
        except _RefusedError as refusal:
            error = str(refusal)
        _allow_cpu(0)  # A reply must not be cut short.
        self._num_bytes = self._process.memory_info().rss
        growth = self._num_bytes - self._first_bytes
        return Reply(masks, error, self._num_computed, time.process_time(), growth)

    def _compile(self, message: Compile) -> list[bytes]:
        if isinstance(self._tokenizer, str):
            raise _RefusedError(self._tokenizer)
        _allow_cpu(message.max_cpu_s)
        limits = LLParserLimits(verbose_errors=False)
        self._compiled = LLMatcher(self._tokenizer, message.grammar, log_level=0, limits=limits)
        # Some errors show only in the first mask, and those in text that is forced, in the second.
        self._first_mask = self._compute_mask(self._compiled)
        allowed = int.from_bytes(self._first_mask, "little")
        if allowed.bit_count() == 1 and not self._compiled.is_accepting():
            forced = self._compiled.deep_copy()
            forced.consume_token(allowed.bit_length() - 1)
            self._compute_mask(forced)
        return []

    def _run(self, job: Job) -> list[bytes]:
        masks = [self._mask_after(job)]
        if not (job.draft_tokens and _allows(masks[0], job.draft_tokens[0])):
            return masks
        drafting = self._advance(job).deep_copy()
        # If a draft token that leads to a refusal is accepted, the next job reports that.
        with contextlib.suppress(_RefusedError):
            for token in job.draft_tokens:
                if not _allows(masks[-1], token):
                    break
                _allow_cpu(MAX_MASK_CPU_S)
                drafting.consume_token(token)
                masks.append(self._compute_mask(drafting))
        return masks

    def _mask_after(self, job: Job) -> bytes:
        if not job.answer:
            return self._first_mask
        if job.answer not in self._masks:
            self._masks[job.answer] = self._compute_mask(self._advance(job))
            if len(self._masks) > MAX_REMEMBERED_MASKS:
                self._masks.popitem(last=False)
        return self._masks[job.answer]

    def _advance(self, job: Job) -> LLMatcher:
        """Returns the answer's own matcher, once it has consumed the whole answer."""
        _allow_cpu(MAX_MASK_CPU_S)
        matcher, consumed = self._matchers.get(job.key, (None, b""))
        if matcher is None or not job.answer.startswith(consumed):
            matcher = self._compiled.deep_copy()
            consumed = b""
        self._matchers[job.key] = matcher, job.answer
        tokens = array(TOKEN_TYPE, job.answer[len(consumed) :]).tolist()
        for start in range(0, len(tokens), TOKENS_PER_TIMER):
            _allow_cpu(MAX_MASK_CPU_S)
            matcher.consume_tokens(tokens[start : start + TOKENS_PER_TIMER])
        return matcher

    def _compute_mask(self, matcher: LLMatcher) -> bytes:
        self._num_computed += 1
        mask = matcher.compute_bitmask()
        if matcher.is_error():
            raise _RefusedError(_summary(matcher.get_error()))
        return mask


def _summary(error: str) -> str:
    """llguidance quotes the grammar after its first line. A regex's fault comes after a quote."""
    first, *rest = error.split("\n")
    faults = [line.removeprefix("error:") for line in rest if line.startswith("error: ")]
    first = first.removesuffix(" <non-verbose/>")
    return first[:MAX_ERROR_CHARACTERS] + "".join(faults[:1])[:MAX_ERROR_CHARACTERS]


def _allows(mask: bytes, token: int) -> bool:
    return bool(mask[token // 8] & 1 << token % 8)


def _allow_cpu(seconds: float) -> None:
    """SIGPROF ends this process after that much more CPU time. Zero stops the timer."""
    signal.setitimer(signal.ITIMER_PROF, seconds)


def _lower_limit(kind: int, wanted: int, inherited: tuple[int, int]) -> None:
    soft, hard = inherited
    is_unlimited = soft == resource.RLIM_INFINITY
    resource.setrlimit(kind, (wanted if is_unlimited else min(wanted, soft), hard))


def _send(service: socket.socket, message: object) -> None:
    data = pickle.dumps(message)
    service.sendall(len(data).to_bytes(LENGTH_BYTES) + data)


class _ForkServer:
    def __init__(self, tokenizer: LLTokenizer | str) -> None:
        self._tokenizer = tokenizer
        self._sockets: dict[int, socket.socket] = {}
        """Each helper's socket, by its process id. Its `Death` is sent there."""
        self._dead_sockets: deque[socket.socket] = deque(maxlen=MAX_DEAD_SOCKETS)

    def serve(self, service: socket.socket) -> None:
        """Forks a helper for each socket that the service sends, until the service has gone."""
        signal.signal(signal.SIGCHLD, self._report_deaths)
        while descriptors := socket.recv_fds(service, 1, 1)[1]:
            own = socket.socket(fileno=descriptors[0])
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
            if not (pid := os.fork()):
                service.close()
                self._become_helper(own)
            self._sockets[pid] = own
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])

    def _become_helper(self, own: socket.socket) -> NoReturn:
        try:
            for other in (*self._sockets.values(), *self._dead_sockets):
                other.close()
            # The service logs why a helper ended, so Rust's own words would only be noise.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
            _Helper(self._tokenizer).serve(own)
        except MemoryError:
            os.abort()  # This is how Rust ends when an allocation fails.
        finally:
            os._exit(1)

    def _report_deaths(self, *_: object) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                pid, status = ended
                own = self._sockets.pop(pid)
                self._dead_sockets.append(own)
                with contextlib.suppress(OSError):
                    own.setblocking(False)
                    _send(own, Death(os.waitstatus_to_exitcode(status)))
                    own.shutdown(socket.SHUT_WR)


def _load_tokenizer(folder: Path, vocab_size: int) -> LLTokenizer | str:
    try:
        text = (folder / "tokenizer.json").read_text("utf-8")
        eos_tokens = sorted(eos_ids(folder, Tokenizer.from_str(text)))
        return LLTokenizer(text, n_vocab=vocab_size, eos_token=eos_tokens or None)
    except (OSError, ValueError) as error:
        return f"this model's tokenizer can't be constrained: {error}"


def _main(descriptor: str, folder: str, vocab_size: str) -> None:
    os.nice(ADDED_NICENESS)
    for kind, wanted in ((resource.RLIMIT_STACK, MAX_STACK_BYTES), (resource.RLIMIT_CORE, 0)):
        _lower_limit(kind, wanted, resource.getrlimit(kind))
    server = _ForkServer(_load_tokenizer(Path(folder), int(vocab_size)))
    with contextlib.suppress(ConnectionError):
        server.serve(socket.socket(fileno=int(descriptor)))
    os.killpg(os.getpid(), signal.SIGKILL)  # The group is this process and its helpers.


if __name__ == "__main__":
    _main(*sys.argv[1:])
