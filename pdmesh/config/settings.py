"""Every setting, declared once. Its flag, variable, `--set` key and reference entry follow."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator

from pdmesh.config.values import (
    Address,
    CpuList,
    JsonObject,
    NameList,
    NumberList,
    PortRange,
    Secret,
    StepRange,
    parse_object,
)

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_BOOTSTRAP_PORT = 8998
DEFAULT_HTTP_PORT = 8000

# SGLang's names for settings, where they differ.
ALIASES = {
    "model_path": "model",
    "disaggregation_transfer_backend": "transport",
    "disaggregation_ib_device": "rdma_devices",
    "tp_size": "tensor_parallel_size",
    "dp_size": "data_parallel_size",
    "ep_size": "expert_parallel_size",
    "disaggregation_decode_extra_slots": "decode_extra_slots",
    "watchdog_timeout": "watchdog_timeout_s",
}
SECRETS = ("cluster_token", "api_key", "admin_api_key")
"""Never printed, and never put on a command line."""

Port = Annotated[int, Field(ge=0, le=65535)]
Count = Annotated[int, Field(gt=0, lt=2**31)]
Ranks = Annotated[int, Field(gt=0, le=1024)]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Text = Annotated[str, Field(min_length=1)]
TransportName = Literal["auto", "mooncake", "mooncake_tcp", "nixl", "grpc", "fake"]
Backend = Literal["auto", "torch", "native", "triton"]
FloatType = Literal["auto", "float32", "bfloat16", "float16"]


class ClusterSettings(BaseModel):
    """What admits a process to the mesh."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)

    cluster_token: Secret | None = None
    """A secret that every call between the mesh's processes must carry. `up` makes one."""
    cluster_tls_cert: Text | None = None
    """PEM file with this process's certificate, for mutual TLS between the mesh's processes."""
    cluster_tls_key: Text | None = None
    """PEM file with that certificate's key."""
    cluster_tls_ca: Text | None = None
    """PEM file with the authority that signs the mesh's certificates, and no others."""
    cluster_tls_name: Text = "pdmesh"
    """The DNS name in every such certificate, in place of its host's."""


class Settings(ClusterSettings):
    """What every process has."""

    host: Text = "127.0.0.1"
    """Address to listen on."""
    port: Port = 0
    """Port to listen on. 0 picks a free one."""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """Least severe messages to print."""
    log_format: Literal["text", "json"] = "text"
    """`json` writes one object on each line."""


class BootstrapSettings(Settings):
    """Keeps the list of live workers."""

    port: Port = DEFAULT_BOOTSTRAP_PORT
    """Port to listen on. 0 picks a free one."""
    lease_s: Seconds = 10.0
    """A worker that is silent for this long is dropped. Workers renew twice as often."""


class MemberSettings(Settings):
    """What the gateway and the workers have."""

    bootstrap: Address = f"127.0.0.1:{DEFAULT_BOOTSTRAP_PORT}"
    """HOST:PORT of the bootstrap service."""
    model: Text = DEFAULT_MODEL
    """A Hugging Face model name, or a folder."""
    served_model_name: Text | None = None
    """The name that clients use, and within which workers pair. By default, `model` as given."""
    json_model_override_args: JsonObject | None = None
    """A JSON object whose keys replace those of the model's config.json."""
    advertise_host: Text | None = None
    """Address that others should dial. By default `host`, or with a wildcard there, the address
    that faces the bootstrap service."""
    heartbeat_s: Annotated[float, Field(ge=1, allow_inf_nan=False)] = 1.0
    """Most time between a gateway's or decode worker's pings to a worker. gRPC's least is 1."""
    heartbeat_timeout_s: Seconds = 0.75
    """A worker that leaves a ping unanswered for this long is not used until it answers."""

    @property
    def model_name(self) -> str:
        return self.served_model_name or self.model

    @property
    def model_overrides(self) -> dict[str, Any]:
        return parse_object(self.json_model_override_args or "{}")


