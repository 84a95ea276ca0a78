"""Completes options' names. SGLang and vLLM use argparse, which takes any unique prefix."""

import functools

from pdmesh.config.names import canonical
from pdmesh.recipes import option_names

NAMES = {"sglang": option_names.SGLANG, "vllm": option_names.VLLM}
SYNONYMS = {
    "pp_size": "pipeline_parallel_size",
    "speculative_draft_model": "speculative_draft_model_path",
    "device_memory_utilization": "gpu_memory_utilization",
}
"""An engine has two names for each of these options."""
NEGATION = "no_"


@functools.cache
def _names(engine: str) -> list[str]:
    return NAMES[engine].replace("-", "_").split()


def completions(engine: str, written: str) -> list[str]:
    """Returns the options that a name may stand for, with underscores. A whole name is only itself.

    vLLM's switches also have a form that starts with `no-`.
    """
    name = written.replace("-", "_")
    if engine == "vllm" and name.startswith(NEGATION):
        return [NEGATION + each for each in completions(engine, name.removeprefix(NEGATION))]
    known = _names(engine)
    matches = [name] if name in known else [each for each in known if each.startswith(name)]
    options = [SYNONYMS.get(each, each) for each in matches]
    return list({canonical(option): option for option in options}.values())
