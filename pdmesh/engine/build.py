"""Turns a worker's settings into its kernels, cache geometry and limits, or refuses them."""

from collections import Counter

import psutil
import torch

from pdmesh.config.settings import DecodeSettings, WorkerSettings
from pdmesh.engine.scheduler import Limits
from pdmesh.errors import StartupError
from pdmesh.kernels.base import Kernels
from pdmesh.kernels.phased import PhasedAttention
from pdmesh.kernels.select import select_kernels
from pdmesh.kv.geometry import Geometry, KvDtype, Layout
from pdmesh.models.spec import DecoderSpec

CPU_POOL_TOKENS = 65536
CPU_MEMORY_SHARE = 0.25
GPU_MEMORY_SHARE = 0.8


def _device(settings: WorkerSettings, rank: int) -> torch.device:
    name = settings.device
    try:
        if (device := torch.device(name)).type == "cuda":
            name = f"cuda:{(device.index or 0) + rank}"
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).partition("\n")[0]
        raise StartupError(f"--device {name} can't be used: {reason}") from None


def choose_kernels(
    settings: WorkerSettings, rank: int, fallbacks: Counter[str]
) -> tuple[Kernels, PhasedAttention]:
    """For one of the worker's ranks. It sets torch's threads, so that only one pool computes."""
    device = _device(settings, rank)
    default = "float32" if device.type == "cpu" else "bfloat16"
    dtype = getattr(torch, default if settings.dtype == "auto" else settings.dtype)
    threads = max(1, (settings.num_threads or 1) // settings.num_ranks)

    def select(setting: str) -> Kernels:
        return select_kernels(
            setting, getattr(settings, setting), device, dtype, threads, fallbacks
        )

    kernels = select("attention_backend")
    prefill, decode = (
        kernels if getattr(settings, setting) == "auto" else select(setting)
        for setting in ("prefill_attention_backend", "decode_attention_backend")
    )
    torch.set_num_threads(threads if kernels.name == "torch" else 1)
    return kernels, PhasedAttention(prefill, decode)


def choose_geometries(
    settings: WorkerSettings, spec: DecoderSpec, kernels: Kernels
) -> tuple[Geometry, ...]:
    """One for each rank of a replica."""
    ranks, heads, kv_heads = (
        settings.ranks_per_replica,
        spec.config.num_attention_heads,
        spec.num_kv_heads,
    )
    if heads % ranks or (kv_heads % ranks and ranks % kv_heads):
        sizes = [
            n for n in range(1, heads + 1) if not (heads % n or (kv_heads % n and n % kv_heads))
        ]
        raise StartupError(
            f"--tensor-parallel-size puts {ranks} ranks in a replica, and this model's "
            f"{heads} heads and {kv_heads} KV heads split only over {', '.join(map(str, sizes))}"
        )
    compute = str(kernels.dtype).removeprefix("torch.")
    dtype = KvDtype(compute if settings.kv_cache_dtype == "auto" else settings.kv_cache_dtype)
    try:
        whole = Geometry(settings.page_size, Layout(settings.kv_layout), dtype, spec.cache_groups)
    except ValueError as error:
        raise StartupError(str(error)) from None
    return whole.split(ranks)


def choose_context(settings: WorkerSettings, spec: DecoderSpec) -> int:
    context_length = settings.context_length or spec.context_length
    if context_length > spec.context_length:
        raise StartupError(
            f"--context-length is {context_length}, and the model's limit is {spec.context_length}"
        )
    return context_length


def free_bytes(device: torch.device, num_ranks: int) -> int:
    """What one rank may use."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return int(psutil.virtual_memory().available) // num_ranks


def choose_limits(settings: WorkerSettings, geometry: Geometry, on_cpu: bool, free: int) -> Limits:
    """For each replica, whose ranks each have `free` bytes."""
    fitting = free // geometry.token_bytes
    if settings.max_total_tokens:
        tokens = settings.per_replica(settings.max_total_tokens)
    elif on_cpu:
        tokens = min(settings.per_replica(CPU_POOL_TOKENS), int(fitting * CPU_MEMORY_SHARE))
    else:
        tokens = int(fitting * GPU_MEMORY_SHARE)
    if tokens > fitting:
        raise StartupError(
            f"--max-total-tokens gives a rank {tokens} tokens, and at {geometry.token_bytes} bytes "
            f"each only {fitting} fit in the {free / 2**30:.1f} GiB that are free for it"
        )
    if tokens < geometry.page_size:
        raise StartupError(
            f"the KV pool is smaller than one page of {geometry.page_size} tokens; "
            "raise --max-total-tokens or lower --page-size"
        )
    handoffs = settings.max_pending_handoffs if isinstance(settings, DecodeSettings) else 0
    return Limits(
        num_pages=tokens // geometry.page_size,
        chunk_tokens=settings.per_replica(
            settings.chunked_prefill_size or (256 if on_cpu else 8192)
        ),
        max_running=settings.per_replica(settings.max_running_requests),
        max_waiting=settings.per_replica(settings.max_queued_requests),
        max_receiving=settings.per_replica(handoffs),
    )