class GatewaySettings(MemberSettings):
    """Serves clients over HTTP and gRPC."""

    port: Port = DEFAULT_HTTP_PORT
    """Port of the HTTP API. 0 picks a free one."""
    grpc_port: Port = 0
    """Port of the gRPC API. 0 picks a free one."""
    local_prefill: Literal["never", "fallback", "auto"] = "fallback"
    """When a decode worker computes a prompt itself: `fallback` when no prefill worker can, and
    `auto` also when that is faster."""
    routing_policy: Literal["cache_aware", "least_load", "round_robin"] = "cache_aware"
    """How a request's replicas are chosen."""
    expect_prefill: Annotated[int, Field(ge=0)] = 0
    """`/ready` waits until this many prefill workers have joined once."""
    expect_decode: Annotated[int, Field(ge=0)] = 0
    """`/ready` waits until this many decode workers have joined once."""
    max_queued_requests: Count = 1024
    """Most requests that it takes beyond those that the decode workers can run at once."""
    stream_interval: Count = 1
    """Tokens in each event of a stream after the first, unless a request says otherwise."""
    reasoning_parser: Literal["none", "qwen3"] = "none"
    """`qwen3` moves a chat answer's `<think>` block into `reasoning_content`."""
    max_retries: Annotated[int, Field(ge=0, le=100)] = 3
    """Failures of workers and handoffs that one request may outlive."""
    resume_timeout_s: Seconds = 10.0
    """How long an interrupted request waits for a worker that is starting, silent or full."""
    handover_delay_s: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 5.0
    """How long a draining worker's requests may finish there, before they move to another."""
    drain_timeout_s: Seconds = 30.0
    """After SIGTERM, how long requests may take to finish. Under `up`, by default 5."""
    client_timeout_s: Seconds = 60.0
    """A client is cut off if it takes this long to send its request, or reads nothing."""
    api_key: Secret | None = None
    """Keys, separated by commas, of which clients must send one. By default none is needed."""
    admin_api_key: Secret | None = None
    """Keys for the admin routes, which are closed if only `api_key` is set."""
    tls_cert: Text | None = None
    """PEM file with the certificate chain for clients, on HTTP and gRPC."""
    tls_key: Text | None = None
    """PEM file with that certificate's key."""


