"""What each method of the Inference service does with its serialized message."""

from typing import TypeVar

from google.protobuf.message import DecodeError, Message

from pdmesh.errors import Code, RequestError
from pdmesh.v1 import inference_pb2 as pb

from ..limits import Data
from ..preprocessor import PreparedRequest, Preprocessor
from .requests import read_prompts, read_request

Parsed = TypeVar("Parsed", bound=Message)


def prepare(tenant: str, data: Data, preprocessor: Preprocessor) -> PreparedRequest:
    return preprocessor.prepare(read_request(_parse(pb.GenerateRequest, data), tenant))


def tokenize(data: Data, preprocessor: Preprocessor) -> bytes:
    message = _parse(pb.TokenizeRequest, data)
    preprocessor.check_name(message.model)
    (prompt,), field = read_prompts(message)
    token_ids = preprocessor.tokenize(prompt, field, not message.no_special_tokens)
    return pb.TokenizeResponse(token_ids=token_ids).SerializeToString()


def detokenize(data: Data, preprocessor: Preprocessor) -> bytes:
    message = _parse(pb.DetokenizeRequest, data)
    preprocessor.check_name(message.model)
    text = preprocessor.detokenize(message.token_ids, "token_ids")
    return pb.DetokenizeResponse(text=text).SerializeToString()


def _parse(kind: type[Parsed], data: Data) -> Parsed:
    try:
        return kind.FromString(bytes(data))
    except DecodeError:
        raise RequestError(Code.INVALID, f"the message is not a {kind.DESCRIPTOR.name}") from None
