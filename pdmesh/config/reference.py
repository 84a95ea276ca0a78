"""Prints the settings reference, docs/settings.md."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from pydantic.fields import FieldInfo

from pdmesh.config.fields import choices, description, shown_default
from pdmesh.config.hints import is_switch
from pdmesh.config.names import spellings
from pdmesh.config.settings import ROLES
from pdmesh.config.topics import Topic, topic_of

MOST_NEEDED = (
    ("gateway", "model"),
    ("gateway", "host"),
    ("gateway", "port"),
    ("decode", "device"),
    ("decode", "tensor_parallel_size"),
    ("decode", "context_length"),
    ("decode", "mem_fraction_static"),
    ("decode", "max_running_requests"),
    ("decode", "transport"),
    ("gateway", "local_prefill"),
)
"""Each setting is named with one of its roles, since `port` differs between them."""

INTRODUCTION = """\
# Settings

<!-- Written by `make docs` from the declarations in pdmesh/config. -->

A setting such as `page_size` can be given in three ways. The first two win over the third.

| Way | Example |
|---|---|
| A flag of one process, or of `pdmesh up` | `pdmesh decode --page-size 32` |
| `--set ROLE.KEY=VALUE` with `pdmesh up` | `pdmesh up --set decode.page_size=32` |
| A variable, which every process that has the setting reads | `PDMESH_PAGE_SIZE=32` |

ROLE is `bootstrap`, `gateway`, `prefill`, `decode`, or `workers` for the last two. A flag of `up`,
or a `--set` without a role, goes to every process that has the setting. Further names in a table
are vLLM's and SGLang's, and work in all three ways. Each setting is also a key of a
[recipe](recipes.md). [Flags of vLLM and SGLang](flags.md) gives the settings that match theirs.

A setting that can have no effect, such as `prefill.heartbeat_s`, is accepted with a warning that
gives the reason. A value for all workers, or in a variable, gets no warning if any worker uses it.
"""
TABLE_HEAD = "| Setting | Roles | Default | Meaning |\n|---|---|---|---|\n"


@dataclass
class _Entry:
    """A setting, with the roles for which it has the same default and meaning."""

    name: str
    declaration: FieldInfo
    roles: list[str] = field(default_factory=list)

    def row(self) -> str:
        names = ", ".join(f"`{spelling}`" for spelling in spellings(self.name))
        roles = ", ".join(self.roles).replace("prefill, decode", "workers")
        if len(self.roles) == len(ROLES):
            roles = "all"
        default = shown_default(self.declaration)
        meaning = description(self.declaration)
        values = choices(self.declaration)
        if values and not is_switch(self.name):
            meaning += " Values: " + ", ".join(f"`{value}`" for value in values) + "."
        return f"| {names} | {roles} | {default and f'`{default}`'} | {meaning} |\n"


def _entries() -> list[_Entry]:
    entries: dict[tuple[str, str, str], _Entry] = {}
    for role, kind in ROLES.items():
        for name, declaration in kind.model_fields.items():
            key = (name, shown_default(declaration), description(declaration))
            entries.setdefault(key, _Entry(name, declaration)).roles.append(role)
    return list(entries.values())


def _section(title: str, entries: Iterable[_Entry]) -> str:
    return f"\n## {title}\n\n{TABLE_HEAD}" + "".join(entry.row() for entry in entries)


def render() -> str:
    entries = _entries()
    most_needed = [
        next(entry for entry in entries if entry.name == name and role in entry.roles)
        for role, name in MOST_NEEDED
    ]
    page = INTRODUCTION + _section("The ten that most people need", most_needed)
    for topic in Topic:
        on_topic = [entry for entry in entries if topic_of(entry.declaration) is topic]
        page += _section(topic.value, sorted(on_topic, key=lambda entry: entry.name))
    return page


if __name__ == "__main__":
    print(render(), end="")
