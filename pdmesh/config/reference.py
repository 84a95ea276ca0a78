"""Prints the settings reference, docs/settings.md."""

from pydantic.fields import FieldInfo

from pdmesh.config.settings import ROLES
from pdmesh.config.sources import choices, description, spellings

HEAD = """\
# Settings

<!-- Written by `make docs` from pdmesh/config/settings.py. -->

A setting such as `page_size` can be given in three ways. The first two win over the third.

| Way | Example |
|---|---|
| A flag of one process | `pdmesh decode --page-size 32` |
| `--set ROLE.KEY=VALUE` with `pdmesh up` | `pdmesh up --set workers.page_size=32` |
| A variable, which every process that has the setting reads | `PDMESH_PAGE_SIZE=32` |

ROLE is `bootstrap`, `gateway`, `prefill`, `decode`, or `workers` for the last two. A second name
in the table is SGLang's, and works in all three ways. Each is also a key of a [recipe](recipes.md).

| Setting | Roles | Default | Meaning |
|---|---|---|---|
"""


def _row(name: str, field: FieldInfo, roles: list[str]) -> str:
    who = "all" if len(roles) == len(ROLES) else ", ".join(roles)
    default = "" if field.default in (None, "") else f"`{field.default}`".replace("False", "false")
    meaning = description(field)
    if choices(field):
        meaning += " One of " + ", ".join(f"`{choice}`" for choice in choices(field)) + "."
    names = ", ".join(f"`{spelling}`" for spelling in spellings(name))
    return f"| {names} | {who.replace('prefill, decode', 'workers')} | {default} | {meaning} |\n"


def render() -> str:
    rows: dict[tuple[str, object, str], tuple[FieldInfo, list[str]]] = {}
    for role, kind in ROLES.items():
        for name, field in kind.model_fields.items():
            key = (name, field.default, description(field))
            rows.setdefault(key, (field, []))[1].append(role)
    return HEAD + "".join(_row(key[0], *rows[key]) for key in sorted(rows, key=lambda k: k[0]))


if __name__ == "__main__":
    print(render(), end="")
