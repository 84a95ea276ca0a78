"""The parts of a recipe that are not a process's settings."""

import re
from typing import Annotated, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from pdmesh.config.settings import Count, Seconds, Text


def _several(value: object) -> object:
    """One number, a list, or the numbers with x or commas between them."""
    if isinstance(value, str):
        return re.split(r"\s*[x,]\s*", value.strip())
    return value if isinstance(value, list) else [value]


Counts = Annotated[list[Count], BeforeValidator(_several)]
Rates = Annotated[list[Annotated[float, Field(gt=0)]], BeforeValidator(_several)]
Whole = Annotated[int, Field(ge=0, lt=2**31)]
Name = Annotated[str, Field(pattern=r"^[a-z]([a-z0-9-]{0,30}[a-z0-9])?$")]
Word = Annotated[str, Field(pattern=r"^[\w.:/,+=@-]+$")]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)


class Resources(Section):
    """The cluster that it is written for."""

    nodes: Count | None = None
    """By default, as many as its ranks need."""
    gpus_per_node: Whole = 0
    """With none, workers run on CPUs."""
    cpus_per_rank: Count | None = None
    """What Slurm, Kubernetes and Ray reserve for each rank. By default 1, or with GPUs 4."""
    partition: Word | None = None
    """Slurm's."""
    account: Word | None = None
    """Slurm's."""
    time_limit: Word | None = None
    """Slurm's, such as 4:00:00."""
    rdma_resource: Word | None = None
    """The name under which Kubernetes offers RDMA devices, such as rdma/hca."""

    @property
    def reserved_cpus(self) -> int:
        return self.cpus_per_rank or (4 if self.gpus_per_node else 1)


class Benchmark(Section):
    """A load of random prompts at each concurrency and rate, or a recorded trace."""

    input_len: Count = 256
    """Tokens in each prompt."""
    output_len: Count = 64
    """Tokens in each answer."""
    length_ratio: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Lengths are drawn from this share of those two, up to all of them."""
    concurrency: Counts = []
    """Most requests at a time. By default 8, and with a rate or a trace no limit."""
    rate: Rates = []
    """Requests a second, at random times. By default each is sent as soon as it may be."""
    requests: Count | None = None
    """At each point. By default `requests_per_client` times the concurrency, or else 100."""
    requests_per_client: Count = 3
    """See `requests`."""
    trace: Text | None = None
    """A file to replay, with `timestamp` in ms, `input_length`, `output_length` and optionally
    `hash_ids` of 512-token blocks in a JSON object on each line."""
    phase: Literal["both", "prefill", "decode"] = "both"
    """`prefill` asks for one token. `decode` repeats one prompt that the caches then hold."""
    ttft_limit_ms: Seconds = 3000.0
    """A request counts towards goodput if its first token comes within this time."""
    gap_limit_ms: Seconds = 150.0
    """And if no gap between its events is longer than this."""
    vocab_size: Annotated[int, Field(ge=2)] | None = None
    """Prompts use ids below this. By default the model's, or for a URL 32,000."""
    seed: int | None = None
    """Repeats the same prompts. By default they are new each time, so that no cache has them."""

    @model_validator(mode="after")
    def _trace_stands_alone(self) -> Self:
        shaping = {"input_len", "output_len", "length_ratio", "rate", "phase"}
        if self.trace and (clashes := shaping & self.model_fields_set):
            raise ValueError(
                f"a trace has its own lengths and times, so {min(clashes)} can't apply"
            )
        return self

    @property
    def answer_tokens(self) -> int:
        return 1 if self.phase == "prefill" else self.output_len


class Evaluation(Section):
    """Questions with known answers."""

    task: Literal["gsm8k", "gpqa", "longbench_v2"]
    """GSM8K, GPQA Diamond or LongBench v2."""
    data: Text | None = None
    """A .jsonl, .json, .csv or .parquet file with the data set's own columns. By default the
    Hugging Face hub's."""
    examples: Count | None = None
    """Only the first so many."""
    shots: Whole | None = None
    """Worked examples before each GSM8K question. By default 5."""
    shots_data: Text | None = None
    """Where those come from. By default the hub's training set, or the end of `data`."""
    chat: bool = False
    """Ask GSM8K through the chat template, with the shots as earlier turns."""
    max_tokens: Count = 512
    """In each answer, as far as the context allows."""
    max_context_characters: Count | None = None
    """A longer LongBench text loses its middle."""
    concurrency: Count = 16
    """Requests at a time."""
    repeat: Count = 1
    """Times that each is asked, with another seed."""
    temperature: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0.0
    """As in a request."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """As in a request."""
    top_k: Whole = 0
    """As in a request."""

    @model_validator(mode="after")
    def _options_fit_the_task(self) -> Self:
        owners = dict.fromkeys(["shots", "shots_data", "chat"], "gsm8k")
        owners["max_context_characters"] = "longbench_v2"
        for name, task in owners.items():
            if getattr(self, name) and self.task != task:
                raise ValueError(f"{name} is for {task} only")
        return self


class Steps(Section):
    """A range of a worker's model steps, which count from zero."""

    start_step: Whole
    """The first that is recorded."""
    stop_step: Count
    """The first after it that is not."""

    @model_validator(mode="after")
    def _rises(self) -> Self:
        if self.stop_step <= self.start_step:
            raise ValueError("stop_step must be above start_step")
        return self


class Profiling(Section):
    """What `pdmesh run` records while its job runs."""

    type: Literal["torch", "nsys"] = "torch"
    """The profiler."""
    prefill: Steps | None = None
    """Each prefill worker's `start_step` and `stop_step`."""
    decode: Steps | None = None
    """The same for decode workers."""
    aggregated: Steps | None = None
    """The same for aggregated workers."""


class GroupKeys(Section):
    """What a group of workers has beside its settings."""

    name: Name | None = None
    """Its workers are NAME-0, NAME-1 and so on. By default the role."""
    count: Annotated[int, Field(gt=0, le=4096)] = 1
    """Workers in the group."""


SECTIONS: dict[str, type[Section]] = {
    "resources": Resources,
    "benchmark": Benchmark,
    "evaluation": Evaluation,
    "profiling": Profiling,
}
