"""A stream's chunks, put together by the openai package."""

import itertools

import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletionChunk
from pdmesh.gateway.openai.replies import ChatWriter
from pdmesh.gateway.openai.requests import ChatBody

from pdmesh.v1.inference_pb2 import GenerateResponse
from pdmesh.v1.sampling_pb2 import FINISH_REASON_STOP
from tests.support.answers import preprocessor_of


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_the_openai_package_assembles_choices_that_answer_in_any_order(model, order):
    body = ChatBody.parse(
        b'{"messages": [{"role": "user", "content": "a"}], "n": 3, "stream": true}'
    )
    writer = ChatWriter(body, preprocessor_of(model))
    state = ChatCompletionStreamState()
    for index in order:
        output = GenerateResponse(index=index, text=str(index), finish_reason=FINISH_REASON_STOP)
        for chunk in writer.events(output).split(b"data: ")[1:]:
            state.handle_chunk(ChatCompletionChunk.model_validate_json(chunk))
    choices = state.get_final_completion().choices
    assert [(c.index, c.message.role, c.message.content) for c in choices] == [
        (index, "assistant", str(index)) for index in range(3)
    ]
