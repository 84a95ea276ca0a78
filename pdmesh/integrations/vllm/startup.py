"""Starts vLLM's processes from a worker's settings, and ends them with the worker."""

import asyncio
import contextlib
import multiprocessing
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any, NoReturn

import psutil
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.platforms import current_platform
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.engine.async_llm import AsyncLLM

from pdmesh.checkpoint.files import fetch_small_files, locate
from pdmesh.config.engine_args import flags_in
from pdmesh.config.settings import WorkerSettings
from pdmesh.engine.sizing.memory import host_memory
from pdmesh.errors import StartupError
from pdmesh.integrations.vllm import support
from pdmesh.integrations.vllm.arguments import check_kv_dtype, to_arguments
from pdmesh.kv.views import dtype_name

CPU_POOL_TOKENS = 65536
CPU_POOL_SHARE = 0.25
"""On a CPU, the default KV cache has those tokens, within this share of the rank's free memory.

vLLM's own default would take most of the host's memory for each worker.
"""
MEMORY_FLAGS = {"--gpu-memory-utilization", "--device-memory-utilization"}


class _Parser(FlexibleArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise StartupError(f"vLLM refuses its flags: {message}; see --engine-args")


@contextlib.asynccontextmanager
async def started_vllm(settings: WorkerSettings) -> AsyncIterator[tuple[Any, Path]]:
    """Yields vLLM's `EngineClient`, once its model has loaded, and the model's folder."""
    try:
        yield await asyncio.to_thread(_start, settings)
    finally:
        for child in multiprocessing.active_children():
            with contextlib.suppress(psutil.NoSuchProcess):
                for process in psutil.Process(child.pid).children(recursive=True):
                    process.kill()
            child.kill()


def _start(settings: WorkerSettings) -> tuple[Any, Path]:
    device = settings.device.partition(":")[0]
    if device not in ("auto", current_platform.device_type):
        found = current_platform.device_type or "no device here"
        raise StartupError(f"--device is {settings.device}, and this vLLM is built for {found}")
    folder = locate(settings.model, weights=True, revision=settings.model_revision)
    fetch_small_files(settings.model, folder)
    words = to_arguments(settings, folder, current_platform.is_cpu())
    namespace = AsyncEngineArgs.add_cli_args(_Parser()).parse_args(words)
    try:
        arguments = AsyncEngineArgs.from_cli_args(namespace)
        if not (arguments.speculative_config or arguments.spec_method or arguments.spec_model):
            arguments.logits_processors = [*(arguments.logits_processors or ()), support.SAMPLER]
        config = arguments.create_engine_config()
    except (ValueError, NotImplementedError, AssertionError) as error:
        raise StartupError(f"vLLM can't run as asked: {error}") from None
    support.check_config(config)
    check_kv_dtype(settings, dtype_name(config.model_config.dtype))
    _size_kv_cache(settings, config)
    if multimodal := config.model_config.multimodal_config:
        # vLLM turns this on for a decode worker, and then loads processors that text never needs.
        multimodal.enable_mm_embeds = False
    try:
        return AsyncLLM.from_vllm_config(config, disable_log_stats=True), folder
    except (RuntimeError, ValueError, OSError) as error:
        raise StartupError(f"vLLM didn't start: {error}") from None


def _size_kv_cache(settings: WorkerSettings, config: Any) -> None:
    cache = config.cache_config
    if settings.max_total_tokens:
        cache.kv_cache_memory_bytes = _bytes_for(settings.max_total_tokens, config)
        return
    has_fraction = settings.mem_fraction_static or MEMORY_FLAGS & set(
        flags_in(settings.engine_args)
    )
    if current_platform.is_cpu() and not (has_fraction or cache.kv_cache_memory_bytes):
        memory = host_memory(max(settings.host_ranks or 1, settings.num_ranks))
        limit = int(CPU_POOL_SHARE * memory.free / memory.num_ranks)
        cache.kv_cache_memory_bytes = min(_bytes_for(CPU_POOL_TOKENS, config), limit)


def _bytes_for(num_tokens: int, config: Any) -> int:
    """Returns a rank's bytes for this many tokens in every layer, and for vLLM's null block."""
    model = config.model_config
    parallel = config.parallel_config
    block_size = config.cache_config.block_size
    element_bytes = 1 if config.cache_config.cache_dtype.startswith("fp8") else model.dtype.itemsize
    num_items = 1 if model.use_mla else 2
    head_bytes = num_items * model.get_head_size() * element_bytes
    token_bytes = model.get_num_layers(parallel) * model.get_num_kv_heads(parallel) * head_bytes
    num_blocks = -(-num_tokens // block_size) + 1
    return int(num_blocks * block_size * token_bytes)
