"""A client for a gateway's gRPC API. Importing it loads neither torch nor a tokenizer."""

from pdmesh.client.asynchronous import AsyncClient, AsyncStream
from pdmesh.client.blocking import Client, Stream
from pdmesh.client.errors import (
    AuthenticationError,
    CallCancelledError,
    DeadlineExceededError,
    InvalidRequestError,
    NotFoundError,
    OverloadedError,
    PdmeshError,
    UnavailableError,
)
from pdmesh.client.messages import Answer, Message, Options, Piece, Prompt, Tool

__all__ = [
    "Answer",
    "AsyncClient",
    "AsyncStream",
    "AuthenticationError",
    "CallCancelledError",
    "Client",
    "DeadlineExceededError",
    "InvalidRequestError",
    "Message",
    "NotFoundError",
    "Options",
    "OverloadedError",
    "PdmeshError",
    "Piece",
    "Prompt",
    "Stream",
    "Tool",
    "UnavailableError",
]
