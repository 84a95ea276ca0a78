"""The settings of prefill and decode workers, and the sizes that follow from them."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from pdmesh.config.common import ServingSettings
from pdmesh.config.engine_args import EngineArgs
from pdmesh.config.rdma import RdmaDevices
from pdmesh.config.topics import Topic
from pdmesh.config.value_aliases import (
    DTYPE_ALIASES,
    KV_DTYPE_ALIASES,
    MODEL_IMPL_ALIASES,
    SPECULATION_ALIASES,
)
from pdmesh.config.values import (
    Count,
    CpuList,
    Endpoint,
    NumberList,
    PortRange,
    Seconds,
    StepRange,
    Text,
    Whole,
    split_endpoint,
)
from pdmesh.errors import StartupError


def _lower(name: object) -> object:
    return name.lower() if isinstance(name, str) else name


EngineName = Annotated[Literal["pdmesh", "vllm"], BeforeValidator(_lower)]
"""Letter case is ignored, since people write `vLLM` as often as `vllm`."""
Ranks = Annotated[int, Field(gt=0, le=1024)]
Fraction = Annotated[float, Field(gt=0, le=1)]
Ratio = Annotated[float, Field(gt=0, allow_inf_nan=False)]
DraftSteps = Annotated[int, Field(gt=0, le=64)]
VerifiedTokens = Annotated[int, Field(gt=1, le=65)]
TransportName = Literal["auto", "mooncake", "mooncake_tcp", "nixl", "grpc", "fake"]
Backend = Literal["auto", "torch", "native", "triton"]
FloatType = Literal["auto", "float32", "bfloat16", "float16"]
ModelImpl = Literal["auto", "native", "transformers"]
Speculation = Literal["none", "ngram", "nextn"]
StateStrategy = Literal["auto", "no_buffer", "extra_buffer"]

DEFAULT_DRAFT_TOKENS = {"none": 0, "nextn": 3, "ngram": 7}
SLOTS_WITH_CHECKPOINTS = 3
DEFAULT_MEM_FRACTION = 0.85


def _divide_up(total: int, parts: int) -> int:
    return (total + parts - 1) // parts


def _is_builtin(known: ValidationInfo) -> bool:
    """vLLM's limits differ from the built-in engine's, and the recipe rules check those."""
    return known.data.get("engine") != "vllm"


def _parallel_sizes(known: ValidationInfo) -> "WorkerSettings | None":
    """Returns the settings so far, unless a size among them is already refused."""
    sizes = {"tensor_parallel_size", "data_parallel_size", "enable_dp_attention"}
    return WorkerSettings.model_construct(**known.data) if sizes <= known.data.keys() else None


class WorkerSettings(ServingSettings):
    """The settings that prefill and decode workers share.

    A validator sees only the settings that are declared above its own, so their order matters.
    """

    worker_id: Annotated[Text | None, Topic.LOGS] = None
    """Logs, traces and `/mesh` call the worker by this name. By default it is the role and a random
    suffix."""
    revision: Annotated[str, Topic.MODEL] = ""
    """Only workers with the same label pair, so that new weights can run beside old ones. To choose
    a revision on the hub, use `model_revision`."""
    engine: Annotated[EngineName, Topic.ENGINE] = "pdmesh"
    """This [engine](engines.md) computes the model."""
    engine_python: Annotated[Text | None, Topic.ENGINE] = None
    """The worker runs under this Python interpreter, which must have both pdmesh and the engine
    installed. By default it runs under pdmesh's own."""
    engine_args: Annotated[EngineArgs | None, Topic.ENGINE] = None
    """vLLM gets these further flags, such as `--enforce-eager --quantization fp8`. A recipe may
    also give them as a list or as a mapping."""
    allow_untested_engine: Annotated[bool, Topic.ENGINE] = False
    """The worker starts even if pdmesh has never run with the engine's version."""
    model_impl: Annotated[ModelImpl, MODEL_IMPL_ALIASES, Topic.MODEL] = "auto"
    """`native` builds the model with the engine's own code, and `transformers` with
    [that library's](transformers.md). `auto` is `native` if the engine has the architecture."""
    device: Annotated[Text, Topic.HARDWARE] = "cpu"
    """The model and the KV cache live on this torch device. `auto` is `cuda` where there is a GPU,
    and is the default for vLLM."""
    dtype: Annotated[FloatType, DTYPE_ALIASES, Topic.MODEL] = "auto"
    """The model [computes](precision.md) in this type. `auto` is float32 on a CPU and bfloat16
    elsewhere."""
    weight_dtype: Annotated[Literal["auto", "int8", "int4"], Topic.MODEL] = "auto"
    """`auto` keeps the weights as they are stored. `int8` and `int4` quantise float weights as they
    load, which decodes faster on a CPU. Only workers with the same value pair."""
    activation_dtype: Annotated[Literal["auto", "int8"], Topic.MODEL] = "auto"
    """`auto` follows `dtype`. `int8` rounds the inputs of layers with integer weights, which is
    faster for prompts and batches. It needs `weight_dtype` and the native CPU kernels. Only workers
    with the same value pair."""
    attention_backend: Annotated[Backend, Topic.HARDWARE] = "auto"
    """These kernels run attention and the linear layers. `auto` is `native` on a CPU and `triton`
    on a GPU."""
    prefill_attention_backend: Annotated[Backend, Topic.HARDWARE] = "auto"
    """These kernels run attention over prompts. `auto` follows `attention_backend`."""
    decode_attention_backend: Annotated[Backend, Topic.HARDWARE] = "auto"
    """These kernels run attention in decode steps. `auto` follows `attention_backend`."""
    tensor_parallel_size: Annotated[Ranks, Topic.PARALLELISM] = 1
    """The model is split over this many ranks, each of which is a process. On GPUs, rank r takes
    the r-th device from `device` on."""
    data_parallel_size: Annotated[Ranks, Topic.PARALLELISM] = 1
    """The worker runs this many replicas. Each has `tensor_parallel_size` ranks, and the worker's
    limits in full."""
    enable_dp_attention: Annotated[bool, Topic.PARALLELISM] = False
    """The replicas divide the `tensor_parallel_size` ranks and the worker's limits among
    themselves, instead of each having them in full."""
    expert_parallel_size: Annotated[Ranks, Topic.PARALLELISM] = 1
    """The experts are divided into this many sets. Each set is split over its share of the
    `tensor_parallel_size` ranks. For vLLM it is 1 or the number of all the worker's ranks."""
    ranks_per_node: Annotated[Ranks | None, Topic.PARALLELISM] = None
    """A node runs at most this many of the worker's ranks. Under Ray, Slurm and Kubernetes it runs
    one for each of its GPUs by default. A vLLM worker stays on one node."""
    nnodes: Annotated[Ranks | None, Topic.PARALLELISM] = None
    """The worker [spans](deployment.md#a-worker-on-several-nodes) this many nodes, which divide
    its ranks equally. It is another way to give `ranks_per_node`."""
    node_rank: Annotated[Whole, Topic.PARALLELISM] = 0
    """This is the node's number within its worker. Node 0 takes the requests, and the others only
    run ranks."""
    dist_init_addr: Annotated[Endpoint | None, Topic.NETWORK] = None
    """The worker's other nodes join node 0 at this HOST or HOST:PORT."""
    dist_init_port: Annotated[Annotated[int, Field(gt=0, le=65535)], Topic.NETWORK] = 29501
    """Node 0 listens for the other nodes on this port, unless `dist_init_addr` has one."""
    join_timeout_s: Annotated[Seconds, Topic.FAILURES] = 600.0
    """A node exits if it has waited this long for the worker's other nodes to start."""
    cpus: Annotated[CpuList | None, Topic.HARDWARE] = None
    """The worker is pinned to these CPUs, such as `0-3,8` (Linux only). By default it may use
    any."""
    num_threads: Annotated[Count | None, Topic.HARDWARE] = None
    """The worker's ranks share this many compute threads. By default there is one for each core
    that the worker may use."""
    borrow_cores: Annotated[bool, Topic.HARDWARE] = True
    """The worker also computes on another worker's cores while that one is
    [idle](running.md#idle-cores)."""
    page_size: Annotated[Count, Topic.KV_CACHE] = 16
    """A page of the KV cache holds this many tokens. vLLM calls it a block, and has its own
    default."""
    kv_layout: Annotated[Literal["nhd", "hnd", "vectorized_5d"], Topic.KV_CACHE] = "nhd"
    """A page of the KV cache keeps its elements in this order."""
    kv_cache_dtype: Annotated[Literal[FloatType, "fp8_e4m3"], KV_DTYPE_ALIASES, Topic.KV_CACHE] = (
        "auto"
    )
    """The KV cache is stored in this type. `auto` follows `dtype`."""
    mem_fraction_static: Annotated[Fraction | None, Topic.KV_CACHE] = None
    """A rank's weights and pools fill this fraction of its memory. By default they stay within
    0.85, and on a CPU the KV pool also stays within 65,536 tokens. `up` lowers it for workers that
    [share a GPU](memory.md#a-ranks-share)."""
    host_ranks: Annotated[Count | None, Topic.KV_CACHE] = None
    """This many ranks, counting those of all workers, share the host's memory. By default a worker
    counts only its own, and `up` counts those of all its CPU workers."""
    max_total_tokens: Annotated[Count | None, Topic.KV_CACHE] = None
    """The KV pool holds this many tokens. By default it takes the memory that
    `mem_fraction_static` leaves."""
    prefix_cache: Annotated[bool, Topic.KV_CACHE] = True
    """The worker keeps computed pages for later prompts with the same prefix."""
    max_mamba_cache_size: Annotated[Count | None, Topic.STATES] = None
    """The pool of recurrent states has this many slots. By default `mamba_full_memory_ratio` sizes
    it."""
    mamba_full_memory_ratio: Annotated[Ratio | None, Topic.STATES] = None
    """The state pool gets this many times the KV cache's memory. By default the ratio is 0.9, and
    on a CPU there are no more slots than `max_running_requests` need."""
    mamba_scheduler_strategy: Annotated[StateStrategy, Topic.STATES] = "auto"
    """`no_buffer` gives a request 1 state slot. `extra_buffer` gives it 3, so that it can
    checkpoint its state for the prefix cache. `auto` is `extra_buffer` if `prefix_cache` is on."""
    mamba_track_interval: Annotated[Count | None, Topic.STATES] = None
    """A state is checkpointed every so many tokens, which must be a multiple of `page_size`. The
    default is 256, rounded up to whole pages."""
    mamba_ssm_dtype: Annotated[FloatType, Topic.STATES] = "auto"
    """The recurrent state is stored in this type. `auto` is the checkpoint's type, or float32."""
    speculative_algorithm: Annotated[Speculation, SPECULATION_ALIASES, Topic.SPECULATION] = "none"
    """`ngram` looks draft tokens up in the request's own text, and `nextn` takes them from the
    checkpoint's MTP head. Only decode workers draft, and prefill workers need no setting for it."""
    speculative_num_steps: Annotated[DraftSteps | None, Topic.SPECULATION] = None
    """A request gets at most this many draft tokens in one step. The default is 3 for `nextn` and 7
    for `ngram`."""
    speculative_num_draft_tokens: Annotated[VerifiedTokens | None, Topic.SPECULATION] = None
    """One step verifies at most this many tokens of a request, counting the token before its draft
    tokens. So it is `speculative_num_steps` plus 1, and the stricter of the two holds."""
    context_length: Annotated[Count | None, Topic.MODEL] = None
    """A request's prompt and output together have at most this many tokens. The default is the
    model's limit. The size of the KV pool also caps it."""
    chunked_prefill_size: Annotated[Count | None, Topic.SCHEDULING] = None
    """One step computes at most this many prompt tokens. The default is 256 on a CPU and 8,192
    elsewhere."""
    max_running_requests: Annotated[Count, Topic.SCHEDULING] = 64
    """At most this many requests run at once, and the others wait."""
    max_queued_requests: Annotated[Count, Topic.SCHEDULING] = 1024
    """At most this many requests wait on the worker, and further ones are refused."""
    queue_timeout_s: Annotated[Seconds, Topic.SCHEDULING] = 600.0
    """A request that has waited this long for pages is refused."""
    watchdog_timeout_s: Annotated[Seconds, Topic.FAILURES] = 300.0
    """The worker exits if one model step, or its event loop, is stuck for this long."""
    drain_timeout_s: Annotated[Seconds, Topic.FAILURES] = 600.0
    """After SIGTERM, requests that can't move to another worker have this long to finish."""
    transport: Annotated[TransportName, Topic.KV_TRANSFER] = "auto"
    """KV pages move over this transport. `auto` prefers RDMA, then NIXL, then Mooncake over TCP,
    then gRPC. With `fake`, which is for benchmarks, a decode worker skips prompts and generates
    nonsense."""
    transport_ports: Annotated[PortRange | None, Topic.KV_TRANSFER] = None
    """The transport listens only on these ports, given as FIRST-LAST. By default it may use any."""
    rdma_devices: Annotated[RdmaDevices | None, Topic.KV_TRANSFER] = None
    """The node's GPUs take [these RDMA devices](deployment.md#rdma-devices) in turn, such as
    `mlx5_0,mlx5_1`, or as a JSON object says. By default each rank may use every device."""
    rdma_gid_index: Annotated[NumberList | None, Topic.KV_TRANSFER] = None
    """RDMA uses this GID index, or the node's GPUs take a list of them in turn. By default the
    transfer library chooses."""
    kv_conversion: Annotated[Literal["auto", "refuse"], Topic.KV_TRANSFER] = "auto"
    """`auto` converts KV for a peer with another page size, layout, type or parallelism. `refuse`
    doesn't pair with such a peer."""
    kv_staging: Annotated[Literal["auto", "always", "never"], Topic.KV_TRANSFER] = "auto"
    """This says whether KV is packed into a staging buffer before it moves. `auto` takes the
    cheaper way."""
    staging_buffer_mb: Annotated[Count, Topic.KV_TRANSFER] = 128
    """Each rank's staging buffer has this many MiB."""
    kv_checksum: Annotated[bool, Topic.KV_TRANSFER] = False
    """The decode worker verifies each handoff's KV by checksum, once it is in the pool. Either side
    can turn this on."""
    profile_steps: Annotated[StepRange | None, Topic.LOGS] = None
    """The worker profiles these model steps, given as START-STOP. Steps count from zero, and STOP
    is left out."""
    profile_dir: Annotated[Text, Topic.LOGS] = "."
    """Each rank writes its profile of `profile_steps` to this folder."""
    profiler: Annotated[Literal["torch", "nsys"], Topic.LOGS] = "torch"
    """This profiler records `profile_steps`. With `nsys` the worker only marks those steps, for the
    `nsys profile` command that runs it."""

    @property
    def num_ranks(self) -> int:
        copies = 1 if self.enable_dp_attention else self.data_parallel_size
        return self.tensor_parallel_size * copies

    @property
    def ranks_per_replica(self) -> int:
        return self.num_ranks // self.data_parallel_size

    @property
    def ranks_on_a_node(self) -> int:
        if self.nnodes:
            return self.num_ranks // self.nnodes
        return min(self.num_ranks, self.ranks_per_node or self.num_ranks)

    @property
    def num_nodes(self) -> int:
        return _divide_up(self.num_ranks, self.ranks_on_a_node)

    @property
    def first_gpu(self) -> int:
        index = self.device.partition(":")[2]
        return int(index) if index.isdecimal() else 0

    def ranks_of_node(self, node_rank: int) -> range:
        return range(node_rank * self.ranks_on_a_node, (node_rank + 1) * self.ranks_on_a_node)

    @property
    def first_node(self) -> tuple[str, int]:
        """The host and port at which the other nodes join. Raises StartupError if there is none."""
        if self.dist_init_addr is None:
            raise StartupError(
                f"this worker spans {self.num_nodes} nodes, so each needs --dist-init-addr with "
                "node 0's address, and its own --node-rank"
            )
        host, port = split_endpoint(self.dist_init_addr)
        return host, port or self.dist_init_port

    @property
    def is_profiled(self) -> bool:
        return self.engine == "pdmesh" and self.profile_steps is not None

    def per_replica(self, limit: int) -> int:
        """Returns one replica's share of a limit that was set for the worker."""
        return _divide_up(limit, self.data_parallel_size) if self.enable_dp_attention else limit

    @property
    def slots_per_request(self) -> int:
        strategy = self.mamba_scheduler_strategy
        if strategy == "extra_buffer" or (strategy == "auto" and self.prefix_cache):
            return SLOTS_WITH_CHECKPOINTS
        return 1

    @property
    def max_draft_tokens(self) -> int:
        limits = []
        if self.speculative_num_steps:
            limits.append(self.speculative_num_steps)
        if self.speculative_num_draft_tokens:
            limits.append(self.speculative_num_draft_tokens - 1)
        return min(limits, default=DEFAULT_DRAFT_TOKENS[self.speculative_algorithm])

    @model_validator(mode="wrap")
    @classmethod
    def _vllm_finds_its_device(cls, given: Any, validate: Callable[[Any], Self]) -> Self:
        if (
            not isinstance(given, dict)
            or _lower(given.get("engine")) != "vllm"
            or "device" in given
        ):
            return validate(given)
        settings = validate({**given, "device": "auto"})
        settings.model_fields_set.discard("device")  # A default doesn't count as given.
        return settings

    @field_validator("nnodes")
    @classmethod
    def _nodes_divide_ranks(cls, nnodes: int | None, known: ValidationInfo) -> int | None:
        if nnodes and (sizes := _parallel_sizes(known)):
            if sizes.num_ranks % nnodes:
                raise ValueError(f"it must divide the worker's {sizes.num_ranks} ranks")
            if sizes.ranks_per_node and sizes.num_nodes != nnodes:
                raise ValueError(
                    f"--ranks-per-node {sizes.ranks_per_node} makes it {sizes.num_nodes}"
                )
        return nnodes

    @field_validator("node_rank")
    @classmethod
    def _is_one_of_the_nodes(cls, node_rank: int, known: ValidationInfo) -> int:
        sizes = _parallel_sizes(known)
        if sizes and "nnodes" in known.data and node_rank >= sizes.num_nodes:
            raise ValueError(f"it counts from 0, and --nnodes is {sizes.num_nodes}")
        return node_rank

    @field_validator("activation_dtype")
    @classmethod
    def _has_integer_weights(cls, dtype: str, known: ValidationInfo) -> str:
        if dtype != "auto" and known.data.get("weight_dtype") == "auto" and _is_builtin(known):
            raise ValueError("it needs --weight-dtype int8 or int4")
        return dtype

    @field_validator("attention_backend")
    @classmethod
    def _has_int8_products(cls, backend: str, known: ValidationInfo) -> str:
        if backend not in ("auto", "native") and known.data.get("activation_dtype") == "int8":
            raise ValueError("--activation-dtype int8 needs the native kernels")
        return backend

    @field_validator("speculative_num_steps", "speculative_num_draft_tokens")
    @classmethod
    def _has_algorithm(cls, count: int | None, known: ValidationInfo) -> int | None:
        if count and known.data.get("speculative_algorithm") == "none":
            raise ValueError("it needs --speculative-algorithm")
        return count

    @field_validator("expert_parallel_size")
    @classmethod
    def _expert_sets_divide_ranks(cls, sets: int, known: ValidationInfo) -> int:
        ranks = known.data.get("tensor_parallel_size", sets)
        if _is_builtin(known) and ranks % sets:
            raise ValueError(f"it must divide --tensor-parallel-size {ranks}")
        return sets

    @field_validator("enable_dp_attention")
    @classmethod
    def _replicas_divide_ranks(cls, enabled: bool, known: ValidationInfo) -> bool:
        ranks = known.data.get("tensor_parallel_size", 1)
        replicas = known.data.get("data_parallel_size", 1)
        if enabled and _is_builtin(known) and ranks % replicas:
            raise ValueError(
                f"--data-parallel-size {replicas} must then divide --tensor-parallel-size {ranks}"
            )
        return enabled


