"""Sorts a recipe's groups by the model that they serve, before any of their values is typed."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from pydantic import ValidationError

from pdmesh.config.model_list import MODEL_IDENTITY, MODEL_OPTIONS
from pdmesh.recipes.findings import Finding
from pdmesh.recipes.sections import GroupKeys
from pdmesh.recipes.tree import Node

Keys = dict[str, Node]


@dataclass(frozen=True, eq=False)
class GroupNode:
    role: str
    node: Node

    @property
    def is_empty(self) -> bool:
        """A group with a count of 0 starts no worker, but may still say which model is served."""
        try:
            return GroupKeys(count=self.node.get("count").plain()).count == 0
        except ValidationError:
            return False


@dataclass(frozen=True)
class ModelNodes:
    groups: list[GroupNode]
    identity: Keys
    """These keys say which model it is."""
    shared: Keys
    """These keys hold for each of the groups that doesn't have its own."""

    @property
    def options(self) -> Keys:
        """The gateway's settings that the groups give for their model."""
        return _merged([group.node for group in self.groups], MODEL_OPTIONS)


def _merged(sections: Sequence[Node], names: Sequence[str]) -> Keys:
    """A later section wins over an earlier one."""
    return {name: node for each in sections for name, node in each.entries.items() if name in names}


def _text(keys: Mapping[str, Node], name: str) -> str:
    return str(keys[name].plain()) if name in keys else ""


def split(tree: Node, groups: Sequence[GroupNode]) -> list[ModelNodes]:
    """Returns the recipe's models, in the order of the file.

    What one process is given holds for all the others, unless two groups then disagree on `model`
    or on `served_model_name`. Only such a recipe has several models.
    """
    workers = tree.get("workers")
    sections = [*(group.node for group in groups), workers, tree.get("gateway"), tree]
    mesh_wide = _merged(sections, MODEL_IDENTITY)
    by_group = [mesh_wide | workers.entries | group.node.entries for group in groups]
    named = {(_text(keys, "model"), _text(keys, "served_model_name")) for keys in by_group}
    by_name = _by_served_name(tree, groups)
    if len(named) < 2 or len(by_name) < 2:
        return [ModelNodes(list(groups), identity=mesh_wide, shared=mesh_wide)]
    return [_one_of_several(tree, members) for members in by_name.values()]


def _by_served_name(tree: Node, groups: Sequence[GroupNode]) -> dict[str, list[GroupNode]]:
    by_name: dict[str, list[GroupNode]] = {}
    for group in sorted(groups, key=lambda group: group.node.line):
        keys = _merged([tree, tree.get("workers"), group.node], MODEL_IDENTITY)
        name = _text(keys, "served_model_name") or _text(keys, "model")
        by_name.setdefault(name, []).append(group)
    return by_name


def _one_of_several(tree: Node, groups: list[GroupNode]) -> ModelNodes:
    sections = [tree.get("workers")]
    if any(_has_recipes_model(tree, group) for group in groups):
        sections.insert(0, tree)
    defaults = _merged(sections, MODEL_IDENTITY)
    own = _merged([group.node for group in groups], MODEL_IDENTITY)
    return ModelNodes(groups, identity=defaults | own, shared=own | defaults)


def _has_recipes_model(tree: Node, group: GroupNode) -> bool:
    keys = _merged([tree, tree.get("workers"), group.node], ["model"])
    return _text(keys, "model") == _text(tree.entries, "model")


def check(tree: Node, models: Sequence[ModelNodes]) -> Iterator[Finding]:
    for model in models:
        yield from _check_roles(tree, model, is_alone=len(models) == 1)
        yield from _check_options(model)
    if len(models) > 1:
        yield from _check_checkpoints(models)
        yield from _check_shared_keys(tree, models)


def _check_roles(tree: Node, model: ModelNodes, is_alone: bool) -> Iterator[Finding]:
    roles = {group.role for group in model.groups if not group.is_empty}
    if roles in ({"prefill", "decode"}, {"decode"}, {"aggregated"}):
        return
    emptied = [group for group in model.groups if group.is_empty and group.role != "prefill"]
    if roles <= {"prefill"} and emptied:
        group = emptied[0]
        message = f"{group.role}.count is 0, so no worker would generate tokens"
        remedy = "give at least 1; for an aggregated mesh, set prefill.count to 0"
        yield Finding.error("bad-value", group.node.get("count").line, message, remedy)
        return
    if is_alone:
        message = "a recipe has prefill and decode workers, or else aggregated ones"
        remedy = "give such groups, as in decode: {count: 1}"
        yield Finding.error("bad-value", tree.line, message, remedy)
        return
    name = _text(model.identity, "served_model_name") or _text(model.identity, "model")
    name = name or "the default model"
    line = model.groups[0].node.line
    if roles <= {"prefill"}:
        message = f"{name} has prefill workers, and no decode worker to pair with them"
        remedy = "give a decode group the same model and served_model_name"
        yield Finding.error("different-models", line, message, remedy)
    else:
        message = f"{name} has aggregated workers beside others"
        yield Finding.error("bad-value", line, message, "move them under decode")


def _check_options(model: ModelNodes) -> Iterator[Finding]:
    for name, last in model.options.items():
        for group in model.groups:
            own = group.node.entries.get(name, last)
            if own.plain() != last.plain():
                message = f"groups of one model have different values of {name}"
                remedy = "make them alike, or give each group its own served_model_name"
                yield Finding.error("different-models", own.line, message, remedy)


def _check_checkpoints(models: Sequence[ModelNodes]) -> Iterator[Finding]:
    unnamed = [model for model in models if "model" not in model.identity]
    if len(unnamed) < len(models):
        for model in unnamed:
            group = model.groups[0]
            message = f"the recipe has several models, and a group of {group.role} names none"
            yield Finding.error("different-models", group.node.line, message, "give it a model")


def _check_shared_keys(tree: Node, models: Sequence[ModelNodes]) -> Iterator[Finding]:
    """A key that would hold for no model must not pass unnoticed."""
    remedy = "give it to the groups of the model that it is for"
    if not any(_has_recipes_model(tree, group) for model in models for group in model.groups):
        for name, node in _merged([tree], MODEL_IDENTITY).items():
            message = f"the recipe's {name} holds for no group, since each has its own model"
            yield Finding.error("different-models", node.line, message, remedy)
    for name, node in _merged([tree.get("gateway")], MODEL_IDENTITY).items():
        if any(_text(model.identity, name) != str(node.plain()) for model in models):
            message = f"gateway.{name} can't hold for all of the recipe's models"
            yield Finding.error("different-models", node.line, message, remedy)
