"""A stream's chunks, put together by the openai package."""

import itertools

import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletionChunk
from pdmesh.gateway.generation import Generator
from pdmesh.gateway.openai_replies import ChatReply
from pdmesh.gateway.openai_requests import ChatBody

from pdmesh.config.settings import GatewaySettings
from pdmesh.v1.inference_pb2 import GenerateResponse
from pdmesh.v1.sampling_pb2 import FINISH_REASON_STOP


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
async def test_choices_may_answer_in_any_order(model, order):
    body = ChatBody.parse(
        b'{"messages": [{"role": "user", "content": "a"}], "n": 3, "stream": true}'
    )
    generator = Generator(GatewaySettings(model=str(model)), model, 300)
    reply, state = ChatReply(body, body.to_request(), generator), ChatCompletionStreamState()
    for index in order:
        piece = GenerateResponse(index=index, text=str(index), finish_reason=FINISH_REASON_STOP)
        for chunk in reply.chunks(piece):
            state.handle_chunk(ChatCompletionChunk.model_validate(chunk))
    choices = state.get_final_completion().choices
    assert [(c.index, c.message.role, c.message.content) for c in choices] == [
        (index, "assistant", str(index)) for index in range(3)
    ]
