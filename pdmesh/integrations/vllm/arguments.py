"""Spells a worker's settings as vLLM's flags and variables. What isn't given is left to vLLM."""

import os
import shlex
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pdmesh.config.engine_args import to_words
from pdmesh.config.settings import DecodeSettings, WorkerSettings
from pdmesh.config.vllm import FLAGS
from pdmesh.errors import StartupError
from pdmesh.integrations.vllm.plugin import CONNECTOR, CONNECTOR_MODULE

FIT_THE_POOL = -1
"""With this as its context length, vLLM takes the model's, or what the KV cache can hold."""
CPU_SLICE_TOKENS = 64
GPU_SLICE_TOKENS = 512
"""A decode worker computes this much of a prompt in one step, while it has any other request."""
MODEL_IMPLS = {"native": "vllm", "transformers": "transformers"}
NGRAM_LOOKUP = {"method": "ngram", "prompt_lookup_min": 2, "prompt_lookup_max": 4}


def to_arguments(settings: WorkerSettings, folder: Path, is_on_cpu: bool) -> list[str]:
    """`engine_args` comes last, so that it wins over pdmesh's defaults."""
    is_decode = isinstance(settings, DecodeSettings)
    given = settings.model_dump(include=set(FLAGS), exclude_unset=True, exclude_none=True)
    options: dict[str, Any] = {
        "--language-model-only": True,
        "--max-model-len": FIT_THE_POOL,
        "--max-num-seqs": settings.max_running_requests,
    }
    if is_on_cpu:
        options["--dtype"] = "float32"
    options |= {FLAGS[name]: value for name, value in given.items() if value != "auto"}
    options["--model"] = str(folder)
    if settings.context_length and settings.max_total_tokens:
        options["--max-model-len"] = min(settings.context_length, settings.max_total_tokens)
    if is_decode:
        options["--long-prefill-token-threshold"] = _slice_tokens(settings, is_on_cpu)
    if settings.kv_cache_dtype not in ("auto", "fp8_e4m3"):
        del options["--kv-cache-dtype"]  # `check_kv_dtype` makes sure that it is the model's type.
    if settings.model_impl != "auto":
        options["--model-impl"] = MODEL_IMPLS[settings.model_impl]
    if settings.expert_parallel_size > 1:
        options["--enable-expert-parallel"] = True
    if isinstance(settings, DecodeSettings) and not settings.cuda_graphs:
        options["--enforce-eager"] = True
    if is_decode and settings.speculative_algorithm != "none":
        options["--speculative-config"] = _speculation(settings)
    options["--kv-transfer-config"] = {
        "kv_connector": CONNECTOR,
        "kv_connector_module_path": CONNECTOR_MODULE,
        "kv_role": "kv_consumer" if is_decode else "kv_producer",
    }
    return [*to_words(options), *shlex.split(settings.engine_args or "")]


def _slice_tokens(settings: WorkerSettings, is_on_cpu: bool) -> int:
    """vLLM refuses a slice that is longer than the context."""
    usual = CPU_SLICE_TOKENS if is_on_cpu else GPU_SLICE_TOKENS
    return min(usual, settings.context_length or usual, settings.max_total_tokens or usual)


def _speculation(settings: WorkerSettings) -> dict[str, object]:
    if settings.speculative_algorithm != "ngram":
        raise StartupError(
            f"--speculative-algorithm {settings.speculative_algorithm} needs a draft model's KV "
            "cache, which a vLLM worker can't hand off; use ngram"
        )
    return {**NGRAM_LOOKUP, "num_speculative_tokens": settings.max_draft_tokens}


def check_kv_dtype(settings: WorkerSettings, model_dtype: str) -> None:
    if settings.kv_cache_dtype not in ("auto", "fp8_e4m3", model_dtype):
        raise StartupError(
            f"--kv-cache-dtype is {settings.kv_cache_dtype}, and vLLM stores KV only as fp8_e4m3 "
            f"or in the model's type, which is {model_dtype}; see --dtype"
        )


def to_environment(settings: WorkerSettings, environ: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables to set before vLLM is imported. Those that a user has set are kept."""
    num_threads = max(1, (settings.num_threads or 1) // settings.num_ranks)
    defaults = {
        "VLLM_LOGGING_LEVEL": "INFO" if settings.log_level == "debug" else "WARNING",
        "VLLM_NO_USAGE_STATS": "1",
        # This is the model runner with which pdmesh has run.
        "VLLM_USE_V2_MODEL_RUNNER": "0",
        # On a CPU, a lone rank then shares the scheduler's process, and doesn't spin beside it.
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        # vLLM's ranks inherit the worker's `cpus`.
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "OMP_NUM_THREADS": str(num_threads),
    }
    if "VLLM_CPU_OMP_THREADS_BIND" in environ:
        del defaults["VLLM_ENABLE_V1_MULTIPROCESSING"]  # vLLM binds only the ranks that it starts.
    variables = {name: value for name, value in defaults.items() if name not in environ}
    variables["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"  # A fork would copy gRPC's threads.
    # vLLM compiles kernels with programs that are installed beside its interpreter.
    variables["PATH"] = os.pathsep.join([environ.get("PATH", ""), str(Path(sys.executable).parent)])
    kind, _, first = settings.device.partition(":")
    if kind == "cuda" and first.isdigit():
        variables["CUDA_VISIBLE_DEVICES"] = _gpus(int(first), settings.num_ranks, environ)
    return variables


def _gpus(first: int, count: int, environ: Mapping[str, str]) -> str:
    """vLLM's ranks take the visible GPUs in order."""
    visible = environ.get("CUDA_VISIBLE_DEVICES")
    names = visible.split(",") if visible else list(map(str, range(first + count)))
    if len(names) < first + count:
        raise StartupError(
            f"--device cuda:{first} needs {first + count} GPUs for {count} ranks, and "
            f"CUDA_VISIBLE_DEVICES has {len(names)}"
        )
    return ",".join(names[first : first + count])
