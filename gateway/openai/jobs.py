"""What each route of OpenAI's API does with its body."""

from ..limits import Data
from ..preprocessor import Preprocessor
from ..request import Json
from .replies import ChatWriter, CompletionWriter
from .requests import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody


def completion(data: Data, preprocessor: Preprocessor) -> CompletionWriter:
    body = CompletionBody.parse(data)
    return CompletionWriter(body, preprocessor.model_name, preprocessor.tokenizer)


def chat(data: Data, preprocessor: Preprocessor) -> ChatWriter:
    return ChatWriter(ChatBody.parse(data), preprocessor.model_name, preprocessor.tokenizer)


def tokenize(data: Data, preprocessor: Preprocessor) -> Json:
    body = TokenizeBody.parse(data)
    preprocessor.check_name(body.model)
    prompt, field = body.to_prompt()
    tokens = preprocessor.tokenize(prompt, field, body.add_special_tokens)
    max_model_len = preprocessor.served_context_length or None
    return {"tokens": tokens, "count": len(tokens), "max_model_len": max_model_len}


def detokenize(data: Data, preprocessor: Preprocessor) -> Json:
    body = DetokenizeBody.parse(data)
    preprocessor.check_name(body.model)
    return {"prompt": preprocessor.detokenize(body.tokens, "tokens")}
