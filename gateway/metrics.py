"""What `/metrics` reports: this gateway's own figures, and each worker's."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    Metric,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from .request import Json

SECONDS = [float(f"{step}e{power}") for power in range(-3, 3) for step in (1, 1.5, 2, 3, 5, 7)]
BYTES = [4**power for power in range(6, 16)]
FAILOVERS = ("worker_lost", "handoff_failed", "handed_over")

# Under their names in `/mesh`.
WORKER_GAUGES = {
    "requests_active": "Requests that run or wait.",
    "requests_waiting": "Requests that wait for pages.",
    "prompt_tokens_pending": "Prompt tokens yet to be computed.",
    "staging_bytes_in_use": "Bytes of the staging buffers that handoffs hold.",
}
WORKER_COUNTERS = {
    "prompt_tokens_computed": "Prompt tokens computed.",
    "prompt_tokens_cached": "Prompt tokens found in the prefix cache instead.",
    "kv_bytes_received": "KV bytes read from prefill workers.",
    "handoffs_failed": "Handoffs that failed.",
    "requests_retracted": "Requests set aside for want of pages.",
    "guesses_checked": "Speculated tokens that were checked.",
    "guesses_accepted": "Speculated tokens that were right.",
}


class TokenMetrics(Collector):
    """What every token updates. The library's own types would take three locks each time."""

    def __init__(self) -> None:
        self.num_first = 0
        self._counts = [0] * (len(SECONDS) + 1)
        self._total_s = 0.0

    def on_gap(self, seconds: float) -> None:
        self._counts[bisect_left(SECONDS, seconds)] += 1
        self._total_s += seconds

    def collect(self) -> Iterator[Metric]:
        bounds = map(floatToGoString, [*SECONDS, math.inf])
        buckets = list(zip(bounds, accumulate(self._counts), strict=True))
        meaning = "Between two tokens of an answer."
        yield HistogramMetricFamily("pdmesh_token_gap_seconds", meaning, buckets, self._total_s)
        count = self.num_first + sum(self._counts)
        yield CounterMetricFamily("pdmesh_answer_tokens", "Tokens generated.", count)


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        counter = partial(Counter, namespace="pdmesh", registry=registry)
        gauge = partial(Gauge, namespace="pdmesh", registry=registry)
        histogram = partial(Histogram, namespace="pdmesh", registry=registry, buckets=SECONDS)
        self.first_token_s = histogram("time_to_first_token_seconds", "Until the first token.")
        self.first_token_stage_s = histogram(
            "first_token_stage_seconds", "The parts of the time to first token.", ["stage"]
        )
        self.tokens = TokenMetrics()
        registry.register(self.tokens)
        self.answer_s = histogram("answer_seconds", "From a request to its answer's end.")
        self.transfer_s = histogram("kv_transfer_seconds", "One read of KV.")
        self.transfer_bytes = histogram("kv_transfer_bytes", "One read of KV.", buckets=BYTES)
        self.answers = counter("answers", "Answers that ended.", ["outcome"])
        self.errors = counter("request_errors", "Requests that got an error.", ["code"])
        self.prompt_tokens = counter("prompt_tokens", "Of answers that began.")
        self.cached_tokens = counter("cached_prompt_tokens", "Those found in a prefix cache.")
        self.failovers = counter("failovers", "Times that an answer had to move on.", ["kind"])
        self._active = gauge("answers_active", "Answers under way or waiting.")
        self._ready = gauge("ready", "1 while /ready answers 200.")
        for kind in FAILOVERS:
            self.failovers.labels(kind)

    def render(self, workers: Sequence[Json], num_answers: int, is_ready: bool) -> bytes:
        self._active.set(num_answers)
        self._ready.set(is_ready)
        return generate_latest(self._registry) + generate_latest(_Workers(workers))


@dataclass
class _Workers(Collector):
    workers: Sequence[Json]

    def collect(self) -> Iterator[Metric]:
        def gauge(name: str, meaning: str, *labels: str) -> GaugeMetricFamily:
            return GaugeMetricFamily(f"pdmesh_worker_{name}", meaning, labels=[*who, *labels])

        def counter(name: str, meaning: str, *labels: str) -> CounterMetricFamily:
            return CounterMetricFamily(f"pdmesh_worker_{name}", meaning, labels=[*who, *labels])

        who = "worker", "role"
        plain: dict[str, GaugeMetricFamily | CounterMetricFamily] = {}
        plain |= {name: gauge(name, meaning) for name, meaning in WORKER_GAUGES.items()}
        plain |= {name: counter(name, meaning) for name, meaning in WORKER_COUNTERS.items()}
        ready = gauge("ready", "1 while it answers and takes requests.")
        pages = gauge("pages", "Pages or state slots.", "pool", "state")
        pairs = gauge("pairings", "A decode worker's prefill peers.", "state")
        fallbacks = counter("fallbacks", "Times that it fell back.", "kind")
        # Two incarnations can share an id for a moment. A series must appear once.
        by_name = {(w["id"], w["role"]): w for w in sorted(self.workers, key=_is_ready)}
        for name, worker in by_name.items():
            ready.add_metric(name, _is_ready(worker))
            for key, family in plain.items():
                family.add_metric(name, worker[key])
            for pool in worker["pools"]:
                held = {state: pool[state] for state in ("in_use", "cached", "quarantined")}
                for state, count in (held | {"free": pool["total"] - sum(held.values())}).items():
                    pages.add_metric([*name, pool["name"], state], count)
            states = [pairing["state"] for pairing in worker["pairings"]]
            for state in set(states):
                pairs.add_metric([*name, state], states.count(state))
            for kind, count in worker["fallbacks"].items():
                fallbacks.add_metric([*name, kind], count)
        yield from (ready, *plain.values(), pages, pairs, fallbacks)


def _is_ready(worker: Json) -> bool:
    return bool(worker["state"] == "ready")
