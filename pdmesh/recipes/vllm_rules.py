"""The rules for workers whose engine is vLLM: the settings and flags that they can't honour."""

from collections.abc import Iterator

from pdmesh.config import names, no_effect, vllm
from pdmesh.config.engine_args import flags_in
from pdmesh.config.settings import WorkerSettings
from pdmesh.recipes.findings import Finding
from pdmesh.recipes.prefixes import completions
from pdmesh.recipes.recipe import Group, Recipe

QUANTISE_IN_VLLM = "remove it, and give vLLM's --quantization in engine_args"
REFUSED_VALUES = {
    ("weight_dtype", "int8"): QUANTISE_IN_VLLM,
    ("weight_dtype", "int4"): QUANTISE_IN_VLLM,
    ("activation_dtype", "int8"): QUANTISE_IN_VLLM,
    ("kv_staging", "never"): "remove it, since a vLLM worker always stages",
    ("speculative_algorithm", "nextn"): "use ngram, since a draft model's KV can't be handed off",
    ("transport", "fake"): "choose a real transport, or set engine to pdmesh",
    ("enable_dp_attention", "true"): (
        "remove it; vLLM does the same with data_parallel_size, and an expert_parallel_size of "
        "all the ranks"
    ),
}
"""The remedy for each setting and value that only the built-in engine has."""
REFUSED_FLAGS = {
    "--kv-transfer-config": "remove it, since the mesh moves the KV; see the transport setting",
    "--revision": "set model_revision instead, which the mesh must know too",
    "--device-ids": "set device instead",
    "--config": "write that file's flags in engine_args, where they can be checked",
}
SETTINGS_OF_FLAGS = {flag: setting for setting, flag in vllm.FLAGS.items()} | {
    flag: setting for setting, flags in vllm.DERIVED_FLAGS.items() for flag in flags
}


def check(recipe: Recipe, group: Group) -> Iterator[Finding]:
    for rule in (_values, _experts, _one_node, _engine_args):
        yield from rule(recipe, group)


def check_pair(recipe: Recipe, prefill: Group, decode: Group) -> Iterator[Finding]:
    """Checks two groups, of which at least one runs vLLM."""
    for group, peer in ((prefill, decode), (decode, prefill)):
        if group.settings.engine == "pdmesh" and group.settings.kv_staging == "never":
            message = f"{group.name}'s kv_staging is never, and {peer.name}'s vLLM always stages"
            line = recipe.line_of(group, "kv_staging")
            yield Finding.error("staging-one-side", line, message, "leave kv_staging at auto")


def missing_parallelism(flag: str, found: str, line: int) -> Finding:
    message = f"{found}, and the mesh lacks {vllm.UNSUPPORTED_PARALLELISM[flag]}"
    remedy = "remove it, and use tensor_parallel_size"
    return Finding.error("missing-feature", line, message, remedy)


def _values(recipe: Recipe, group: Group) -> Iterator[Finding]:
    for (setting, refused), remedy in REFUSED_VALUES.items():
        if str(getattr(group.settings, setting, None)).lower() == refused:
            message = f"{group.name} runs vLLM, which can't have {setting} {refused}"
            yield Finding.error("engine-setting", recipe.line_of(group, setting), message, remedy)


def _experts(recipe: Recipe, group: Group) -> Iterator[Finding]:
    settings = group.settings
    if settings.expert_parallel_size not in (1, settings.num_ranks):
        message = (
            f"{group.name}'s expert_parallel_size is {settings.expert_parallel_size}, and vLLM "
            "divides the experts among all of a worker's ranks or none"
        )
        remedy = f"remove it, or make it {settings.num_ranks}"
        line = recipe.line_of(group, "expert_parallel_size")
        yield Finding.error("parallel-sizes", line, message, remedy)


def _one_node(recipe: Recipe, group: Group) -> Iterator[Finding]:
    settings = group.settings
    gpus_per_node = recipe.resources.gpus_per_node
    if settings.num_nodes > 1:
        setting = "nnodes" if settings.nnodes else "ranks_per_node"
        limit = f"{setting} is {settings.nnodes or settings.ranks_per_node}"
        line = recipe.line_of(group, setting)
        remedy = f"remove {setting}"
    elif 0 < gpus_per_node < settings.num_ranks:
        limit = f"resources.gpus_per_node is {gpus_per_node}"
        size = "data_parallel_size" if settings.data_parallel_size > 1 else "tensor_parallel_size"
        line = recipe.line_of(group, size)
        remedy = f"lower {size}, and raise count"
    else:
        return
    message = (
        f"{group.name} runs vLLM, whose {settings.num_ranks} ranks must share one node, and {limit}"
    )
    yield Finding.error("parallel-sizes", line, message, remedy)


def _engine_args(recipe: Recipe, group: Group) -> Iterator[Finding]:
    line = recipe.line_of(group, "engine_args")
    given = _given_settings(group.settings)
    for written, value in flags_in(group.settings.engine_args).items():
        flag = _full_name(written)
        setting = SETTINGS_OF_FLAGS.get(flag) or SETTINGS_OF_FLAGS.get(flag.replace("--no-", "--"))
        found = f"{group.name}'s engine_args has {written}"
        if flag in REFUSED_FLAGS:
            yield Finding.error("engine-args", line, found, REFUSED_FLAGS[flag])
        elif flag in vllm.UNSUPPORTED_PARALLELISM and value != "1":
            yield missing_parallelism(flag, found, line)
        elif flag in vllm.MULTI_NODE_FLAGS and value not in vllm.MULTI_NODE_FLAGS[flag]:
            message = f"{found}, and a vLLM worker starts all its ranks itself, on one node"
            yield Finding.error("engine-args", line, message, "remove it")
        elif setting in vllm.READ_BY_THE_MESH:
            message = f"{found}, which the mesh must know too"
            yield Finding.error("engine-args", line, message, f"set {setting} instead")
        elif setting in given:
            message = f"{found}, and {setting} sets the same"
            yield Finding.error("engine-args", line, message, "remove one of them")


def _given_settings(settings: WorkerSettings) -> set[str]:
    """Returns the settings that were given, without those that only another role uses."""
    return no_effect.without_other_roles_settings(settings).model_fields_set


def _full_name(written: str) -> str:
    """vLLM also takes a flag's short form, or any start of its name that no other flag has."""
    flag = vllm.LONG_FLAGS.get(written, written)
    found = completions("vllm", flag.removeprefix("--"))
    return names.flag(found[0]) if len(found) == 1 else flag
