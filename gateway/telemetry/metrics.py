"""What `/metrics` reports: this gateway's own figures, and each worker's."""

import math
from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence, Set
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

from pdmesh.errors import RequestError

from ..request import Json

STEPS_IN_A_DECADE = (1, 1.5, 2, 3, 5, 7)
SECONDS_BUCKETS = [float(f"{step}e{power}") for power in range(-3, 3) for step in STEPS_IN_A_DECADE]
BYTES_BUCKETS = [4**power for power in range(6, 16)]
MAX_LATEST_SAMPLES = 16384
FAILOVER_KINDS = ("worker_lost", "handoff_failed", "handed_over")

WORKER_LABELS = ("worker", "role", "model")
# The keys of these two tables are the figures' names in `/mesh`.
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
    "guesses_checked": "Draft tokens that were checked.",
    "guesses_accepted": "Draft tokens that were accepted.",
}


class TokenCounts:
    """The figures that every token updates. The library's types would take three locks for it."""

    def __init__(self) -> None:
        self.num_first_tokens = 0
        self.itl_counts = [0] * (len(SECONDS_BUCKETS) + 1)
        self.itl_total_s = 0.0
        self.latest_ttfts_s: deque[float] = deque(maxlen=MAX_LATEST_SAMPLES)
        self.latest_itls_s: deque[float] = deque(maxlen=MAX_LATEST_SAMPLES)
        """The history takes its quantiles from these, and empties them."""

    def observe_first_token(self, ttft_s: float) -> None:
        self.num_first_tokens += 1
        self.latest_ttfts_s.append(ttft_s)

    def observe_itl(self, seconds: float) -> None:
        self.itl_counts[bisect_left(SECONDS_BUCKETS, seconds)] += 1
        self.itl_total_s += seconds
        self.latest_itls_s.append(seconds)


class _TokenMetrics(Collector):
    def __init__(self) -> None:
        self.by_model: defaultdict[str, TokenCounts] = defaultdict(TokenCounts)

    def collect(self) -> Iterator[Metric]:
        meaning = "ITL: the time between two tokens of an answer."
        itl = HistogramMetricFamily("pdmesh_token_gap_seconds", meaning, labels=["model"])
        tokens = CounterMetricFamily("pdmesh_answer_tokens", "Tokens generated.", labels=["model"])
        bounds = list(map(floatToGoString, [*SECONDS_BUCKETS, math.inf]))
        for name, counts in self.by_model.items():
            buckets = list(zip(bounds, accumulate(counts.itl_counts), strict=True))
            itl.add_metric([name], buckets, counts.itl_total_s)
            tokens.add_metric([name], counts.num_first_tokens + sum(counts.itl_counts))
        yield from (itl, tokens)


class Metrics:
    """A `model` label is a served model's name or is empty, whatever clients and workers say."""

    def __init__(self) -> None:
        registry = CollectorRegistry()
        self._registry = registry
        ProcessCollector(registry=registry)
        by_model = ["model"]
        counter = partial(Counter, namespace="pdmesh", registry=registry)
        gauge = partial(Gauge, namespace="pdmesh", registry=registry)
        histogram = partial(
            Histogram, namespace="pdmesh", registry=registry, buckets=SECONDS_BUCKETS
        )
        self.ttft_s = histogram(
            "time_to_first_token_seconds", "TTFT: the time to the first token.", by_model
        )
        self.ttft_stage_s = histogram(
            "first_token_stage_seconds", "The parts of the time to first token.", ["model", "stage"]
        )
        self.tokens = _TokenMetrics()
        registry.register(self.tokens)
        self.answer_s = histogram("answer_seconds", "From a request to its answer's end.", by_model)
        self.transfer_s = histogram("kv_transfer_seconds", "The time of one read of KV.", by_model)
        self.transfer_bytes = histogram(
            "kv_transfer_bytes", "The size of one read of KV.", by_model, buckets=BYTES_BUCKETS
        )
        self.answers = counter("answers", "Answers that ended.", ["model", "outcome"])
        self._errors = counter("request_errors", "Requests that got an error.", ["model", "code"])
        self.prompt_tokens = counter(
            "prompt_tokens", "Prompt tokens of the answers that began.", by_model
        )
        self.cached_tokens = counter(
            "cached_prompt_tokens", "Prompt tokens found in a prefix cache.", by_model
        )
        self.failovers = counter(
            "failovers", "Times that an answer had to move on.", ["model", "kind"]
        )
        self.wanted_workers = gauge(
            "workers_wanted", "Workers that would meet the latency targets.", ["model", "role"]
        )
        self._active = gauge("answers_active", "Answers running or waiting.", by_model)
        self._model_ready = gauge("model_ready", "1 while the model can be served.", by_model)
        self._ready = gauge("ready", "1 while /ready answers 200.")

    def count_error(self, error: RequestError) -> None:
        self._errors.labels(error.model_name, error.code.name.lower()).inc()

    def render(self, models: Sequence[Json], workers: Sequence[Json], is_ready: bool) -> bytes:
        """Takes the models' and the workers' entries in `/mesh`."""
        for model in models:
            self._active.labels(model["name"]).set(model["answers_active"])
            self._model_ready.labels(model["name"]).set(1 if model["ready"] else 0)
        self._ready.set(1 if is_ready else 0)
        of_workers = _WorkerMetrics(workers, {model["name"] for model in models})
        return generate_latest(self._registry) + generate_latest(of_workers)


