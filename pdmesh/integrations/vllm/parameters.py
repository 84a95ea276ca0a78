"""Spells a request as vLLM's prompt and sampling parameters."""

import dataclasses
from typing import Any

from vllm import SamplingParams as VllmSampling
from vllm.inputs import tokens_input
from vllm.sampling_params import RequestOutputKind

from pdmesh.engine.request import EngineRequest, RequestKind
from pdmesh.integrations.vllm.messages import SAMPLING_ARGUMENT, TICKET_ARGUMENT
from pdmesh.sampling.params import SamplingParams

PLACEHOLDER_TOKEN = 0


def _has_placeholder(request: EngineRequest) -> bool:
    """Whether vLLM's prompt ends with a place for the token that the prefill worker will sample."""
    return request.kind is RequestKind.RECEIVED and request.max_new_tokens > 1


def _takes_likeliest(sampling: SamplingParams) -> bool:
    """Whether vLLM's own greedy choice is the one that pdmesh's sampler would make."""
    is_adjusted = sampling.needs_history or sampling.logit_bias or sampling.min_tokens
    return not (sampling.temperature or is_adjusted)


def to_prompt(request: EngineRequest) -> Any:
    placeholder = [PLACEHOLDER_TOKEN] if _has_placeholder(request) else []
    return tokens_input([*request.token_ids, *placeholder], cache_salt=request.cache_salt or None)


def to_parameters(
    request: EngineRequest, key: str, sealed_ticket: bytes, has_sampler: bool, skips_cache: bool
) -> Any:
    sampling = request.sampling
    extra_args: dict[str, Any] = {TICKET_ARGUMENT: sealed_ticket}
    draws: dict[str, Any] = {"temperature": 0}
    if not has_sampler:
        draws = {
            "temperature": sampling.temperature,
            "top_k": sampling.top_k,
            "top_p": sampling.top_p,
            "repetition_penalty": sampling.repetition_penalty,
        }
    elif not _takes_likeliest(sampling):
        unscored = dataclasses.replace(sampling, logprobs=None)
        extra_args[SAMPLING_ARGUMENT] = [key, unscored.to_proto().SerializeToString()]
    # A request that comes back with part of its answer has already reported its prompt's scores.
    is_first_try = len(request.token_ids) == sampling.answer_start
    is_scored = sampling.score_prompt and is_first_try and request.kind is not RequestKind.RECEIVED
    return VllmSampling(
        **draws,
        max_tokens=request.max_new_tokens - 1
        if _has_placeholder(request)
        else request.max_new_tokens,
        stop_token_ids=sorted(request.stop_token_ids),
        ignore_eos=True,
        logprobs=sampling.logprobs,
        prompt_logprobs=(sampling.logprobs or 0) if is_scored else None,
        skip_reading_prefix_cache=is_scored or skips_cache,
        detokenize=False,
        output_kind=RequestOutputKind.DELTA,
        extra_args=extra_args,
        skip_clone=True,
    )
