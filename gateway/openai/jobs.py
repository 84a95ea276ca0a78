"""What each route of OpenAI's API does with its body."""

from itertools import filterfalse

from pdmesh.errors import Code, RequestError

from ..catalog import Catalog
from ..limits import Data
from ..preprocessor import Preprocessor
from ..request import Json
from .replies import ChatWriter, CompletionWriter
from .requests import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody


def completion(data: Data, catalog: Catalog) -> CompletionWriter:
    body = CompletionBody.parse(data)
    return CompletionWriter(body, _model_to_read_with(body.model, catalog))


def chat(data: Data, catalog: Catalog) -> ChatWriter:
    body = ChatBody.parse(data)
    return ChatWriter(body, _model_to_read_with(body.model, catalog))


def _model_to_read_with(name: str | None, catalog: Catalog) -> Preprocessor:
    """For an unknown name any model will do: `Catalog.prepare` refuses it with the request's id."""
    try:
        return catalog.select(name)
    except RequestError as error:
        if error.code is not Code.NOT_FOUND:
            raise
    return catalog.models[0]


def tokenize(data: Data, catalog: Catalog) -> Json:
    body = TokenizeBody.parse(data)
    preprocessor = catalog.select(body.model)
    prompt, field = body.to_prompt()
    tokens = preprocessor.tokenize(prompt, field, body.adds_special_tokens)
    max_model_len = preprocessor.served_context_length or None
    return {"tokens": tokens, "count": len(tokens), "max_model_len": max_model_len}


def detokenize(data: Data, catalog: Catalog) -> Json:
    body = DetokenizeBody.parse(data)
    preprocessor = catalog.select(body.model)
    token_ids = body.tokens
    if body.skip_special_tokens:
        special_ids = preprocessor.tokenizer.special_ids
        token_ids = list(filterfalse(special_ids.__contains__, token_ids))
    return {"prompt": preprocessor.detokenize(token_ids, "tokens")}
