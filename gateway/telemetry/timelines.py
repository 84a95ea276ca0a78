"""Records where each answer's time went, for the histograms, the access log and the waterfalls."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from pdmesh.errors import RequestError
from pdmesh.v1.decode_pb2 import Stage
from pdmesh.v1.sampling_pb2 import FinishReason

from ..request import Json, reason_name
from .metrics import ModelMetrics

MAX_STAGES = 64
MAX_WORKER_ID_CHARACTERS = 256
CLOCK_SLACK_S = 1.0
WORKER_STAGES = ("queue", "prefill_queue", "prefill")
"""With `tokenize` before them and `other` for the rest, these add up to the TTFT."""
NO_ANSWER: Json = {
    "index": 0,
    "prompt_tokens": 0,
    "cached_tokens": 0,
    "completion_tokens": 0,
    "first_token_s": None,
    "first_token_stages": {},
    "transfer_s": 0.0,
    "mean_itl_s": None,
    "max_itl_s": None,
    "prefill_workers": [],
    "decode_workers": [],
    "failovers": [],
    "stages": [],
    "seen_stages": [],
    "computed_tokens": 0,
}
"""A request that was refused, or that asked for no answer, has these in place of an answer's."""


class Timeline:
    """One answer's timeline. Its times are in seconds since the gateway admitted the request."""

    def __init__(self, metrics: ModelMetrics, index: int = 0, age_s: float = 0.0) -> None:
        self._metrics = metrics
        self._index = index
        self._began = time.monotonic() - age_s
        self._stages: list[Stage] = []
        self._decode_stage: Stage | None = None
        """The current attempt's stage, from its first token on."""
        self._seen_stages: list[Stage] = []
        """Until the first token, these are the stages in which an operator has found the answer."""
        self._num_computed_tokens = 0
        self._attempt_start_s = 0.0
        self._prefill_workers: dict[str, None] = {}
        self._decode_workers: dict[str, None] = {}
        """The ids of the workers that have had the answer, as ordered sets."""
        self._last_token_s = 0.0
        self._max_itl_s = 0.0
        self._transfer_s = 0.0
        self._ttft_parts_s = dict.fromkeys(("tokenize", *WORKER_STAGES), 0.0)
        self._ttft_s: float | None = None
        self._duration_s: float | None = None
        self._num_prompt_tokens = 0
        self._num_cached_tokens = 0
        self._failovers: list[str] = []
        self.decode_worker = ""
        self.num_tokens = 0
        self.outcome = ""

    @property
    def awaits_first_token(self) -> bool:
        """Whether a decode worker has the answer, and has yet to send a token of it."""
        return bool(self.decode_worker) and not (self.num_tokens or self.outcome)

    @property
    def duration_s(self) -> float:
        return self._duration_s or self._now_s()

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
        self.decode_worker = worker_id
        self._decode_workers[worker_id] = None
        self._decode_stage = None

    def on_progress(self, name: str, worker_id: str, num_computed_tokens: int) -> None:
        """A worker has just said that the answer is in this stage. Its start isn't known."""
        if not self.awaits_first_token:
            return
        now_s = self._now_s()
        seen = self._seen_stages
        if not seen or (seen[-1].name, seen[-1].worker) != (name, worker_id):
            start_s = self._attempt_start_s if name == "queue" else now_s
            seen.append(Stage(name=name, worker=worker_id, start_s=start_s))
            del seen[:-MAX_STAGES]
        seen[-1].duration_s = now_s - seen[-1].start_s
        self._num_computed_tokens = num_computed_tokens

    def on_stage(self, reported: Stage) -> None:
        """Records a stage that a worker has reported, if it fits within the current attempt."""
        end_s = reported.start_s + reported.duration_s
        attempt_s = self._now_s() - self._attempt_start_s
        if not 0 <= reported.start_s <= end_s <= attempt_s + CLOCK_SLACK_S:
            return
        worker_id = reported.worker[:MAX_WORKER_ID_CHARACTERS]
        if reported.name == "transfer":
            self._transfer_s += reported.duration_s
            self._metrics.transfer_s.observe(reported.duration_s)
            self._metrics.transfer_bytes.observe(reported.num_bytes)
        elif reported.name in WORKER_STAGES:
            if not self.num_tokens:
                self._ttft_parts_s[reported.name] += reported.duration_s
        else:
            return
        if reported.name == "prefill" and len(self._prefill_workers) < MAX_STAGES:
            self._prefill_workers[worker_id] = None
        if len(self._stages) < MAX_STAGES:
            stage = Stage(
                name=reported.name,
                worker=worker_id,
                start_s=self._attempt_start_s + reported.start_s,
                duration_s=reported.duration_s,
            )
            self._stages.append(stage)

    def on_token(self, cached_tokens: int) -> None:
        now_s = self._now_s()
        if self.num_tokens:
            itl_s = now_s - self._last_token_s
            self._metrics.tokens.observe_itl(itl_s)
            if itl_s > self._max_itl_s:
                self._max_itl_s = itl_s
        else:
            self._on_first_token(now_s, cached_tokens)
        if self._decode_stage is None:
            self._decode_stage = Stage(name="decode", worker=self.decode_worker, start_s=now_s)
            self._stages.append(self._decode_stage)
        self._last_token_s = now_s
        self.num_tokens += 1

    def _on_first_token(self, ttft_s: float, cached_tokens: int) -> None:
        metrics = self._metrics
        self._ttft_s = ttft_s
        metrics.tokens.observe_first_token(ttft_s)
        metrics.ttft_s.observe(ttft_s)
        self._num_cached_tokens = cached_tokens
        self._seen_stages.clear()
        self._ttft_parts_s["other"] = max(0.0, ttft_s - sum(self._ttft_parts_s.values()))
        for name, seconds in self._ttft_parts_s.items():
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

    def summary(self) -> Json:
        ttft_s = self._ttft_s
        mean_itl_s = None
        if ttft_s is not None and self.num_tokens > 1:
            mean_itl_s = (self._last_token_s - ttft_s) / (self.num_tokens - 1)
        return {
            "index": self._index,
            "outcome": self.outcome or "running",
            "duration_s": self.duration_s,
            "prompt_tokens": self._num_prompt_tokens,
            "cached_tokens": self._num_cached_tokens,
            "completion_tokens": self.num_tokens,
            "first_token_s": ttft_s,
            "first_token_stages": {} if ttft_s is None else self._ttft_parts_s,
            "transfer_s": self._transfer_s,
            "mean_itl_s": mean_itl_s,
            "max_itl_s": self._max_itl_s or None,
            "prefill_workers": list(self._prefill_workers),
            "decode_workers": list(self._decode_workers),
            "failovers": self._failovers,
        }

    def describe(self) -> Json:
        """Returns the answer's part of its entry in `/requests`."""
        self._extend_decode_stage()
        return self.summary() | {
            "stages": [_describe_stage(stage) for stage in self._stages],
            "seen_stages": [_describe_stage(stage) for stage in self._seen_stages],
            "computed_tokens": self._num_computed_tokens,
        }


def _describe_stage(stage: Stage) -> Json:
    return {
        "name": stage.name,
        "worker": stage.worker,
        "start_s": stage.start_s,
        "duration_s": stage.duration_s,
    }


class Timelines:
    """Starts and ends the timelines of one model's answers."""

    def __init__(self, metrics: ModelMetrics) -> None:
        self._metrics = metrics

    @contextmanager
    def recording(self, num_choices: int, admitted_at: float) -> Iterator[list[Timeline]]:
        """Yields a timeline for each choice. Those that haven't finished end as the block does."""
        age_s = time.monotonic() - admitted_at
        timelines = [Timeline(self._metrics, index, age_s) for index in range(num_choices)]
        outcome = "cancelled"
        try:
            yield timelines
        except Exception as error:
            outcome = error.code.name.lower() if isinstance(error, RequestError) else "internal"
            raise
        finally:
            for timeline in timelines:
                timeline.end(outcome)
