"""Where each answer's time went: for the histograms, and for the page's waterfalls."""

import logging
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from opentelemetry.trace import Span

from pdmesh.errors import RequestError
from pdmesh.telemetry import tracing
from pdmesh.v1.decode_pb2 import Stage
from pdmesh.v1.sampling_pb2 import FinishReason

from .metrics import Metrics
from .request import Json, Request

log = logging.getLogger(__name__)

REMEMBERED_ANSWERS = 50
MAX_STAGES = 64
WORKER_STAGES = ("queue", "prefill_queue", "prefill")
"""With `tokenize` before them and `other` for the rest, they add up to the first token's time."""


def reason_name(reason: FinishReason.ValueType) -> str:
    return FinishReason.Name(reason).removeprefix("FINISH_REASON_").lower()


class Timeline:
    def __init__(self, metrics: Metrics, request_id: str, index: int, trace_id: str) -> None:
        self._metrics = metrics
        self._names = {"id": request_id, "index": index, "trace_id": trace_id}
        self._created, self._began = time.time(), time.monotonic()
        self._stages: list[Stage] = []
        self._decoding: Stage | None = None
        self._attempt_s = self._last_token_s = 0.0
        self._worker = ""
        self._before_first = dict.fromkeys(("tokenize", *WORKER_STAGES), 0.0)
        self._first_token_s: float | None = None
        self._duration_s: float | None = None
        self._prompt_tokens = 0
        self._events: list[str] = []
        self.num_tokens = 0
        self.outcome = ""

    def _now_s(self) -> float:
        return time.monotonic() - self._began

    def _keep(self, stage: Stage) -> None:
        if len(self._stages) < MAX_STAGES or stage.name == "decode":
            self._stages.append(stage)

    def on_tokenized(self, num_tokens: int) -> None:
        self._prompt_tokens, self._before_first["tokenize"] = num_tokens, self._now_s()

    def _extend_decoding(self) -> None:
        if self._decoding:
            self._decoding.duration_s = self._last_token_s - self._decoding.start_s

    def on_attempt(self, worker: str) -> None:
        self._extend_decoding()
        self._attempt_s, self._worker, self._decoding = self._now_s(), worker, None

    def on_stage(self, reported: Stage) -> None:
        """A worker's own account, which counts only if it fits within the attempt."""
        name, start_s, duration_s = reported.name, reported.start_s, reported.duration_s
        if not 0 <= start_s <= start_s + duration_s <= self._now_s() - self._attempt_s + 1:
            return
        if name == "transfer":
            self._metrics.transfer_s.observe(duration_s)
            self._metrics.transfer_bytes.observe(reported.num_bytes)
        elif name in WORKER_STAGES:
            self._before_first[name] += duration_s
        else:
            return
        start_s += self._attempt_s
        self._keep(
            Stage(name=name, worker=reported.worker[:256], start_s=start_s, duration_s=duration_s)
        )

    def on_token(self, cached_tokens: int) -> None:
        now_s, metrics = self._now_s(), self._metrics
        if self.num_tokens:
            metrics.tokens.on_gap(now_s - self._last_token_s)
        else:
            self._first_token_s = now_s
            metrics.tokens.num_first += 1
            metrics.first_token_s.observe(now_s)
            other_s = max(0.0, now_s - sum(self._before_first.values()))
            for name, seconds in (self._before_first | {"other": other_s}).items():
                metrics.first_token_stage_s.labels(name).observe(seconds)
            metrics.prompt_tokens.inc(self._prompt_tokens)
            metrics.cached_tokens.inc(cached_tokens)
        if self._decoding is None:
            self._decoding = Stage(name="decode", worker=self._worker, start_s=now_s)
            self._keep(self._decoding)
        self._last_token_s = now_s
        self.num_tokens += 1

    def on_failover(self, kind: str) -> None:
        self._events.append(kind)
        self._metrics.failovers.labels(kind).inc()

    def on_finish(self, reason: FinishReason.ValueType) -> None:
        self.end(reason_name(reason))

    def end(self, outcome: str) -> None:
        """Only the first call counts."""
        if not self.outcome:
            self.outcome, self._duration_s = outcome, self._now_s()
            self._metrics.answers.labels(outcome).inc()
            self._metrics.answer_s.observe(self._duration_s)
            counts = self._prompt_tokens, self.num_tokens
            log.debug("%s ended: %s, %d + %d tokens", self._names["id"], outcome, *counts)

    def describe(self) -> Json:
        self._extend_decoding()
        fields = ("name", "worker", "start_s", "duration_s")
        return self._names | {
            "created": self._created,
            "outcome": self.outcome or "running",
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self.num_tokens,
            "first_token_s": self._first_token_s,
            "duration_s": self._duration_s or self._now_s(),
            "failovers": self._events,
            "stages": [{name: getattr(stage, name) for name in fields} for stage in self._stages],
        }


class Timelines:
    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self.recent: deque[Timeline] = deque(maxlen=REMEMBERED_ANSWERS)

    @contextmanager
    def of(self, request: Request, span: Span) -> Iterator[list[Timeline]]:
        """One for each choice. Those that haven't finished end as the block does."""
        trace_id, outcome = tracing.trace_id(span), "cancelled"
        timelines = [
            Timeline(self._metrics, request.id, index, trace_id)
            for index in range(request.num_choices)
        ]
        self.recent.extendleft(timelines)
        try:
            yield timelines
        except Exception as error:
            outcome = error.code.name.lower() if isinstance(error, RequestError) else "internal"
            raise
        finally:
            for timeline in timelines:
                timeline.end(outcome)
