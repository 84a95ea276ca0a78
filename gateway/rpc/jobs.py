"""What each method of the Inference service does with its serialized message."""

from typing import TypeVar

from google.protobuf.message import DecodeError, Message

from pdmesh.errors import Code, RequestError, invalid
from pdmesh.v1 import inference_pb2 as pb

from ..catalog import Catalog
from ..limits import Data
from ..preprocessor import PreparedRequest
from .requests import if_set, read_prompts, read_request

Parsed = TypeVar("Parsed", bound=Message)


def prepare(tenant: str, data: Data, catalog: Catalog) -> PreparedRequest:
    message = _parse(pb.GenerateRequest, data)
    model = catalog.select(message.model)
    return model.prepare(read_request(message, tenant, model.sampling_defaults))


def tokenize(data: Data, catalog: Catalog) -> bytes:
    message = _parse(pb.TokenizeRequest, data)
    preprocessor = catalog.select(message.model)
    (prompt,), field = read_prompts(message)
    if message.no_special_tokens and message.add_special_tokens:
        raise invalid("add_special_tokens", "it can't be used with no_special_tokens")
    adds_special = False if message.no_special_tokens else if_set(message, "add_special_tokens")
    token_ids = preprocessor.tokenize(prompt, field, adds_special)
    return pb.TokenizeResponse(token_ids=token_ids).SerializeToString()


def detokenize(data: Data, catalog: Catalog) -> bytes:
    message = _parse(pb.DetokenizeRequest, data)
    preprocessor = catalog.select(message.model)
    text = preprocessor.detokenize(message.token_ids, "token_ids")
    return pb.DetokenizeResponse(text=text).SerializeToString()


def _parse(kind: type[Parsed], data: Data) -> Parsed:
    try:
        return kind.FromString(bytes(data))
    except DecodeError:
        raise RequestError(Code.INVALID, f"the message is not a {kind.DESCRIPTOR.name}") from None
