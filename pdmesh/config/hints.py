"""Says what to type in place of an unknown flag or key, which is often vLLM's or SGLang's."""

import difflib
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass

from pdmesh.config.names import canonical, flag, spellings
from pdmesh.config.settings import ROLES
from pdmesh.config.targets import targets_of

Spelling = Callable[[str, str], str]
"""It writes a name, with a value or with an empty text, as the user would type them."""

TYPO_SIMILARITY = 0.86
"""Names that are less alike than this often mean different things."""


@dataclass(frozen=True)
class Equivalent:
    name: str
    value: str = ""
    difference: str = ""


EQUIVALENTS = {
    r"disable_radix_cache|no_prefix_caching": Equivalent("prefix_cache", "false"),
    r"disaggregation_decode_enable_radix_cache": Equivalent("prefix_cache", "true"),
    r"enforce_eager|disable_(decode_)?cuda_graph": Equivalent("cuda_graphs", "false"),
    r"disable_overlap_schedule": Equivalent("overlap_scheduling", "false"),
    r"enable_expert_parallel|enable_ep_moe": Equivalent(
        "expert_parallel_size", "N", "which is a number of ranks"
    ),
    r"attn_dp_size": Equivalent("data_parallel_size", "N", "with enable_dp_attention"),
    r"dist_timeout": Equivalent("join_timeout_s", "", "which covers only the nodes' start"),
    r"data_parallel_address": Equivalent("dist_init_addr", "HOST", "with nnodes and node_rank"),
    r"device_ids|base_gpu_id": Equivalent("device", "cuda:N", "where N is the first rank's GPU"),
    r"num_gpu_blocks_override|kv_cache_memory(_bytes)?": Equivalent(
        "max_total_tokens", "N", "which counts tokens"
    ),
    r"mamba_cache_dtype": Equivalent("mamba_ssm_dtype", "", "which leaves out the convolution"),
    r"profile": Equivalent("profile_steps", "START-STOP"),
    r"max_prefill_tokens": Equivalent("chunked_prefill_size"),
    r"max_num_queued_reqs": Equivalent("max_queued_requests", "N", "without those that run"),
    r"shutdown_timeout": Equivalent("drain_timeout_s"),
    r"spec_method|speculative_(config|algo)": Equivalent("speculative_algorithm", "ngram|nextn"),
    r"spec_tokens|num_speculative_tokens": Equivalent("speculative_num_steps"),
    r"rope_(scaling|theta)": Equivalent("json_model_override_args", "JSON"),
    r"(tokenizer|code)_revision": Equivalent("model_revision", "", "which pins all of the files"),
    r"generation_config": Equivalent("sampling_defaults", "model|openai"),
    r"enable_reasoning": Equivalent("reasoning_parser", "auto"),
    r"allowed_origins": Equivalent("cors_origins", "", "with commas between the origins"),
    r"uvicorn_log_level|log_level_http": Equivalent("log_level"),
    r"load_balance_method": Equivalent("routing_policy"),
    r"kv_transfer_config": Equivalent("transport", "", "since the mesh replaces the connector"),
    r"disaggregation_bootstrap_port": Equivalent(
        "bootstrap", "HOST:PORT", "which `up` sets itself"
    ),
    r"(num_)?replicas|(num_)?workers|instances": Equivalent("count"),
    r"env": Equivalent("environment"),
    r"image": Equivalent("container"),
    # These are the flags of the other servers' benchmark clients.
    r"base_url|host|port": Equivalent("url"),
    r"num_prompts": Equivalent("requests"),
    r"max_concurrency": Equivalent("concurrency"),
    r"random_input(_len)?|isl": Equivalent("input_len"),
    r"random_output(_len)?|osl": Equivalent("output_len"),
    r"request_rate": Equivalent("rate"),
}
"""A pattern must match a whole name. Names with just the same meaning are aliases instead."""

