"""The parts of a recipe that are not a process's settings."""

import re
from typing import Annotated, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from pdmesh.config.values import Count, Seconds, Text, Whole

DEFAULT_CPUS_PER_GPU = 4


def _as_list(value: object) -> object:
    """Accepts one number, a list, or numbers with x or commas between them."""
    if isinstance(value, str):
        return re.split(r"\s*[x,]\s*", value.strip())
    return value if isinstance(value, list) else [value]


Counts = Annotated[list[Count], BeforeValidator(_as_list)]
Rates = Annotated[list[Annotated[float, Field(gt=0)]], BeforeValidator(_as_list)]
Name = Annotated[str, Field(pattern=r"^[a-z]([a-z0-9-]{0,30}[a-z0-9])?$")]
Word = Annotated[str, Field(pattern=r"^[\w.:/,+=@-]+$")]
Phase = Literal["both", "prefill", "decode"]
LongRows = Literal["error", "scale", "clip", "skip"]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)


class Resources(Section):
    """The cluster that the recipe is written for."""

    nodes: Count | None = None
    """The cluster has this many nodes. By default it has as many as the ranks need."""
    gpus_per_node: Whole = 0
    """Each node has this many GPUs. With none, workers run on CPUs."""
    cpus_per_rank: Count | None = None
    """Slurm, Kubernetes and Ray reserve this many CPUs for each rank. The default is 1, or 4 with
    GPUs."""
    memory_per_rank_gb: Count | None = None
    """Slurm and Kubernetes reserve this many GiB of the host's memory for each rank. By default
    Kubernetes requests 2, or 16 with GPUs, and a Slurm job with GPUs takes all of it."""
    partition: Word | None = None
    """The Slurm job runs in this partition."""
    account: Word | None = None
    """The Slurm job is charged to this account."""
    time_limit: Word | None = None
    """The Slurm job has this time limit, such as 4:00:00."""
    rdma_resource: Word | None = None
    """Kubernetes offers RDMA devices under this name, such as rdma/hca."""

    @property
    def reserved_cpus(self) -> int:
        return self.cpus_per_rank or (DEFAULT_CPUS_PER_GPU if self.gpus_per_node else 1)


class Benchmark(Section):
    """A load of random prompts at each concurrency and rate, or a recorded trace."""

    model: Text | None = None
    """The requests ask for the model of this name. The default is the first that is served."""
    input_len: Count = 256
    """Each prompt has this many tokens."""
    output_len: Count = 64
    """Each answer has this many tokens."""
    length_ratio: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Each length is drawn between this fraction of `input_len` or `output_len` and all of it."""
    concurrency: Counts = []
    """At most this many requests run at once. The default is 8, or no limit with a rate or a
    trace."""
    rate: Rates = []
    """This many requests arrive each second, at random times. By default each is sent as soon as
    the concurrency allows."""
    requests: Count | None = None
    """Each point sends this many requests. The default is `requests_per_client` times the
    concurrency, or 100 if the concurrency has no limit. Of a trace, this many of the earliest rows
    are taken, and by default all."""
    requests_per_client: Count = 3
    """Without `requests`, each point sends this many times its concurrency."""
    trace: Text | None = None
    """This file is replayed. It has the columns of Mooncake's, Azure's, BurstGPT's or
    Qwen-Bailian's traces."""
    long_rows: LongRows = "error"
    """If some of a trace's rows exceed the context, `scale` shrinks every row by one factor, `clip`
    shortens those rows, and `skip` leaves them out."""
    context_length: Annotated[int, Field(ge=2)] | None = None
    """A trace's rows must fit in this many tokens, as well as in the context that the server
    states."""
    phase: Phase = "both"
    """`prefill` asks for one token. `decode` repeats one prompt that the caches then hold."""
    ttft_limit_ms: Seconds = 3000.0
    """A request counts towards goodput only if its TTFT is within this time."""
    gap_limit_ms: Seconds = 150.0
    """A request counts towards goodput only if its longest ITL is within this time."""
    vocab_size: Annotated[int, Field(ge=2)] | None = None
    """Prompts use token ids below this. The default is the model's vocabulary size, or 32,000 for
    a server given by URL."""
    seed: int | None = None
    """A seed repeats the same prompts. By default they are new each time, so no cache has them."""

    @model_validator(mode="after")
    def _trace_stands_alone(self) -> Self:
        shaping = {"input_len", "output_len", "length_ratio", "rate", "phase"}
        if self.trace and (clashes := shaping & self.model_fields_set):
            raise ValueError(
                f"a trace has its own lengths and times, so {min(clashes)} can't apply"
            )
        if not self.trace and (self.long_rows != "error" or self.context_length):
            name = "context_length" if self.context_length else "long_rows"
            raise ValueError(f"{name} is for a trace only")
        return self

    @property
    def answer_tokens(self) -> int:
        return 1 if self.phase == "prefill" else self.output_len


