"""Sizes a worker's cache and limits from its settings, and loads its model."""

import logging
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from pdmesh.config.settings import DecodeSettings, WorkerSettings
from pdmesh.engine.runner import Runner
from pdmesh.engine.scheduler import Limits
from pdmesh.errors import StartupError
from pdmesh.kernels.base import Kernels
from pdmesh.kernels.select import select_kernels
from pdmesh.kv.geometry import Geometry, KvDtype, Layout
from pdmesh.kv.pool import KvPool
from pdmesh.models.decoder import Decoder
from pdmesh.models.spec import DecoderSpec
from pdmesh.models.weights import Weights
from pdmesh.telemetry.logs import with_progress

log = logging.getLogger(__name__)

CPU_POOL_TOKENS = 65536
CPU_MEMORY_SHARE = 0.25
GPU_MEMORY_SHARE = 0.8


@dataclass(frozen=True)
class Loaded:
    runner: Runner
    limits: Limits
    context_length: int


def choose_kernels(settings: WorkerSettings, num_threads: int, fallbacks: Counter[str]) -> Kernels:
    try:
        device = torch.empty(0, device=settings.device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).partition("\n")[0]
        raise StartupError(f"--device {settings.device} can't be used: {reason}") from None
    default = "float32" if device.type == "cpu" else "bfloat16"
    dtype = getattr(torch, default if settings.dtype == "auto" else settings.dtype)
    return select_kernels(settings.attention_backend, device, dtype, num_threads, fallbacks)


def choose_geometry(settings: WorkerSettings, spec: DecoderSpec, kernels: Kernels) -> Geometry:
    compute = str(kernels.dtype).removeprefix("torch.")
    dtype = KvDtype(compute if settings.kv_cache_dtype == "auto" else settings.kv_cache_dtype)
    try:
        return Geometry(settings.page_size, Layout(settings.kv_layout), dtype, spec.cache_groups)
    except ValueError as error:
        raise StartupError(str(error)) from None


def load(
    settings: WorkerSettings, folder: Path, spec: DecoderSpec, kernels: Kernels, geometry: Geometry
) -> Loaded:
    context_length = settings.context_length or spec.context_length
    if context_length > spec.context_length:
        raise StartupError(
            f"--context-length is {context_length}, and the model's limit is {spec.context_length}"
        )
    model = Decoder(
        spec,
        Weights(folder),
        kernels,
        context_length,
        lambda layers: with_progress(layers, log, "loading layers"),
    )
    num_pages = _pool_tokens(settings, geometry, kernels.device) // geometry.page_size
    pool_tokens = num_pages * geometry.page_size
    if not num_pages:
        raise StartupError(
            f"the KV pool is smaller than one page of {geometry.page_size} tokens; "
            "raise --max-total-tokens or lower --page-size"
        )
    if pool_tokens < context_length:
        log.warning(
            "requests are limited to the KV pool's %d tokens, not %d; see --max-total-tokens",
            pool_tokens,
            context_length,
        )
    on_cpu = kernels.device.type == "cpu"
    limits = Limits(
        num_pages=num_pages,
        chunk_tokens=settings.chunked_prefill_size or (256 if on_cpu else 8192),
        max_running=settings.max_running_requests,
        max_waiting=settings.max_queued_requests,
        max_receiving=settings.max_pending_handoffs if isinstance(settings, DecodeSettings) else 0,
    )
    runner = Runner(model, KvPool(geometry, num_pages, kernels.device))
    return Loaded(runner, limits, min(context_length, pool_tokens))


def _pool_tokens(settings: WorkerSettings, geometry: Geometry, device: torch.device) -> int:
    on_gpu = device.type == "cuda"
    free = torch.cuda.mem_get_info(device)[0] if on_gpu else psutil.virtual_memory().available
    fitting = int(free) // geometry.token_bytes
    if settings.max_total_tokens is None:
        if on_gpu:
            return int(fitting * GPU_MEMORY_SHARE)
        return min(CPU_POOL_TOKENS, int(fitting * CPU_MEMORY_SHARE))
    if settings.max_total_tokens > fitting:
        raise StartupError(
            f"--max-total-tokens is {settings.max_total_tokens}, and at {geometry.token_bytes} "
            f"bytes a token only {fitting} fit in the {free / 2**30:.1f} GiB that are free"
        )
    return settings.max_total_tokens