REMARKS = {
    r"(num_)?(replicas|workers)|count": (
        "`up` takes --prefill N and --decode N, and a recipe's group has a count"
    ),
    r"(request_)?rate": "`pdmesh bench sweep` takes --rate",
    r"quantization": (
        "a quantised checkpoint needs no setting, weight_dtype quantises any other, and a vLLM "
        "worker takes this in engine_args"
    ),
    r"disaggregation_mode": "the role is a command, such as `pdmesh prefill`, or a recipe's group",
    r"headless": "remove it, since a node whose node_rank is above 0 serves no API",
    r"trust_remote_code": "remove it, since pdmesh's own engine runs no code from a checkpoint",
    r"enable_auto_tool_choice": "remove it, since tool calls are always on",
    r"enable_chunked_prefill": "remove it, since prefill is always chunked",
    r"enable_metrics": "remove it, since the gateway always serves /metrics",
    r"(disable|enable)_log_stats": "remove it, and see log_level",
    r"((disable|enable)_)?log_requests|disable_uvicorn_access_log": "remove it, and see access_log",
    r"(pipeline_parallel|pp)(_size)?": "pdmesh has no pipeline parallelism",
    r"(\w+_context_parallel|(attn_|d|p)?cp)(_size)?": "pdmesh has no context parallelism",
    r"(enable|max)_loras?(_\w+)?|lora_\w+": "pdmesh has no LoRA adapters",
    r"limit_mm_\w+|enable_multimodal|language_model_only": "only the text model is ever loaded",
    r"cpu_offload_gb|swap_space|kv_offloading_\w+|enable_hierarchical_cache": (
        "neither weights nor KV are offloaded"
    ),
    r"spec(ulative)?_model|speculative_draft_model\w*|speculative_eagle_topk": (
        "pdmesh has no draft models or trees; see speculative_algorithm"
    ),
    r"tokenizer(_path|_mode)?": "the tokenizer is the model's own",
    r"compilation_config|enable_torch_compile": "pdmesh's own engine doesn't use torch.compile",
    r"schedul(e|ing)_policy": "there is one policy, which honours each request's priority",
    r"(random_)?seed": "each request has its own seed",
    r"download_dir": "models go to Hugging Face's cache, which HF_HOME moves",
    r"hf_token": "export HF_TOKEN",
    r"otlp_traces_endpoint": "export OTEL_EXPORTER_OTLP_ENDPOINT",
    r"config": "a file of settings is a recipe, as in `pdmesh up RECIPE`",
}
"""What is said of the names that have no equivalent."""


def as_flag(name: str, value: str) -> str:
    return f"{flag(name)} {value}".rstrip()


def as_override(name: str, value: str) -> str:
    return f"{name}={value}" if value else name


def as_key(name: str, value: str) -> str:
    return f"{name}: {value}" if value else name


def hint(typed: str, known: Collection[str], spell: Spelling) -> str | None:
    """Returns advice for a name that is not among the known ones, or None if none is sure."""
    name = canonical(typed.lstrip("-"))
    equivalent = _equivalent(name)
    if equivalent and equivalent.name in known:
        advice = f"use {spell(equivalent.name, equivalent.value)}"
        return ", ".join(filter(None, [advice, equivalent.difference]))
    if name not in known and (targets := targets_of(name)):
        return f"it is a setting of {' and '.join(targets)}"
    if equivalent and (targets := targets_of(equivalent.name)):
        wanted = spell(equivalent.name, equivalent.value)
        return f"its equivalent, {wanted}, is a setting of {' and '.join(targets)}"
    for pattern, remark in REMARKS.items():
        if re.fullmatch(pattern, name):
            return remark
    meant = _mistyped(name, [spelling for each in known for spelling in spellings(each)])
    return meant and f"did you mean {spell(meant, '')}?"


def _equivalent(name: str) -> Equivalent | None:
    for pattern, equivalent in EQUIVALENTS.items():
        if re.fullmatch(pattern, name):
            return equivalent
    prefix, _, rest = name.partition("_")
    if prefix in ("no", "disable", "enable"):
        for switch in (canonical(rest), canonical(f"enable_{rest}")):
            if is_switch(switch):
                return Equivalent(switch, "true" if prefix == "enable" else "false")
    return None


def is_switch(setting: str) -> bool:
    fields = [kind.model_fields.get(setting) for kind in ROLES.values()]
    return any(field and field.annotation in (bool, bool | None) for field in fields)


def _mistyped(name: str, known: list[str]) -> str | None:
    """A name that is much longer than a known one has a further word, and means something else."""
    candidates = [each for each in known if len(name) <= len(each) + 1]
    alike = difflib.get_close_matches(name, candidates, n=1, cutoff=TYPO_SIMILARITY)
    transposed = [each for each in candidates if sorted(each) == sorted(name)]
    return next(iter(alike + transposed), None)