class Evaluation(Section):
    """Questions with known answers."""

    task: Literal["gsm8k", "gpqa", "longbench_v2"]
    """The questions come from GSM8K, GPQA Diamond or LongBench v2."""
    model: Text | None = None
    """The requests ask for the model of this name. The default is the first that is served."""
    data: Text | None = None
    """The questions are read from this .jsonl, .json, .csv, .tsv or .parquet file, which has the
    data set's own columns. By default they come from the Hugging Face hub."""
    examples: Count | None = None
    """Only this many of the first questions are asked."""
    shots: Whole | None = None
    """This many worked examples come before each GSM8K question. The default is 5."""
    shots_data: Text | None = None
    """The worked examples are read from this file. By default they come from the end of `data`,
    or without it from the hub's training set."""
    chat: bool = False
    """GSM8K is asked through the chat template, with the shots as earlier turns."""
    max_tokens: Count = 512
    """Each answer has at most this many tokens, as far as the context allows."""
    max_context_characters: Count | None = None
    """A LongBench text with more characters than this loses its middle."""
    concurrency: Count = 16
    """At most this many requests run at once."""
    repeat: Count = 1
    """Each question is asked this many times, each time with another seed."""
    temperature: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0.0
    """Each request has this `temperature`."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Each request has this `top_p`."""
    top_k: Whole = 0
    """Each request has this `top_k`."""

    @model_validator(mode="after")
    def _options_fit_the_task(self) -> Self:
        owners = dict.fromkeys(["shots", "shots_data", "chat"], "gsm8k")
        owners["max_context_characters"] = "longbench_v2"
        values = self.model_dump()
        for name, task in owners.items():
            if values[name] and self.task != task:
                raise ValueError(f"{name} is for {task} only")
        return self


class Steps(Section):
    """A range of a worker's model steps, which count from zero."""

    start_step: Whole
    """Recording starts with this step."""
    stop_step: Count
    """Recording stops before this step."""

    @model_validator(mode="after")
    def _rises(self) -> Self:
        if self.stop_step <= self.start_step:
            raise ValueError("stop_step must be above start_step")
        return self


class Profiling(Section):
    """What `pdmesh run` records while its job runs."""

    type: Literal["torch", "nsys"] = "torch"
    """This profiler records the steps."""
    prefill: Steps | None = None
    """Each prefill worker records from `start_step` to `stop_step`."""
    decode: Steps | None = None
    """Each decode worker records from `start_step` to `stop_step`."""
    aggregated: Steps | None = None
    """Each aggregated worker records from `start_step` to `stop_step`."""

    @property
    def roles(self) -> set[str]:
        """The roles that have steps to record."""
        return set(self.model_dump(exclude={"type"}, exclude_none=True))


class GroupKeys(Section):
    """The keys that a group of workers has beside its settings."""

    name: Name | None = None
    """The group's workers are called NAME-0, NAME-1 and so on. The default is the role."""
    count: Annotated[int, Field(ge=0, le=4096)] = 1
    """The group has this many workers. With no prefill workers, the mesh is aggregated."""


SECTIONS: dict[str, type[Section]] = {
    "resources": Resources,
    "benchmark": Benchmark,
    "evaluation": Evaluation,
    "profiling": Profiling,
}