class WorkerSettings(MemberSettings):
    """What prefill and decode workers have."""

    worker_id: Text | None = None
    """Name in logs, traces and `/mesh`. By default the role and a random suffix."""
    revision: str = ""
    """Workers pair only with the same label, so that new weights can run beside old ones."""
    device: Text = "cpu"
    """The torch device for the model and the cache. `auto` is `cuda` where there is a GPU."""
    dtype: FloatType = "auto"
    """Type to compute in. `auto` is float32 on a CPU and bfloat16 elsewhere."""
    weight_dtype: Literal["auto", "int8"] = "auto"
    """`auto` keeps weights as stored. `int8` rounds float ones as they load, for faster answers on
    a CPU. Workers pair only with the same."""
    attention_backend: Backend = "auto"
    """Kernels for attention and linear layers. `auto` is `native` on a CPU, `triton` on a GPU."""
    prefill_attention_backend: Backend = "auto"
    """Kernels for attention over prompts. `auto` is `attention_backend`."""
    decode_attention_backend: Backend = "auto"
    """Kernels for attention while answering. `auto` is `attention_backend`."""
    tensor_parallel_size: Ranks = 1
    """Ranks, each a process, that the model is split over. On GPUs, rank r takes the r-th
    device from `device` on."""
    data_parallel_size: Ranks = 1
    """Replicas in the worker, each of `tensor_parallel_size` ranks and with the full limits."""
    enable_dp_attention: bool = False
    """Divide the `tensor_parallel_size` ranks, and the limits, among the replicas instead."""
    expert_parallel_size: Ranks = 1
    """Sets that the experts are dealt into. Each is split over its share of the
    `tensor_parallel_size` ranks."""
    ranks_per_node: Ranks | None = None
    """Under Ray, ranks beyond this many run on other nodes. By default a node's GPUs."""
    cpus: CpuList | None = None
    """CPUs to run on, such as `0-3,8` (Linux only). By default, any."""
    num_threads: Count | None = None
    """Threads to compute on, shared among the ranks. By default, one for each core that
    the worker may use."""
    borrow_cores: bool = True
    """Also compute on another worker's cores while it is [idle](running.md#idle-cores)."""
    page_size: Count = 16
    """Tokens in a KV page."""
    kv_layout: Literal["nhd", "hnd", "vectorized_5d"] = "nhd"
    """Order of the elements in a KV page."""
    kv_cache_dtype: Literal[FloatType, "fp8_e4m3"] = "auto"
    """Type of the KV cache. `auto` is `dtype`."""
    mem_fraction_static: Annotated[float, Field(gt=0, le=1)] | None = None
    """Share of a rank's memory that its weights and pools fill. By default they stay within
    0.85, and on a CPU the KV pool within 65,536 tokens."""
    host_ranks: Count | None = None
    """Ranks, of all workers, that share this host's memory. By default the worker's own; `up`
    counts its workers'."""
    max_total_tokens: Count | None = None
    """Tokens that the KV pool holds. By default, what `mem_fraction_static` leaves."""
    prefix_cache: bool = True
    """Keep pages for later prompts that start alike."""
    max_mamba_cache_size: Count | None = None
    """Slots in the pool of recurrent states. By default `mamba_full_memory_ratio` decides."""
    mamba_full_memory_ratio: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    """Memory for states over memory for KV. By default 0.9, and on a CPU no more slots than
    `max_running_requests` need."""
    mamba_scheduler_strategy: Literal["auto", "no_buffer", "extra_buffer"] = "auto"
    """`no_buffer` gives a request 1 slot, and `extra_buffer` 3, with which it takes checkpoints
    for the prefix cache. `auto` goes by `prefix_cache`."""
    mamba_track_interval: Count | None = None
    """Tokens between checkpoints, a multiple of `page_size`. By default 256, rounded up to one."""
    mamba_ssm_dtype: FloatType = "auto"
    """Type of the recurrent state. `auto` is the checkpoint's, or float32."""
    speculative_algorithm: Literal["none", "ngram", "nextn"] = "none"
    """Where guesses come from: earlier in the same request, or the checkpoint's own head.
    Only decode workers guess, and a prefill worker needs no setting to serve them."""
    speculative_num_steps: Annotated[int, Field(gt=0, le=64)] | None = None
    """Most guesses for a request in one step. By default 3 for `nextn`, and 7 for `ngram`."""
    speculative_num_draft_tokens: Annotated[int, Field(gt=1, le=65)] | None = None
    """Most tokens of a request in one step: its guesses, and the token before them."""
    context_length: Count | None = None
    """Most tokens, prompt and answer, in a request. By default the model's limit. The pool's
    size caps it."""
    chunked_prefill_size: Count | None = None
    """Most prompt tokens computed in one step. By default 256 on a CPU and 8,192 elsewhere."""
    max_running_requests: Count = 64
    """Most requests that run at once. Others wait."""
    max_queued_requests: Count = 1024
    """Most requests that wait. Others are refused."""
    queue_timeout_s: Seconds = 600.0
    """A request that has waited this long for pages is refused."""
    watchdog_timeout_s: Seconds = 300.0
    """A worker exits if one model step, or its event loop, is stuck for this long."""
    drain_timeout_s: Seconds = 600.0
    """After SIGTERM, how long requests that can't move to another worker may take to finish."""
    transport: TransportName = "auto"
    """How KV pages move. `auto` prefers RDMA, then NIXL, then Mooncake over TCP, then gRPC.
    With `fake`, a decode worker skips prompts and answers nonsense, for benchmarks."""
    transport_ports: PortRange | None = None
    """Ports that the transport may listen on, as FIRST-LAST. By default, any."""
    rdma_devices: NameList | None = None
    """RDMA devices such as `mlx5_0,mlx5_1`, which the ranks take in turn. By default each rank
    may use them all."""
    rdma_gid_index: NumberList | None = None
    """GID index, or a list that the ranks take in turn. By default the library chooses."""
    kv_conversion: Literal["auto", "refuse"] = "auto"
    """Whether to convert for a peer of another geometry, or to refuse it."""
    kv_staging: Literal["auto", "always", "never"] = "auto"
    """Whether KV is packed in a staging buffer before it moves. `auto` goes by cost."""
    staging_buffer_mb: Count = 128
    """MiB in each rank's staging buffer."""
    kv_checksum: bool = False
    """Verify each handoff's KV in the decode worker's pool. Either side can turn it on."""
    profile_steps: StepRange | None = None
    """Model steps to profile, as START-STOP. They count from zero, and STOP is left out."""
    profile_dir: Text = "."
    """Where each rank writes its torch profile."""
    profiler: Literal["torch", "nsys"] = "torch"
    """With `nsys` the worker only marks those steps, for the `nsys profile` that runs it."""

    @property
    def num_ranks(self) -> int:
        copies = 1 if self.enable_dp_attention else self.data_parallel_size
        return self.tensor_parallel_size * copies

    @property
    def ranks_per_replica(self) -> int:
        return self.num_ranks // self.data_parallel_size

    @property
    def ranks_on_a_node(self) -> int:
        return min(self.num_ranks, self.ranks_per_node or self.num_ranks)

    @property
    def num_nodes(self) -> int:
        return -(-self.num_ranks // self.ranks_on_a_node)

    def per_replica(self, limit: int) -> int:
        return -(-limit // self.data_parallel_size) if self.enable_dp_attention else limit

    @property
    def slots_per_request(self) -> int:
        strategy = self.mamba_scheduler_strategy
        return 3 if strategy == "extra_buffer" or (strategy == "auto" and self.prefix_cache) else 1

    @property
    def max_guesses(self) -> int:
        default = {"none": 0, "nextn": 3, "ngram": 7}[self.speculative_algorithm]
        caps = self.speculative_num_steps, (self.speculative_num_draft_tokens or 1) - 1
        return min(filter(None, caps), default=default)

    @field_validator("speculative_num_steps", "speculative_num_draft_tokens")
    @classmethod
    def _has_algorithm(cls, count: int | None, known: ValidationInfo) -> int | None:
        if count and known.data.get("speculative_algorithm") == "none":
            raise ValueError("it needs --speculative-algorithm")
        return count

    @field_validator("expert_parallel_size")
    @classmethod
    def _divides_tensor_ranks(cls, sets: int, known: ValidationInfo) -> int:
        if (ranks := known.data.get("tensor_parallel_size", sets)) % sets:
            raise ValueError(f"it must divide --tensor-parallel-size {ranks}")
        return sets

    @field_validator("enable_dp_attention")
    @classmethod
    def _divides_ranks(cls, enabled: bool, known: ValidationInfo) -> bool:
        ranks, replicas = (
            known.data.get(f"{kind}_parallel_size", 1) for kind in ("tensor", "data")
        )
        if enabled and ranks % replicas:
            raise ValueError(
                f"--data-parallel-size {replicas} must then divide --tensor-parallel-size {ranks}"
            )
        return enabled


class PrefillSettings(WorkerSettings):
    """Computes prompts for decode workers."""

    hold_timeout_s: Seconds = 60.0
    """How long computed pages wait for a decode worker that has stopped reading."""

    @field_validator("transport")
    @classmethod
    def _not_fake(cls, transport: str) -> str:
        if transport == "fake":
            raise ValueError("that is for decode workers only; with `up`, add --prefill 0")
        return transport


class DecodeSettings(WorkerSettings):
    """Streams answers, from prompts that a prefill worker or it itself computed."""

    max_pending_handoffs: Count = 16
    """Most requests that hold pages while they wait for a prefill worker."""
    decode_extra_slots: Annotated[int, Field(ge=0, lt=2**31)] | None = None
    """Requests in transfer that may hold pages, and a state slot, beside those that run. By
    default twice a replica's batch if that is at most 32, and otherwise none."""
    short_prompt_tokens: Annotated[int, Field(ge=0, lt=2**31)] = 64
    """With `gateway.local_prefill=auto`, a prompt is short if it lacks no more of it than this. It
    takes a longer one only to save that many tokens' time."""
    target_gap_ms: Seconds = 100.0
    """The gap between tokens that it tries to keep while it computes such prompts."""
    hold_first_token: bool = False
    """While other answers are under way, send a handed-off first token only as its answer joins
    them. The wait for the transfer and for a step then comes before it, and not after it."""
    overlap_scheduling: bool | None = None
    """Queue each step of answers while the one before it runs. A new request may wait a step
    longer. By default on a GPU, unless it speculates."""
    cuda_graphs: bool = True
    """On a GPU, replay steps of answers as CUDA graphs, where the model allows."""
    handshake_timeout_s: Seconds = 15.0
    """Time allowed for a handshake and its test read."""
    handoff_timeout_s: Seconds = 600.0
    """How long a handoff waits for the next word from its prefill worker, queueing included."""
    transfer_timeout_s: Seconds = 30.0
    """How long a handoff waits for one chunk's bytes."""

    @field_validator("overlap_scheduling")
    @classmethod
    def _not_speculating(cls, overlaps: bool | None, known: ValidationInfo) -> bool | None:
        if overlaps and known.data.get("speculative_algorithm", "none") != "none":
            raise ValueError("with speculative_algorithm, a step depends on the one before it")
        return overlaps


ROLES: dict[str, type[Settings]] = {
    "bootstrap": BootstrapSettings,
    "gateway": GatewaySettings,
    "prefill": PrefillSettings,
    "decode": DecodeSettings,
}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def variable(name: str) -> str:
    return "PDMESH_" + name.upper()
