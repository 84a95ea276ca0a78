"""The served models as a job knows them, since only a parsed body says which one it means."""

import pickle
from collections.abc import Callable, Iterable, Mapping
from typing import cast

from pdmesh.errors import Code, RequestError

from .jobs import Refusal, Result
from .limits import MAX_QUOTED_CHARACTERS, Data
from .preprocessor import PreparedRequest, Preprocessor
from .request import Request


class Catalog:
    """Each request has its own."""

    def __init__(
        self, models: Iterable[Preprocessor], why_full: Mapping[str, str] | None = None
    ) -> None:
        """`why_full` has the models that have no place for the request."""
        self._models: dict[str, Preprocessor | bytes] = {each.model_name: each for each in models}
        self._why_full = why_full or {}
        self.selected: str | None = None
        """The name of the served model that the request has asked for."""

    def __getstate__(self) -> dict[str, object]:
        """Pickles each model apart, so that another process loads only the tokenizer it needs."""
        packed = {model.model_name: pickle.dumps(model) for model in self.models}
        return vars(self) | {"_models": packed}

    @property
    def models(self) -> list[Preprocessor]:
        return list(map(self._unpacked, self._models))

    def select(self, name: str | None) -> Preprocessor:
        """A request that names no model means the first."""
        name = name or next(iter(self._models))
        if name not in self._models:
            served = ", ".join(map(repr, self._models))
            asked = name[:MAX_QUOTED_CHARACTERS]
            reason = f"{asked!r} is not served here; this gateway serves {served}"
            raise RequestError(Code.NOT_FOUND, f"model: {reason}", "model")
        self.selected = name
        if name in self._why_full:  # A flood for one model must not cost its tokenizing.
            raise RequestError(Code.OVERLOADED, self._why_full[name])
        return self._unpacked(name)

    def prepare(self, request: Request) -> PreparedRequest:
        return self.select(request.model).prepare(request)

    def _unpacked(self, name: str) -> Preprocessor:
        model = self._models[name]
        if isinstance(model, bytes):
            model = cast(Preprocessor, pickle.loads(model))
            self._models[name] = model
        return model


def read_for_model(
    read: Callable[[Data, Catalog], Result], data: Data, catalog: Catalog
) -> tuple[str | None, Result | Refusal]:
    """Returns the model's name too, since the job may have used a copy of the catalog.

    The background process imports this job's module, so that module must import no server.
    """
    try:
        result = read(data, catalog)
    except RequestError as error:
        return catalog.selected, Refusal.of(error)
    return catalog.selected, result
