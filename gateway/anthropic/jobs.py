"""What each route of the Messages API does with its body."""

from dataclasses import replace

from ..catalog import Catalog
from ..limits import Data
from ..preprocessor import Preprocessor
from ..request import Json, Request
from .replies import MessageWriter
from .requests import MessagesBody


def create(data: Data, catalog: Catalog) -> MessageWriter:
    body = MessagesBody.parse(data)
    model = catalog.select(body.model)
    request = _fitted_to_context(body.to_request(model.sampling_defaults), model)
    return MessageWriter(body, request, model.model_name)


def count_tokens(data: Data, catalog: Catalog) -> Json:
    body = MessagesBody.parse(data)
    tokens = catalog.select(body.model).tokenize(body.to_chat(), "messages", None)
    return {"input_tokens": len(tokens)}


def _fitted_to_context(request: Request, model: Preprocessor) -> Request:
    """Anthropic requires `max_tokens`, so clients send a large one whatever the context is."""
    context = model.served_context_length
    if not context or request.max_tokens is None:
        return request
    (prompt,) = model.prepare(request).prompts
    return replace(request, max_tokens=min(request.max_tokens, context - len(prompt)))
