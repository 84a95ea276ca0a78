"""Records where each answer's time went, for the histograms and for the page's waterfalls."""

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

from ..request import Json, Request, reason_name
from .metrics import ModelMetrics

log = logging.getLogger(__name__)

REMEMBERED_ANSWERS = 50
MAX_STAGES = 64
MAX_WORKER_ID_CHARACTERS = 256
CLOCK_SLACK_S = 1.0
WORKER_STAGES = ("queue", "prefill_queue", "prefill")
"""With `tokenize` before them and `other` for the rest, these add up to the TTFT."""


class Timeline:
    """One answer's timeline. Its times are in seconds since the gateway admitted the request."""

    def __init__(
        self, metrics: ModelMetrics, request_id: str, index: int, trace_id: str, age_s: float = 0.0
    ) -> None:
        self._metrics = metrics
        self._request_id = request_id
        self._index = index
        self._trace_id = trace_id
        self._created = time.time() - age_s
        self._began = time.monotonic() - age_s
        self._stages: list[Stage] = []
        self._decode_stage: Stage | None = None
        """The current attempt's stage, from its first token on."""
        self._attempt_start_s = 0.0
        self._worker_id = ""
        self._last_token_s = 0.0
        self._ttft_parts_s = dict.fromkeys(("tokenize", *WORKER_STAGES), 0.0)
        self._ttft_s: float | None = None
        self._duration_s: float | None = None
        self._num_prompt_tokens = 0
        self._failovers: list[str] = []
        self.num_tokens = 0
        self.outcome = ""

    def _now_s(self) -> float:
        return time.monotonic() - self._began

    def _extend_decode_stage(self) -> None:
        if stage := self._decode_stage:
            stage.duration_s = self._last_token_s - stage.start_s

    def on_tokenized(self, num_prompt_tokens: int) -> None:
        self._num_prompt_tokens = num_prompt_tokens
        self._ttft_parts_s["tokenize"] = self._now_s()

    def on_attempt(self, worker_id: str) -> None:
        self._extend_decode_stage()
        self._attempt_start_s = self._now_s()
        self._worker_id = worker_id
        self._decode_stage = None

    def on_stage(self, reported: Stage) -> None:
        """Records a stage that a worker has reported, if it fits within the current attempt."""
        end_s = reported.start_s + reported.duration_s
        attempt_s = self._now_s() - self._attempt_start_s
        if not 0 <= reported.start_s <= end_s <= attempt_s + CLOCK_SLACK_S:
            return
        if reported.name == "transfer":
            self._metrics.transfer_s.observe(reported.duration_s)
            self._metrics.transfer_bytes.observe(reported.num_bytes)
        elif reported.name in WORKER_STAGES:
            self._ttft_parts_s[reported.name] += reported.duration_s
        else:
            return
        if len(self._stages) < MAX_STAGES:
            stage = Stage(
                name=reported.name,
                worker=reported.worker[:MAX_WORKER_ID_CHARACTERS],
                start_s=self._attempt_start_s + reported.start_s,
                duration_s=reported.duration_s,
            )
            self._stages.append(stage)

    def on_token(self, cached_tokens: int) -> None:
        now_s = self._now_s()
        if self.num_tokens:
            self._metrics.tokens.observe_itl(now_s - self._last_token_s)
        else:
            self._on_first_token(now_s, cached_tokens)
        if self._decode_stage is None:
            self._decode_stage = Stage(name="decode", worker=self._worker_id, start_s=now_s)
            self._stages.append(self._decode_stage)
        self._last_token_s = now_s
        self.num_tokens += 1

    def _on_first_token(self, ttft_s: float, cached_tokens: int) -> None:
        metrics = self._metrics
        self._ttft_s = ttft_s
        metrics.tokens.num_first_tokens += 1
        metrics.ttft_s.observe(ttft_s)
        other_s = max(0.0, ttft_s - sum(self._ttft_parts_s.values()))
        for name, seconds in (self._ttft_parts_s | {"other": other_s}).items():
            metrics.ttft_stage_s(name).observe(seconds)
        metrics.prompt_tokens.inc(self._num_prompt_tokens)
        metrics.cached_tokens.inc(cached_tokens)

    def on_failover(self, kind: str) -> None:
        self._failovers.append(kind)
        self._metrics.failovers(kind).inc()

    def on_finish(self, reason: FinishReason.ValueType) -> None:
        self.end(reason_name(reason))

    def end(self, outcome: str) -> None:
        """Only the first call counts."""
        if self.outcome:
            return
        self.outcome = outcome
        self._duration_s = self._now_s()
        self._metrics.answers(outcome).inc()
        self._metrics.answer_s.observe(self._duration_s)
        log.debug(
            "%s ended: %s, %d + %d tokens",
            self._request_id,
            outcome,
            self._num_prompt_tokens,
            self.num_tokens,
        )

    def describe(self) -> Json:
        """Returns the answer's entry in `/requests`."""
        self._extend_decode_stage()
        return {
            "id": self._request_id,
            "index": self._index,
            "model": self._metrics.model_name,
            "trace_id": self._trace_id,
            "created": self._created,
            "outcome": self.outcome or "running",
            "prompt_tokens": self._num_prompt_tokens,
            "completion_tokens": self.num_tokens,
            "first_token_s": self._ttft_s,
            "duration_s": self._duration_s or self._now_s(),
            "failovers": self._failovers,
            "stages": [_describe_stage(stage) for stage in self._stages],
        }


def _describe_stage(stage: Stage) -> Json:
    return {
        "name": stage.name,
        "worker": stage.worker,
        "start_s": stage.start_s,
        "duration_s": stage.duration_s,
    }


class Timelines:
    """Starts the timelines of one model's answers, and remembers the latest, newest first."""

    def __init__(self, metrics: ModelMetrics) -> None:
        self._metrics = metrics
        self.recent: deque[Timeline] = deque(maxlen=REMEMBERED_ANSWERS)

    @contextmanager
    def recording(
        self, request: Request, span: Span, admitted_at: float
    ) -> Iterator[list[Timeline]]:
        """Yields a timeline for each choice. Those that haven't finished end as the block does."""
        trace_id = tracing.trace_id(span)
        age_s = time.monotonic() - admitted_at
        timelines = [
            Timeline(self._metrics, request.id, index, trace_id, age_s)
            for index in range(request.num_choices)
        ]
        self.recent.extendleft(timelines)
        outcome = "cancelled"
        try:
            yield timelines
        except Exception as error:
            outcome = error.code.name.lower() if isinstance(error, RequestError) else "internal"
            raise
        finally:
            for timeline in timelines:
                timeline.end(outcome)
