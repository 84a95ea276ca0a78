"""From a file, and the options beside it, to checked recipes."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pdmesh.errors import StartupError
from pdmesh.recipes import rules, srt_slurm, variants
from pdmesh.recipes.build import ROLES, build
from pdmesh.recipes.findings import Findings, UnreadableError, report
from pdmesh.recipes.recipe import VERSION, Recipe
from pdmesh.recipes.tree import Node, canonical, parse

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Changes:
    """What the command line says, which wins over the file."""

    model: str | None = None
    overrides: Sequence[str] = ()
    """Each is PATH=VALUE. An empty value removes the key."""
    variant: str | None = None


@dataclass
class Loaded:
    file: str
    recipes: dict[str, Recipe] = field(default_factory=dict)
    """By variant."""
    findings: Findings = field(default_factory=Findings)

    @property
    def key_counts(self) -> str:
        counts = Counter(report.status for report in self.findings.keys)
        return ", ".join(f"{counts[s]} {s}" for s in ("mapped", "irrelevant", "unsupported"))


def load(file: str, changes: Changes, environ: Mapping[str, str]) -> Loaded:
    loaded = Loaded(file)
    try:
        _load(loaded, changes, environ)
    except UnreadableError as error:
        loaded.findings.found[error.finding] = None
    return loaded


def _load(loaded: Loaded, changes: Changes, environ: Mapping[str, str]) -> None:
    path, findings = Path(loaded.file), loaded.findings
    try:
        root = parse(path.read_bytes())
    except OSError as error:
        raise UnreadableError(
            "file", 0, f"it can't be read: {error.strerror}", "check the path"
        ) from None
    is_foreign = srt_slurm.is_srt_slurm(root)
    if not is_foreign and (version := root.get("version")).value != str(VERSION):
        message = f"its version is {version.plain() or 'missing'}, and this pdmesh reads {VERSION}"
        raise UnreadableError(
            "version", version.line, message, f"write `version: {VERSION}`, or upgrade pdmesh"
        )
    fixed = {canonical(override.partition("=")[0]) for override in changes.overrides}
    trees = dict(variants.srt_slurm(root) if is_foreign else variants.own(root, fixed))
    chosen = {k: v for k, v in trees.items() if changes.variant in (None, k, k.partition(",")[0])}
    if not chosen:
        remedy = f"it has {', '.join(filter(None, trees)) or 'only the one'}"
        raise UnreadableError("variant", 0, f"it has no variant {changes.variant}", remedy)
    for label, tree in chosen.items():
        tree = srt_slurm.translate(tree, findings) if is_foreign else tree
        tree = variants.with_variables(_changed(tree, changes), environ, findings)
        name = " ".join(filter(None, [str(tree.get("name").value or path.stem), label]))
        if recipe := build(tree, name, environ, findings):
            loaded.recipes[label] = recipe
            findings.found |= dict.fromkeys(rules.check(recipe))


def _changed(tree: Node, changes: Changes) -> Node:
    settings = (
        [
            f"workers.model={changes.model}",
            f"gateway.model={changes.model}",
            f"model={changes.model}",
        ]
        if changes.model
        else []
    )
    for override in sorted(
        [*settings, *changes.overrides], key=lambda x: not x.startswith("workers.")
    ):
        path, equals, value = override.partition("=")
        if not equals:
            raise UnreadableError("bad-value", 0, f"--set {path} has no value", "write PATH=VALUE")
        section, _, key = path.partition(".")
        if section in ("sweep", "overrides") and (key or value):
            message = f"--set can only remove {section}"
            raise UnreadableError("bad-value", 0, message, "change the file, or see --variant")
        if section == "workers":  # It wins over what the file gives a group.
            for role in ROLES.keys() & tree.entries.keys():
                tree = tree.with_value([role, canonical(key)], Node(None))
        tree = variants.with_setting(tree, path, Node(value.replace("${", "$${") or None))
    return tree


def checked(file: str, changes: Changes, environ: Mapping[str, str]) -> list[Recipe]:
    loaded = load(file, changes, environ)
    if loaded.findings.keys:
        log.info("%s: keys %s; `pdmesh validate --keys` lists them", file, loaded.key_counts)
    report(loaded.findings, file)
    return list(loaded.recipes.values())


def only(file: str, changes: Changes, environ: Mapping[str, str]) -> Recipe:
    if len(labels := load(file, changes, environ).recipes) > 1:
        raise StartupError(
            f"{file} has several variants; choose with --variant: {'; '.join(labels)}"
        )
    return checked(file, changes, environ)[0]
