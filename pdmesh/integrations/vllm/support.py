"""Says which versions and configurations of vLLM can be a worker, and what each can do."""

import logging
from typing import Any

from pdmesh.errors import StartupError
from pdmesh.sampling.params import MAX_LOGPROBS
from pdmesh.v1 import worker_pb2
from pdmesh.v1.worker_pb2 import Feature

log = logging.getLogger(__name__)

TESTED_SERIES = ("0.32",)
SAMPLER = "pdmesh.integrations.vllm.logits:Sampler"

SAMPLER_FEATURES = (
    worker_pb2.FEATURE_SEED,
    worker_pb2.FEATURE_PENALTIES,
    worker_pb2.FEATURE_LOGIT_BIAS,
    worker_pb2.FEATURE_MIN_P,
    worker_pb2.FEATURE_GRAMMAR,
    worker_pb2.FEATURE_MIN_TOKENS,
)
"""vLLM's own sampler lacks these, or would take the start of a resumed answer for prompt."""

SHARED_ARCHITECTURES = frozenset(
    {
        "LlamaForCausalLM",
        "MistralForCausalLM",
        "Qwen2ForCausalLM",
        "Qwen3ForCausalLM",
        "Qwen3MoeForCausalLM",
        "Qwen3_5ForCausalLM",
        "Qwen3_5ForConditionalGeneration",
        "DeepseekV3ForCausalLM",
    }
)
"""The architectures for which vLLM and the built-in engine are known to cache the same values."""


def check_version(version: str, allows_untested: bool) -> None:
    if ".".join(version.split(".")[:2]) in TESTED_SERIES:
        return
    found = f"vLLM {version} is untested: pdmesh has run with {', '.join(TESTED_SERIES)}"
    if not allows_untested:
        raise StartupError(f"{found}; install that, or set --allow-untested-engine")
    log.warning("%s", found)


def check_config(config: Any) -> None:
    """Refuses a `VllmConfig` under which a handoff would miss part of a prompt's state."""
    parallel = config.parallel_config
    speculation = config.speculative_config
    for name in ("pipeline", "decode_context", "prefill_context"):
        if getattr(parallel, f"{name}_parallel_size") > 1:
            flag = f"--{name.replace('_', '-')}-parallel-size"
            raise StartupError(f"a vLLM worker can't use {flag}; use tensor parallelism")
    has_remote_replicas = parallel.data_parallel_size_local < parallel.data_parallel_size
    if parallel.nnodes > 1 or has_remote_replicas:
        raise StartupError("a vLLM worker's ranks must all be on its own node")
    if config.model_config.runner_type != "generate":
        raise StartupError(f"vLLM runs this model for {config.model_config.runner_type}")
    if speculation and speculation.method not in ("ngram", "ngram_gpu", "suffix"):
        raise StartupError(
            f"vLLM's speculative method {speculation.method} has a draft model, whose KV cache "
            "pdmesh can't hand off; use ngram"
        )


def has_sampler(config: Any) -> bool:
    """Whether vLLM calls pdmesh's sampler, which has no way to verify draft tokens."""
    processors = config.model_config.logits_processors or ()
    return SAMPLER in processors and not config.speculative_config


def missing_features(config: Any) -> list[Feature.ValueType]:
    model = config.model_config
    missing = [] if has_sampler(config) else list(SAMPLER_FEATURES)
    if model.logprobs_mode != "raw_logprobs" or 0 <= model.max_logprobs < MAX_LOGPROBS:
        missing.append(worker_pb2.FEATURE_LOGPROBS)
    return missing


def kv_form(config: Any, has_opaque_states: bool) -> str:
    """Returns the fingerprint's `kv_form`, which keeps apart workers that cache other values."""
    if has_opaque_states:
        return f"vllm-{config.device_config.device_type}"
    model = config.model_config
    is_native = not model.using_transformers_backend()
    interleaves_rope = getattr(model.hf_text_config, "rope_interleave", True)
    if is_native and interleaves_rope and model.architecture in SHARED_ARCHITECTURES:
        return ""
    return "vllm"
