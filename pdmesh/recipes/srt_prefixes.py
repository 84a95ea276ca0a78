"""Gives the engine's options in an srt-slurm recipe their whole names, before they are read."""

from dataclasses import replace

from pdmesh.config.names import ALIASES, WEAK_ALIASES, canonical
from pdmesh.recipes import srt_keys, srt_vllm_keys
from pdmesh.recipes.prefixes import completions
from pdmesh.recipes.srt_translation import Leaf, Translation, reason_for
from pdmesh.recipes.tree import Node

TABLES = {
    "sglang": srt_keys.IRRELEVANT_OPTIONS,
    "vllm": srt_vllm_keys.IRRELEVANT_OPTIONS | srt_vllm_keys.UNSUPPORTED_OPTIONS,
}
"""What these patterns match is a whole name, even if the engine has since dropped it."""


def complete_options(translation: Translation, role: str) -> None:
    """Renames the role's options in the source. One that can't be used is reported and removed."""
    options = translation.options(role)
    if not options.entries:
        return
    path = ["backend", translation.options_section, role]
    section = ".".join(translation.source.get(*path[:depth]).key for depth in (1, 2, 3))
    completed: dict[str, Node] = {}
    for name, node in sorted(options.entries.items(), key=_precedence):
        leaf = Leaf(f"{section}.{node.key}", node)
        found = _completions(translation.engine, name)
        if len(found) > 1:
            first, second = (each.replace("_", "-") for each in found[:2])
            problem = f"{node.key} may be {first} or {second}, so it is left out"
            translation.left_out(leaf, problem, "write it in full")
        elif (winner := completed.setdefault(canonical(found[0]), node)) is node:
            continue
        elif winner.plain() == node.plain():
            translation.irrelevant(leaf, f"{winner.key} says the same")
        else:
            translation.left_out(leaf, f"{winner.key} overrides {node.key}", "remove one")
    in_order = dict(sorted(completed.items(), key=lambda entry: entry[1].line))
    translation.source = translation.source.with_value(path, replace(options, value=in_order))


def _precedence(entry: tuple[str, Node]) -> tuple[bool, int]:
    """srt-slurm sorts the flags and argparse keeps the last, so of two prefixes the longer wins."""
    name, node = entry
    return name in WEAK_ALIASES, -len(node.key)


def _completions(engine: str, name: str) -> list[str]:
    """`name` has had any alias resolved. One that no option starts with is left as it is."""
    is_whole = name in ALIASES.values() or reason_for(TABLES[engine], name.removeprefix("no_"))
    return [name] if is_whole else completions(engine, name) or [name]