class ModelMetrics:
    """One model's series, which start at zero. An answer then has no label to look up for them."""

    def __init__(self, metrics: Metrics, model_name: str) -> None:
        self.model_name = model_name
        self.tokens = metrics.tokens.by_model[model_name]
        self.ttft_s = metrics.ttft_s.labels(model_name)
        self.answer_s = metrics.answer_s.labels(model_name)
        self.transfer_s = metrics.transfer_s.labels(model_name)
        self.transfer_bytes = metrics.transfer_bytes.labels(model_name)
        self.prompt_tokens = metrics.prompt_tokens.labels(model_name)
        self.cached_tokens = metrics.cached_tokens.labels(model_name)
        self.ttft_stage_s = partial(metrics.ttft_stage_s.labels, model_name)
        self.answers = partial(metrics.answers.labels, model_name)
        self.failovers = partial(metrics.failovers.labels, model_name)
        for kind in FAILOVER_KINDS:
            self.failovers(kind)


@dataclass
class _WorkerMetrics(Collector):
    """Turns the workers' entries in `/mesh` into metrics."""

    workers: Sequence[Json]
    served_names: Set[str]

    def collect(self) -> Iterator[Metric]:
        figures: dict[str, GaugeMetricFamily | CounterMetricFamily] = {}
        figures |= {name: _worker_gauge(name, text) for name, text in WORKER_GAUGES.items()}
        figures |= {name: _worker_counter(name, text) for name, text in WORKER_COUNTERS.items()}
        ready = _worker_gauge("ready", "1 while the worker answers and takes requests.")
        unused = _worker_gauge("unused", "1 while this gateway has a reason not to use the worker.")
        figures["busy_s"] = _worker_counter("busy_seconds", "Time spent in model steps.")
        pages = _worker_gauge("pages", "Pages or state slots.", "pool", "state")
        pairings = _worker_gauge("pairings", "A decode worker's prefill peers.", "state")
        fallbacks = _worker_counter("fallbacks", "Times that the worker fell back.", "kind")
        # Two incarnations can share an id for a moment. A series must appear once, so a ready
        # incarnation, which sorts last, replaces the other.
        ready_last = sorted(self.workers, key=_is_ready)
        by_labels = {self._labels(worker): worker for worker in ready_last}
        for labels, worker in by_labels.items():
            ready.add_metric(labels, 1 if _is_ready(worker) else 0)
            unused.add_metric(labels, 1 if worker["unused_reason"] else 0)
            for name, family in figures.items():
                family.add_metric(labels, worker[name])
            for pool in worker["pools"]:
                for state, count in _pages_by_state(pool).items():
                    pages.add_metric([*labels, pool["name"], state], count)
            states = [pairing["state"] for pairing in worker["pairings"]]
            for state in set(states):
                pairings.add_metric([*labels, state], states.count(state))
            for kind, count in worker["fallbacks"].items():
                fallbacks.add_metric([*labels, kind], count)
        yield from (ready, unused, *figures.values(), pages, pairings, fallbacks)

    def _labels(self, worker: Json) -> tuple[str, str, str]:
        model_name = worker["model"] if worker["model"] in self.served_names else ""
        return worker["id"], worker["role"], model_name


def _worker_gauge(name: str, meaning: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"pdmesh_worker_{name}", meaning, labels=[*WORKER_LABELS, *labels])


def _worker_counter(name: str, meaning: str, *labels: str) -> CounterMetricFamily:
    return CounterMetricFamily(f"pdmesh_worker_{name}", meaning, labels=[*WORKER_LABELS, *labels])


def _pages_by_state(pool: Json) -> dict[str, int]:
    held = {state: pool[state] for state in ("in_use", "cached", "quarantined")}
    return held | {"free": pool["total"] - sum(held.values())}


def _is_ready(worker: Json) -> bool:
    return bool(worker["state"] == "ready")
