"""What each route of OpenAI's API does with its body."""

from ..catalog import Catalog
from ..limits import Data
from ..request import Json
from .replies import ChatWriter, CompletionWriter
from .requests import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody


def completion(data: Data, catalog: Catalog) -> CompletionWriter:
    body = CompletionBody.parse(data)
    return CompletionWriter(body, catalog.select(body.model))


def chat(data: Data, catalog: Catalog) -> ChatWriter:
    body = ChatBody.parse(data)
    return ChatWriter(body, catalog.select(body.model))


def tokenize(data: Data, catalog: Catalog) -> Json:
    body = TokenizeBody.parse(data)
    preprocessor = catalog.select(body.model)
    prompt, field = body.to_prompt()
    tokens = preprocessor.tokenize(prompt, field, None if body.add_special_tokens else False)
    max_model_len = preprocessor.served_context_length or None
    return {"tokens": tokens, "count": len(tokens), "max_model_len": max_model_len}


def detokenize(data: Data, catalog: Catalog) -> Json:
    body = DetokenizeBody.parse(data)
    preprocessor = catalog.select(body.model)
    return {"prompt": preprocessor.detokenize(body.tokens, "tokens")}
