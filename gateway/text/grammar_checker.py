"""Checks that a request's grammar compiles within the limits, before any worker sees it."""

import hashlib
import re
from collections import OrderedDict
from pathlib import Path

from pdmesh.errors import GRAMMAR_FIELD, Code, RequestError, invalid
from pdmesh.sampling.grammars import GATEWAY_POLICY, Grammars

from ..request import Request
from .constraints import GRAMMAR_RULE, subject_of

MAX_REMEMBERED_GRAMMARS = 4096
POSITIONS = re.compile(r"(?:(?:at )?(\d+)\(\d+\): )+")
REWORDINGS = {
    r"failed to compile JSON schema: ": "",
    r"oneOf constraints are not supported.*": "one value may fit two options of a oneOf",
    r"Unimplemented keys: (.*)": r"these keywords are not supported: \1",
    r"Unsatisfiable schema: ": "no value fits it: ",
    r"circular references with sibling keys.*": (
        "a $ref that leads back to itself has other keywords beside it"
    ),
    r"patternProperty regexes (.*) are not disjoint": (
        r"one key may match both \1 in patternProperties"
    ),
    r"min/maxProperties only supported.*": (
        "minProperties or maxProperties is beside properties that are optional"
    ),
    r"^invalid regex (.*?)(?: \(in regex\): regex parse error:|(?<=.{250}) )": (
        r"the pattern \1 is invalid:"
    ),
    r"regex parse error:": "a pattern is invalid:",
    r"^lexer error$": "it has a character or an escape that the syntax doesn't allow",
    r"^lexer error: too many.*": "its patterns are too complex",
    r"Unable to determine if regex is empty.*": "the rules for one string are too complex together",
    r"NoExtension(?:Bias)?": "no text can follow, and it can't end here either",
}
"""llguidance's errors speak of its own options and workings."""


def as_client_error(error: RequestError, request: Request) -> RequestError:
    """Rewords an error that has GRAMMAR_FIELD, which is no field of any client's API."""
    if error.field != GRAMMAR_FIELD:
        return error
    if error.code is not Code.INVALID:  # It is `non_finite_logits`.
        return RequestError(Code.INTERNAL, str(error))
    grammar = request.sampling.grammar
    reason = _reworded(str(error).removeprefix(f"{GRAMMAR_FIELD}: "), grammar)
    return invalid(request.constraint_field, f"{subject_of(grammar)} can't be enforced: {reason}")


def _reworded(reason: str, grammar: str) -> str:
    """A position means something to the client only if it is in a grammar that the client wrote."""
    position = POSITIONS.match(reason)
    reason = reason[position.end() :] if position else reason
    for pattern, words in REWORDINGS.items():
        reason = re.sub(pattern, words, reason)
    if position and grammar.startswith(f"{GRAMMAR_RULE}:"):
        return f"line {position[1]}: {reason}"
    return reason


class GrammarChecker:
    def __init__(self, folder: Path, vocab_size: int) -> None:
        self._grammars = Grammars(folder, vocab_size, GATEWAY_POLICY)
        self._accepted: OrderedDict[bytes, None] = OrderedDict()
        """The digests of the grammars that have compiled, oldest first."""

    async def check(self, request: Request) -> None:
        grammar = request.sampling.grammar
        digest = hashlib.sha256(grammar.encode()).digest()
        if digest in self._accepted:
            return
        try:
            await self._grammars.prepare(grammar)
        except RequestError as error:
            raise as_client_error(error, request) from None
        self._accepted[digest] = None
        if len(self._accepted) > MAX_REMEMBERED_GRAMMARS:
            self._accepted.popitem(last=False)
