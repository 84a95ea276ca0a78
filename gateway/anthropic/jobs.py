"""What each route of the Messages API does with its body."""

from ..catalog import Catalog
from ..limits import Data
from ..request import Json
from .replies import MessageWriter
from .requests import MessagesBody


def create(data: Data, catalog: Catalog) -> MessageWriter:
    body = MessagesBody.parse(data)
    model = catalog.select(body.model)
    return MessageWriter(body, body.to_request(model.sampling_defaults), model.model_name)


def count_tokens(data: Data, catalog: Catalog) -> Json:
    body = MessagesBody.parse(data)
    tokens = catalog.select(body.model).tokenize(body.to_chat(), "messages", None)
    return {"input_tokens": len(tokens)}