class PrefillSettings(WorkerSettings):
    """Computes prompts for decode workers."""

    hold_timeout_s: Annotated[Seconds, Topic.FAILURES] = 60.0
    """Computed pages are held this long for a decode worker that has stopped reading them."""

    @field_validator("transport")
    @classmethod
    def _not_fake(cls, transport: str) -> str:
        if transport == "fake":
            raise ValueError("that is for decode workers only; with `up`, add --prefill 0")
        return transport


class DecodeSettings(WorkerSettings):
    """Generates tokens, from prompts that a prefill worker or this worker has computed."""

    max_pending_handoffs: Annotated[Count, Topic.SCHEDULING] = 16
    """At most this many requests hold pages while they wait for a prefill worker. A quarter of
    these places are kept for shorter or more urgent prompts, and for other API keys."""
    decode_extra_slots: Annotated[Whole | None, Topic.SCHEDULING] = None
    """Beside the running requests, this many may hold pages and a state slot while their KV is in
    transfer. The default is twice a replica's batch size if that is at most 32, and otherwise 0."""
    short_prompt_tokens: Annotated[Whole, Topic.ROUTING] = 64
    """With `gateway.local_prefill=auto`, a prompt counts as short if at most this many of its
    tokens are not in the decode worker's cache. The worker computes a longer prompt itself only if
    that saves at least the time of this many prompt tokens."""
    target_gap_ms: Annotated[Seconds, Topic.ROUTING] = 100.0
    """The decode worker paces the prompts that it computes itself, to keep the ITL of running
    requests within this time."""
    hold_first_token: Annotated[bool, Topic.SCHEDULING] = False
    """While other requests are decoding, the first token from a prefill worker is sent only when
    its request joins the batch. The wait for the transfer and for a step then adds to TTFT, and not
    to the first ITL."""
    overlap_scheduling: Annotated[bool | None, Topic.SCHEDULING] = None
    """Each decode step is queued while the one before it runs, so a new request may wait one step
    longer. By default this is on for a GPU, unless the worker speculates."""
    cuda_graphs: Annotated[bool, Topic.HARDWARE] = True
    """On a GPU, decode steps are replayed as CUDA graphs where the model allows it."""
    handshake_timeout_s: Annotated[Seconds, Topic.FAILURES] = 15.0
    """A handshake with a prefill worker, with its test read, fails after this long."""
    handoff_timeout_s: Annotated[Seconds, Topic.FAILURES] = 600.0
    """A handoff fails if its prefill worker sends nothing for this long, which includes the time in
    that worker's queue."""
    transfer_timeout_s: Annotated[Seconds, Topic.FAILURES] = 30.0
    """A handoff fails if one chunk of KV takes this long to arrive."""

    @field_validator("overlap_scheduling")
    @classmethod
    def _not_speculating(cls, overlaps: bool | None, known: ValidationInfo) -> bool | None:
        speculates = known.data.get("speculative_algorithm", "none") != "none"
        if overlaps and speculates and _is_builtin(known):
            raise ValueError("with speculative_algorithm, a step depends on the one before it")
        return overlaps
