"""What each route of the Responses API does with its body."""

from ..catalog import Catalog
from ..limits import Data
from ..request import Json
from .replies import ResponseWriter
from .requests import ResponsesBody


def create(data: Data, catalog: Catalog) -> ResponseWriter:
    body = ResponsesBody.parse(data)
    return ResponseWriter(body, catalog.select(body.model))


def count_input_tokens(data: Data, catalog: Catalog) -> Json:
    body = ResponsesBody.parse(data)
    tokens = catalog.select(body.model).tokenize(body.to_chat(), "input", None)
    return {"object": "response.input_tokens", "input_tokens": len(tokens)}
