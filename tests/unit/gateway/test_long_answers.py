"""Whatever an answer's text is, each of its tokens costs the gateway about the same."""

import time

import psutil
import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from pdmesh.gateway.request import Request, Tool, Tools
from pdmesh.gateway.text.detokenizer import IncrementalDetokenizer
from pdmesh.gateway.text.output_processor import OutputProcessor
from pdmesh.gateway.text.parsers.formats import OutputFormat
from pdmesh.gateway.text.tokenizer import Tokenizer

from pdmesh.sampling.params import SamplingParams
from pdmesh.v1.decode_pb2 import DecodeGenerateResponse
from pdmesh.v1.sampling_pb2 import FINISH_REASON_LENGTH
from tests.support.answers import chat_request, outputs_of, preprocessor_of, save_vocabulary

TOOLS = Tools([Tool("f", None, {"properties": {"text": {"type": "string"}}})])
# In a byte-level vocabulary these are the bytes E2, 82 and AC of a euro sign.
PIECES = ["â", "Ĥ", "¬", "¬â", "Ĥ¬â", "a", "aâ", "ï¿½"]
SPECIAL_ID = len(PIECES)
MAX_GROWTH = 30
"""Ten times the tokens may cost this many times as much. Quadratic work would cost 100 times."""


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    vocabulary = {piece: index for index, piece in enumerate(PIECES)}
    library = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary))
    library.add_special_tokens(["<|end|>"])
    library.decoder = tokenizers.decoders.ByteLevel()
    folder = tmp_path_factory.mktemp("bytes")
    library.save(str(folder / "tokenizer.json"))
    return Tokenizer(folder)


def streamed(tokenizer, token_ids):
    detokenizer = IncrementalDetokenizer(tokenizer)
    return "".join(map(detokenizer.push, token_ids)) + detokenizer.finish()


def cpu_s(work, *arguments):
    started_s = time.thread_time()
    work(*arguments)
    return time.thread_time() - started_s


@pytest.mark.parametrize("repeated", [0, 4, 7, SPECIAL_ID])
def test_an_answer_that_keeps_ending_inside_a_character_is_decoded_in_linear_time(
    tokenizer, repeated
):
    def decode(count):
        token_ids = [0, *[repeated] * count, 1, 2]
        assert streamed(tokenizer, token_ids) == tokenizer.decode(token_ids)

    assert cpu_s(decode, 5000) < MAX_GROWTH * cpu_s(decode, 500) + 0.05


@settings(deadline=None, derandomize=True, max_examples=200)
@given(st.lists(st.tuples(st.integers(0, SPECIAL_ID), st.integers(1, 24)), min_size=1))
def test_broken_characters_stream_as_the_whole_answer_decodes(tokenizer, runs):
    token_ids = [token_id for token_id, count in runs for _ in range(count)]
    assert streamed(tokenizer, token_ids) == tokenizer.decode(token_ids)


@pytest.mark.parametrize(
    ("opening", "token"),
    [
        ("<tool_call>", " "),
        ('<tool_call>{"arguments": {"a": "', "</tool_cal"),
        ('<tool_call>{"name": "f", "arguments": {"a": "', "b"),
        ("<tool_call><function=f><parameter=text>", "b"),
        ("<tool_call><function=f><parameter=other>", "b"),
        ("<think>", "<tool_call>"),
        ("a", " "),
        ("<think>a", "\n"),
        ("", " "),
    ],
)
def test_text_that_the_parser_must_hold_is_not_read_again_at_each_token(tmp_path, opening, token):
    long_token = token * (400 // len(token))
    folder = save_vocabulary(tmp_path, markers=[long_token], is_special=False)
    model = preprocessor_of(folder, reasoning_parser="qwen3")

    def parse(num_tokens):
        token_ids = model.tokenizer.encode(opening) + [model.tokenizer.size - 1] * num_tokens
        outputs_of(model, chat_request(TOOLS), token_ids)

    assert cpu_s(parse, 1000) < MAX_GROWTH * cpu_s(parse, 100) + 0.05


def test_an_output_that_gathers_many_tokens_takes_memory_in_proportion(model):
    num_tokens = 10_000
    tokenizer = Tokenizer(model)
    (token_id,) = tokenizer.encode(" quick")
    request = Request("", None, [""], SamplingParams())
    processor = OutputProcessor(request, 0, [5], tokenizer, OutputFormat(), 10 * num_tokens)
    reply = DecodeGenerateResponse(token={"id": token_id})
    bytes_before = psutil.Process().memory_info().rss
    for _ in range(num_tokens):
        processor.push(reply)
    reply.finish_reason = FINISH_REASON_LENGTH
    output = processor.push(reply)
    assert psutil.Process().memory_info().rss - bytes_before < 50 << 20
    assert output.text == " quick" * num_tokens
