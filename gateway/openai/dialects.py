"""The fields that OpenAI, vLLM, SGLang, llama-server and Ollama define, and pdmesh's bodies lack.

Such a field is another name for one of pdmesh's, or is accepted at the values at which it can't
change the answer. Null always stands for a field that is left out, so a field that has no other
harmless value isn't listed. Whatever remains is refused by name.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Final

import orjson

from pdmesh.errors import invalid

from ..limits import MAX_QUOTED_CHARACTERS
from ..request import Json


@dataclass(frozen=True)
class Alias:
    own_name: str
    neutral: object
    """At this value the alias gives way, if the body has the field under its own name too."""


ALIASES = {
    # llama-server and Ollama
    "repeat_penalty": Alias("repetition_penalty", 1),
    "n_predict": Alias("max_tokens", -1),
    "num_predict": Alias("max_tokens", -1),
    "n_cmpl": Alias("n", 1),
    "add_special": Alias("add_special_tokens", None),
    # SGLang
    "no_stop_trim": Alias("include_stop_str_in_output", False),
    "extra_key": Alias("cache_salt", ""),
}

ANY: Final = None
HarmlessValues = Mapping[str, Sequence[object] | None]
"""For each field, the values at which it is accepted, or ANY."""

OPENAI: HarmlessValues = {
    "user": ANY,
    "safety_identifier": ANY,
    "metadata": ANY,
    "service_tier": ANY,
    "store": [False, True],  # Nothing is stored, and no route would read it.
    "prompt_cache_key": ANY,
    "prompt_cache_options": ANY,
    "prompt_cache_retention": ANY,
    "prediction": ANY,  # A predicted output changes only the speed.
    "verbosity": ["low", "medium", "high"],  # Only OpenAI's own models are trained on it.
    "modalities": [["text"]],
    "suffix": [""],
    "functions": [[]],
    "function_call": ["none", "auto"],
}

VLLM: HarmlessValues = {
    "request_id": ANY,
    "session_id": ANY,
    "use_beam_search": [False],
    "length_penalty": [1],
    "early_stopping": [False],
    "bad_words": [[]],
    "logits_processors": [[]],
    "watermarking": [False],
    "thinking_token_budget": [-1],
    "include_reasoning": [True],
    "documents": [[]],
    "truncation_side": ANY,  # It needs truncate_prompt_tokens.
    "spaces_between_special_tokens": ANY,  # The text is always the tokenizer's own decoding.
    "guided_decoding_backend": ANY,
    "logprob_token_ids": [[]],
    "return_tokens_as_token_ids": [False],
    "return_token_offsets": [False],
    "return_token_strs": [False],
    "return_prompt_text": [False],
    "routed_experts_prompt_start": ANY,
    "kv_transfer_params": [{}],
    "ec_transfer_params": [{}],
    "vllm_xargs": [{}],
    # These apply to images, audio and video, which are refused.
    "mm_processor_kwargs": ANY,
    "media_io_kwargs": ANY,
    "mm_payload": ANY,
    "return_mm_kwargs": ANY,
}

SGLANG: HarmlessValues = {
    "rid": ANY,
    "custom_labels": ANY,
    "session_params": [{}],
    "custom_params": [{}],
    "stop_regex": ["", []],
    "watermark": [{}, {"enabled": False}],
    "separate_reasoning": [True],
    "stream_reasoning": [True],
    "return_hidden_states": [False],
    "return_routed_experts": [False],
    "return_cached_tokens_details": [False],
    "return_spec_tokens_details": [False],
    "return_prompt_token_ids": [False],
    "return_meta_info": [False],
    "return_input_ids_in_sglext": [False],
    "return_output_ids_in_sglext": [False],
    "return_sampling_mask": [False],
    "return_flat_raw_output_top_logprobs": [False],
    "return_flat_raw_sampling_mask": [False],
    # These shape what a field above would have returned.
    "routed_experts_start_len": ANY,
    "sampling_logprobs_mode": ANY,
    "return_flat_raw_top_logprobs_b64": ANY,
    "return_flat_raw_sampling_mask_b64": ANY,
    # These choose workers, which the gateway does itself.
    "bootstrap_host": ANY,
    "bootstrap_port": ANY,
    "bootstrap_room": ANY,
    "data_parallel_rank": ANY,
    "routed_dp_rank": ANY,
    "disagg_prefill_dp_rank": ANY,
    # These apply to images, audio and video, which are refused.
    "images_config": ANY,
    "video_config": ANY,
    "doc_split_options": ANY,
    "min_dynamic_patch": ANY,
    "max_dynamic_patch": ANY,
    "use_audio_in_video": ANY,
}

LLAMA_SERVER: HarmlessValues = {
    "cache_prompt": ANY,
    "n_cache_reuse": ANY,
    "id_slot": ANY,
    "backend_sampling": ANY,
    "speculative.n_min": ANY,
    "speculative.n_max": ANY,
    "speculative.p_min": ANY,
    "n_keep": ANY,  # A request that outgrows the context is refused, and never shortened.
    "n_discard": ANY,
    "typical_p": [1],
    "tfs_z": [1],
    "top_n_sigma": [-1, 0],
    "min_keep": [0, 1],
    # Each of these samplers has a field that switches it off, and then its others can't matter.
    "mirostat": [0],
    "mirostat_tau": ANY,
    "mirostat_eta": ANY,
    "dynatemp_range": [0],
    "dynatemp_exponent": ANY,
    "xtc_probability": [0],
    "xtc_threshold": ANY,
    "adaptive_target": [-1],
    "adaptive_decay": ANY,
    "dry_multiplier": [0],
    "dry_base": ANY,
    "dry_allowed_length": ANY,
    "dry_penalty_last_n": ANY,
    "dry_sequence_breakers": ANY,
    "grammar_lazy": [False],
    "grammar_triggers": [[]],
    "preserved_tokens": [[]],
    "lora": [[]],
    "n_indent": [0],
    "t_max_prompt_ms": [-1, 0],
    "t_max_predict_ms": [-1, 0],
    "reasoning_format": ["auto"],
    "reasoning_budget": [-1],
    "thinking_forced_open": [False],
    "parse_tool_calls": [True],
    "parse_special": [True],
    "n_probs": [0],
    "post_sampling_probs": [False],
    "response_fields": [[]],
    "return_tokens": [False],
    "with_pieces": [False],
    # These ask for reports on speed, which its clients do without when they are missing.
    "timings_per_token": ANY,
    "return_progress": ANY,
}

OLLAMA: HarmlessValues = {
    # These say how to load the model.
    "keep_alive": ANY,
    "num_batch": ANY,
    "num_thread": ANY,
    "num_gpu": ANY,
    "main_gpu": ANY,
    "low_vram": ANY,
    "numa": ANY,
    "use_mmap": ANY,
    "use_mlock": ANY,
    # A request that outgrows the context is refused, and never shortened.
    "num_ctx": ANY,
    "num_keep": ANY,
    "truncate": ANY,
    "shift": ANY,
    "penalize_newline": [True],
    "raw": [False],
    "system": [""],
    "template": [""],
    "context": [[]],
    "images": [[]],
}

HARMLESS: HarmlessValues = {**OPENAI, **VLLM, **SGLANG, **LLAMA_SERVER, **OLLAMA}

CHAT_ONLY: HarmlessValues = {
    "tools": [[]],
    "tool_choice": ["none", "auto"],
    "parallel_tool_calls": ANY,
    "chat_template_kwargs": [{}],
    "add_generation_prompt": ANY,
    "continue_final_message": [False],
    "top_logprobs": [0],
}
"""A completion takes these fields of a chat."""


def in_own_fields(body: Json, own_names: Collection[str], harmless: HarmlessValues) -> Json:
    """Returns the body with its aliases renamed, and without what can't change the answer."""
    body = {name: value for name, value in body.items() if value is not None}
    if isinstance(body.get("options"), dict):  # Ollama's clients nest their sampling fields.
        for name, value in body.pop("options").items():
            _set(body, name, value, f"options.{name}"[:MAX_QUOTED_CHARACTERS])
    for name in sorted(body.keys() & ALIASES.keys()):
        alias = ALIASES[name]
        value = body.pop(name)
        if alias.own_name not in body or value != alias.neutral:
            _set(body, alias.own_name, value, name)
    for name in sorted(body.keys() & harmless.keys()):
        if name not in own_names:
            _check_harmless(name, body.pop(name), harmless[name])
    return body


def _set(body: Json, name: str, value: object, given_as: str) -> None:
    if value is not None and body.setdefault(name, value) != value:
        raise invalid(given_as, f"it differs from {name[:MAX_QUOTED_CHARACTERS]}; send only one")


def _check_harmless(name: str, value: object, accepted: Sequence[object] | None) -> None:
    if accepted is not ANY and value not in accepted:
        values = " or ".join(orjson.dumps(each).decode() for each in accepted)
        raise invalid(name, f"this parameter is not supported, except as {values}")
