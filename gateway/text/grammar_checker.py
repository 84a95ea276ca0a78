"""Checks that a request's grammar compiles within the limits, before any worker sees it."""

import hashlib
from collections import OrderedDict
from pathlib import Path

from pdmesh.errors import GRAMMAR_FIELD, Code, RequestError, invalid
from pdmesh.sampling.grammars import GATEWAY_POLICY, Grammars

from ..request import Request

MAX_REMEMBERED_GRAMMARS = 4096


def as_client_error(error: RequestError, request: Request) -> RequestError:
    """Rewords an error that has GRAMMAR_FIELD, which is no field of any client's API."""
    if error.field != GRAMMAR_FIELD:
        return error
    if error.code is not Code.INVALID:  # It is `non_finite_logits`.
        return RequestError(Code.INTERNAL, str(error))
    reason = str(error).removeprefix(f"{GRAMMAR_FIELD}: ")
    return invalid(request.constraint_field, f"the schema can't be enforced: {reason}")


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
