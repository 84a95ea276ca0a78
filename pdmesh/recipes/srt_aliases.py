"""An srt-slurm recipe may name its model and its container by aliases that only its cluster has."""

import re
from collections.abc import Iterator

from pdmesh.recipes.findings import Finding
from pdmesh.recipes.recipe import Recipe
from pdmesh.recipes.srt_translation import reason_for
from pdmesh.recipes.tree import Node

UNQUANTISED = "unquantised"
PRECISIONS = {
    r".*(fp4|nvf4).*": "fp4",
    r".*fp8.*": "fp8",
    r".*(int4|awq|gptq|w4a16).*": "int4",
    r".*(int8|w8a8).*": "int8",
    r".*(bf16|fp16|bfloat16|float16).*": UNQUANTISED,
    # These were published quantised, and their names don't say so.
    r"deepseek-ai/deepseek-v4.*|openai/gpt-oss.*": "fp4",
    r"deepseek-ai/deepseek-(v3|r1(?!.*(distill|qwen))).*|minimaxai/minimax-m2.*": "fp8",
    r"moonshotai/kimi-k2-(base|instruct).*|xiaomimimo/mimo-v2.*": "fp8",
}
"""The precision that a name in lower case stands for, be it a checkpoint's or a recipe's word."""


def is_alias(name: str) -> bool:
    """A path, an image and a name on the hub each have one of these characters."""
    return not re.search(r"[/:#@$]", name)


def check_precision(source: Node, recipe: Recipe) -> Iterator[Finding]:
    """A recipe often serves a quantised copy under the name of the original checkpoint."""
    path = source.get("model", "path")
    alias = str(path.value)
    stated = source.get("model", "precision")
    repository = source.get("identity", "model", "repo").value
    for group in recipe.groups:
        model = group.settings.model
        # The command line, or a role's own option, may have replaced the model.
        is_replaced = recipe.line_of(group, "model") != path.line
        if is_replaced or not is_alias(alias) or is_alias(model) or model == repository:
            continue
        if mismatch := _mismatch(str(stated.value), alias, model):
            message = (
                f"precision is {stated.value}, but {alias} is a cluster's alias, and pdmesh takes "
                f"the served name {model} for the checkpoint, {mismatch}"
            )
            remedy = f"give the {stated.value} checkpoint as --model, or as identity.model.repo"
            yield Finding.warning("precision", stated.line, message, remedy)


def _precision(name: str) -> str | None:
    return reason_for(PRECISIONS, name.lower())


def _mismatch(stated: str, alias: str, model: str) -> str | None:
    wanted = _precision(stated)
    found = _precision(model)
    if wanted in (None, found):
        return None
    if found:
        return f"which is {found}"
    # Many originals are FP8 and don't say so. An alias that says so is more likely a copy's.
    may_be_original = wanted == UNQUANTISED or (wanted == "fp8" and _precision(alias) != wanted)
    return None if may_be_original else "whose name doesn't say so"
