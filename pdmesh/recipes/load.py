"""Turns a recipe file, and the command line's options, into checked recipes."""

import logging
import typing
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from pdmesh.config.model_list import MODEL_OPTIONS
from pdmesh.config.names import canonical, canonical_value
from pdmesh.config.sources import with_sections, workers_first
from pdmesh.errors import StartupError
from pdmesh.recipes import labels, rules, srt_aliases, srt_slurm, variants
from pdmesh.recipes.build import GROUP_ROLES, TOP_LEVEL_KEYS, build
from pdmesh.recipes.findings import Findings, KeyStatus, UnreadableError, report
from pdmesh.recipes.recipe import VERSION, Recipe
from pdmesh.recipes.tree import Node, parse

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RecipeOptions:
    """The command line's options, which win over the file."""

    model: str | None = None
    overrides: Sequence[str] = ()
    """Each override is PATH=VALUE, or SETTING=VALUE. An empty value removes the key."""
    variant: str | None = None


@dataclass
class LoadedFile:
    file: str
    recipes: dict[str, Recipe] = field(default_factory=dict)
    """The recipes, by the label of their variant."""
    findings: Findings = field(default_factory=Findings)

    @property
    def key_counts(self) -> str:
        counts = Counter(key.status for key in self.findings.keys)
        return ", ".join(f"{counts[status]} {status}" for status in typing.get_args(KeyStatus))


def load(file: str, options: RecipeOptions, environ: Mapping[str, str]) -> LoadedFile:
    """Never raises for a mistake in the file: every mistake is among the findings."""
    loaded = LoadedFile(file)
    try:
        _load(loaded, options, environ)
    except UnreadableError as error:
        loaded.findings.add([error.finding])
    return loaded


def load_checked(file: str, options: RecipeOptions, environ: Mapping[str, str]) -> list[Recipe]:
    """Returns every variant, after logging the warnings and raising on any error."""
    return _checked(load(file, options, environ))


def load_single(file: str, options: RecipeOptions, environ: Mapping[str, str]) -> Recipe:
    """Does the same as `load_checked`, for a command that can use only one variant."""
    loaded = load(file, options, environ)
    if len(loaded.recipes) > 1:
        choices = "; ".join(loaded.recipes)
        raise StartupError(f"{file} has several variants; choose with --variant: {choices}")
    return _checked(loaded)[0]


def _checked(loaded: LoadedFile) -> list[Recipe]:
    if loaded.findings.keys:
        log.info("%s: keys %s; `pdmesh validate --keys` lists them", loaded.file, loaded.key_counts)
    report(loaded.findings, loaded.file)
    return list(loaded.recipes.values())


def _load(loaded: LoadedFile, options: RecipeOptions, environ: Mapping[str, str]) -> None:
    path = Path(loaded.file)
    findings = loaded.findings
    root = _read(path)
    options = replace(options, overrides=with_sections(options.overrides, TOP_LEVEL_KEYS))
    is_srt_slurm = srt_slurm.is_srt_slurm(root)
    if is_srt_slurm:
        trees = dict(variants.of_srt_slurm(root))
    else:
        _check_version(root)
        fixed = {override.partition("=")[0] for override in options.overrides}
        trees = dict(variants.of_pdmesh(root, fixed))
    for label, source in _chosen(trees, options.variant).items():
        tree = srt_slurm.translate(source, findings) if is_srt_slurm else source
        _warn_of_replaced_models(tree, options, findings)
        tree = _without_replaced_revision(tree, options, findings)
        tree = variants.with_variables(_with_options(tree, options), environ, findings)
        name = str(tree.get("name").value or path.stem)
        if recipe := build(tree, f"{name} {label}" if label else name, environ, findings):
            recipe = loaded.recipes[label] = replace(recipe, is_srt_slurm=is_srt_slurm)
            findings.add(rules.check(recipe))
            if is_srt_slurm:
                findings.add(srt_aliases.check_precision(source, recipe))
    findings.add(labels.check_names(loaded.recipes.values()))


