"""Turns a worker's settings into its kernels, model and cache geometry, or refuses them."""

import logging
from collections import Counter
from dataclasses import replace

import torch

from pdmesh.config.settings import PrefillSettings, WorkerSettings, flag
from pdmesh.errors import StartupError
from pdmesh.kernels.base import Kernels
from pdmesh.kernels.cpu.precision import Precision
from pdmesh.kernels.phased import PhasedAttention
from pdmesh.kernels.select import select_kernels
from pdmesh.kv.geometry import CacheGroup, Geometry, GroupKind, KvDtype, Layout
from pdmesh.kv.views import dtype_name
from pdmesh.layers.parallel import Parallel
from pdmesh.models.select import AnySpec
from pdmesh.models.spec import ModelSpec

log = logging.getLogger(__name__)


def _device(settings: WorkerSettings, rank: int) -> torch.device:
    name = settings.device
    rank_on_node = rank % settings.ranks_on_a_node
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        if (device := torch.device(name)).type == "cuda":
            name = f"cuda:{(device.index or 0) + rank_on_node}"
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).partition("\n")[0]
        raise StartupError(f"--device {name} can't be used: {reason}") from None


def choose_kernels(
    settings: WorkerSettings, rank: int, fallbacks: Counter[str]
) -> tuple[Kernels, PhasedAttention]:
    """Returns one rank's kernels, and its attention for prefill and for decode.

    It also sets torch's threads, so that only one thread pool computes.
    """
    device = _device(settings, rank)
    default = "float32" if device.type == "cpu" else "bfloat16"
    dtype = getattr(torch, default if settings.dtype == "auto" else settings.dtype)
    precision = Precision(dtype, int8_activations=settings.activation_dtype == "int8")
    threads = max(1, (settings.num_threads or 1) // settings.num_ranks)

    def select(setting: str, backend: str) -> Kernels:
        return select_kernels(setting, backend, device, precision, threads, fallbacks)

    kernels = select("attention_backend", settings.attention_backend)
    prefill = decode = kernels
    if settings.prefill_attention_backend != "auto":
        prefill = select("prefill_attention_backend", settings.prefill_attention_backend)
    if settings.decode_attention_backend != "auto":
        decode = select("decode_attention_backend", settings.decode_attention_backend)
    torch.set_num_threads(threads if kernels.name == "torch" else 1)
    return kernels, PhasedAttention(prefill, decode)


def choose_spec(settings: WorkerSettings, spec: AnySpec) -> AnySpec:
    """Returns the part of the model that this worker loads.

    A prefill worker always keeps the MTP head, to fill its cache for any decode worker that drafts.
    """
    for name in sorted(settings.model_fields_set):
        if "mamba" in name and not spec.has_recurrent_state:
            log.warning("%s does nothing: the model has no recurrent state", flag(name))
    if settings.expert_parallel_size > 1 and not spec.experts:
        log.warning("--expert-parallel-size does nothing: the model has no experts")
    keeps_mtp_head = (
        isinstance(settings, PrefillSettings) or settings.speculative_algorithm == "nextn"
    )
    if keeps_mtp_head or not isinstance(spec, ModelSpec):
        return spec
    return replace(spec, mtp_layers=())


def replicas_in_step(settings: WorkerSettings, spec: AnySpec) -> int:
    """Returns how many replicas share their experts, and so take every step together."""
    return settings.data_parallel_size if settings.enable_dp_attention and spec.experts else 1


def choose_parallel(settings: WorkerSettings, spec: AnySpec, index: int) -> Parallel:
    """`index` counts through all the worker's ranks, replica by replica."""
    size = settings.ranks_per_replica
    group_size = replicas_in_step(settings, spec)
    replica, rank = divmod(index, size)
    return Parallel(rank, size, replica % group_size, group_size, settings.expert_parallel_size)


def choose_geometries(
    settings: WorkerSettings, spec: AnySpec, kernels: Kernels
) -> tuple[Geometry, ...]:
    """Returns the geometry of each rank of a replica."""
    ranks = settings.ranks_per_replica
    compute = KvDtype(dtype_name(kernels.product_dtype))

    def chosen(setting: str, default: KvDtype) -> KvDtype:
        return default if setting == "auto" else KvDtype(setting)

    def with_dtype(group: CacheGroup) -> CacheGroup:
        if group.kind is not GroupKind.STATE:
            return group
        dtype = chosen(settings.mamba_ssm_dtype, group.dtype) if group.dtype else compute
        return replace(group, dtype=dtype)

    dtype = chosen(settings.kv_cache_dtype, compute)
    groups = tuple(map(with_dtype, spec.cache_groups))
    try:
        return Geometry(settings.page_size, Layout(settings.kv_layout), dtype, groups).split(ranks)
    except ValueError as error:
        raise StartupError(str(error)) from None


def choose_context(settings: WorkerSettings, spec: AnySpec) -> int:
    return settings.context_length or spec.context_length
