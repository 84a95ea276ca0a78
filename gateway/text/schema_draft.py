"""One schema, while each keyword that llguidance lacks is said in others that it has.

A rewrite edits the schema's own keywords, and leaves its subschemas as the client wrote them. It
finds its keyword taken out, and puts back what can stay. If it gives the keyword up, it leaves the
schema looser, never tighter.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from ..request import Json
from .schema_document import Effort, Schema, SchemaDocument
from .schema_negation import Negator
from .schema_overlap import Overlaps

IN_PLACE = {"$ref", "allOf", "anyOf", "oneOf", "if", "dependentSchemas", "dependencies"}
MAX_BRANCHES = 128
MAX_BRANCH_WEIGHT = 2048
"""These bound the alternatives that conditions make of a value, and those times its keys."""


class UnenforceableError(Exception):
    """The keyword has been left out. The text, if any, says what about it is the obstacle."""


@dataclass
class Place:
    """One value of an answer, to which several schemas may apply."""

    num_branches: int = 1
    has_added_keys: bool = False
    """Whether a rewrite may have listed properties that the client's schemas don't."""


class Reasoner:
    """What the rewrites of one document have in common."""

    def __init__(self, document: SchemaDocument, effort: Effort) -> None:
        self.document = document
        self.effort = effort
        self.overlaps = Overlaps(document, effort)
        self.negate = Negator(document, effort).negate
        self.tagged: dict[tuple[int, str], Schema] = {}
        """The options of discriminated unions, each changed to require its tag."""


@dataclass
class Draft:
    """One schema, while its keywords are being rewritten."""

    reasoner: Reasoner
    keywords: Json
    context: Sequence[Schema]
    """The schemas that apply to the same value. The client's own form of this one is the last."""
    place: Place
    extras: list[Schema] = field(default_factory=list)
    """Further schemas that the value must fit."""

    def add_branches(self, options: Sequence[Schema]) -> None:
        """Requires one of the options. llguidance copies the whole value's grammar for each."""
        parts = self.reasoner.overlaps.parts(self.context)
        weight = 1 + sum(len(part.get("properties", ())) for part in parts)
        num_branches = self.place.num_branches * self._num_branches({"anyOf": options})
        if num_branches > max(2, min(MAX_BRANCHES, MAX_BRANCH_WEIGHT // weight)):
            raise UnenforceableError("it makes too many alternatives")
        self.place.num_branches = num_branches
        self.place.has_added_keys = True
        self.extras.append({"anyOf": options})

    def _num_branches(self, schema: Schema) -> int:
        self.reasoner.effort.spend()
        if isinstance(schema, bool):
            return 1
        keywords = self.reasoner.document.keywords(schema)
        num_branches = max(1, sum(map(self._num_branches, keywords.get("anyOf", ()))))
        for part in keywords.get("allOf", ()):
            num_branches = min(num_branches * self._num_branches(part), MAX_BRANCH_WEIGHT)
        return num_branches


Rewrites = dict[str, Callable[..., None]]
"""Each takes a draft and its keyword's value. They run in the order in which they are listed."""


def ignore(draft: Draft, value: object) -> None:
    """The keyword only qualifies another, which is absent or has been rewritten."""


def unevaluated(draft: Draft, schema: Schema, rest: str, evaluators: set[str]) -> None:
    """`rest` is the keyword that means the same, if the schema has none of `evaluators`."""
    if schema is True or rest in draft.keywords:
        return
    own = draft.context[-1]
    if isinstance(own, dict) and (found := evaluators & own.keys()):
        raise UnenforceableError(f"it is beside {min(found)}")
    draft.keywords[rest] = schema