def _read(path: Path) -> Node:
    try:
        return parse(path.read_bytes())
    except OSError as error:
        message = f"it can't be read: {error.strerror}"
        raise UnreadableError("file", 0, message, "check the path") from None


def _check_version(root: Node) -> None:
    version = root.get("version")
    if version.value != str(VERSION):
        message = f"its version is {version.plain() or 'missing'}, and this pdmesh reads {VERSION}"
        remedy = f"write `version: {VERSION}`, or upgrade pdmesh"
        raise UnreadableError("version", version.line, message, remedy)


def _chosen(trees: Mapping[str, Node], variant: str | None) -> dict[str, Node]:
    """`variant` is a whole label, or the part before its first comma: an override's name."""
    chosen = {
        label: tree
        for label, tree in trees.items()
        if variant in (None, label, label.partition(",")[0])
    }
    if not chosen:
        remedy = f"it has {', '.join(filter(None, trees)) or 'only the one'}"
        raise UnreadableError("variant", 0, f"it has no variant {variant}", remedy)
    return chosen


def _warn_of_replaced_models(tree: Node, options: RecipeOptions, findings: Findings) -> None:
    default = tree.get("workers", "model").value or tree.get("model").value
    groups = [group for role in GROUP_ROLES for group in tree.get(role).items if group.value]
    named = {str(model) for group in groups if (model := group.get("model").value or default)}
    if options.model and len(named) > 1:
        message = f"--model replaces all {len(named)} of the recipe's models"
        findings.warn("no-effect", 0, message, "to replace one, use --set GROUP.model=NAME")


def _without_replaced_revision(tree: Node, options: RecipeOptions, findings: Findings) -> Node:
    """The file's `model_revision` holds only while the command line keeps it and its model."""
    paths = [override.partition("=")[0] for override in options.overrides]
    is_given = any(canonical(path) == "model_revision" for path in paths)
    sections = [tree.get(name) for name in ("gateway", "workers", *GROUP_ROLES)]
    owners = [tree, *(group for section in sections for group in section.items)]
    pinned = [owner.get("model_revision") for owner in owners if "model_revision" in owner.entries]
    is_other_model = options.model and all(
        owner.get("model").value != options.model for owner in owners
    )
    if not (pinned and (is_given or is_other_model)):
        return tree
    if not any(canonical(path).endswith("model_revision") for path in paths):
        message = (
            f"model_revision {pinned[0].plain()} is left out, since --model replaces the model"
        )
        findings.warn("no-effect", pinned[0].line, message, "give --model-revision to pin that one")
    for path in ("model_revision", "gateway.model_revision", "workers.model_revision"):
        tree = _with_override(tree, f"{path}=")
    return tree


def _with_options(tree: Node, options: RecipeOptions) -> Node:
    overrides = list(options.overrides)
    if options.model:
        paths = ("workers.model", "gateway.model", "model")
        overrides = [f"{path}={options.model}" for path in paths] + overrides
    for override in workers_first(overrides):
        tree = _with_override(tree, override)
    return tree


def _with_override(tree: Node, override: str) -> Node:
    path, equals, value = override.partition("=")
    if not equals:
        raise UnreadableError("bad-value", 0, f"--set {path} has no value", "write PATH=VALUE")
    section, _, key = path.partition(".")
    if section in ("sweep", "overrides") and (key or value):
        message = f"--set can only remove {section}"
        raise UnreadableError("bad-value", 0, message, "change the file, or see --variant")
    if section == "workers" or (section == "gateway" and canonical(key) in MODEL_OPTIONS):
        # The override also wins over the value that the file gives a group.
        for role in GROUP_ROLES.keys() & tree.entries.keys():
            tree = tree.with_value([role, canonical(key)], Node(None))
    # Only the file's own values take variables.
    literal = canonical_value(path, value).replace("${", "$${")
    return variants.with_setting(tree, path, Node(literal or None))
