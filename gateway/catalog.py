"""The served models as a job knows them, since only a parsed body says which one it means."""

from collections.abc import Sequence
from dataclasses import dataclass

from pdmesh.errors import Code, RequestError

from .limits import MAX_QUOTED_CHARACTERS
from .preprocessor import PreparedRequest, Preprocessor
from .request import Request


@dataclass(frozen=True)
class Catalog:
    models: Sequence[Preprocessor]

    def select(self, name: str | None) -> Preprocessor:
        """A request that names no model means the first."""
        for model in self.models:
            if not name or name == model.model_name:
                return model
        served = ", ".join(repr(model.model_name) for model in self.models)
        asked = (name or "")[:MAX_QUOTED_CHARACTERS]
        reason = f"{asked!r} is not served here; this gateway serves {served}"
        raise RequestError(Code.NOT_FOUND, f"model: {reason}", "model")

    def prepare(self, request: Request) -> PreparedRequest:
        return self.select(request.model).prepare(request)
