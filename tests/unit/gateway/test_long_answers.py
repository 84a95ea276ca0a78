"""Whatever an answer's text is, each of its tokens costs the gateway about the same."""

import time

import psutil
import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from pdmesh.gateway.request import Request, Tool, Tools
from pdmesh.gateway.text.detokenizer import IncrementalDetokenizer
from pdmesh.gateway.text.output_parser import OutputParser, Thinking
from pdmesh.gateway.text.output_processor import OutputProcessor
from pdmesh.gateway.text.tokenizer import Tokenizer
from pdmesh.gateway.text.tool_calls import read_call

from pdmesh.sampling.params import SamplingParams
from pdmesh.v1.decode_pb2 import DecodeGenerateResponse
from pdmesh.v1.inference_pb2 import GenerateResponse
from pdmesh.v1.sampling_pb2 import FINISH_REASON_LENGTH

TOOLS = Tools([Tool("f")])
# In a byte-level vocabulary these are the bytes E2, 82 and AC of a euro sign.
PIECES = ["â", "Ĥ", "¬", "¬â", "Ĥ¬â", "a", "aâ", "ï¿½"]
SPECIAL_ID = len(PIECES)


@pytest.fixture(scope="module")
def decode():
    vocabulary = {piece: index for index, piece in enumerate(PIECES)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary))
    tokenizer.add_special_tokens(["<|end|>"])
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    return tokenizer.decode


def streamed(decode, token_ids, needs_context, stops=()):
    detokenizer = IncrementalDetokenizer(decode, [], stops, needs_context)
    last = len(token_ids) - 1
    return "".join(detokenizer.push(id_, at == last) for at, id_ in enumerate(token_ids))


@pytest.mark.parametrize("needs_context", [False, True])
@pytest.mark.parametrize("repeated", [[0], [4], [7], [SPECIAL_ID]])
def test_an_answer_that_keeps_ending_inside_a_character_is_decoded_in_linear_time(
    decode, repeated, needs_context
):
    lengths = []

    def counting(token_ids):
        lengths.append(len(token_ids))
        return decode(token_ids)

    token_ids = [0, *repeated * 1000, 1, 2]
    assert streamed(counting, token_ids, needs_context, ["stop"]) == decode(token_ids)
    assert sum(lengths) < 20 * len(token_ids)


@settings(deadline=None, derandomize=True, max_examples=200)
@given(
    st.lists(st.tuples(st.integers(0, SPECIAL_ID), st.integers(1, 12)), min_size=1), st.booleans()
)
def test_broken_characters_stream_as_the_whole_answer_decodes(decode, runs, needs_context):
    token_ids = [token_id for token_id, count in runs for _ in range(count)]
    assert streamed(decode, token_ids, needs_context) == decode(token_ids)


def cpu_s(work, *arguments):
    started_s = time.thread_time()
    work(*arguments)
    return time.thread_time() - started_s


@pytest.mark.parametrize(
    ("thinking", "opening", "token"),
    [
        (Thinking.OFF, "<tool_call>", "</tool_cal" * 8),
        (Thinking.OFF, "a", " " * 80),
        (Thinking.BEGUN, "a", "\n" * 80),
        (Thinking.OPTIONAL, "", " " * 80),
    ],
    ids=["call", "space in content", "space in reasoning", "space at the start"],
)
def test_text_that_the_parser_must_hold_is_not_read_again_at_each_token(thinking, opening, token):
    def parse(num_tokens):
        parser = OutputParser(thinking, TOOLS)
        for text in [opening, *[token] * num_tokens]:
            parser.push(text, False, GenerateResponse())

    assert cpu_s(parse, 10_000) < 500 * cpu_s(parse, 100) + 0.05


def test_a_call_full_of_unclosed_tags_is_read_in_linear_time():
    def read(num_tags):
        text = f"<function=f>{'<parameter=a>' * num_tags}</function>"
        assert read_call(text, TOOLS.callable).arguments == "{}"

    assert cpu_s(read, 5000) < 500 * cpu_s(read, 50) + 0.05


def test_an_output_that_gathers_many_tokens_takes_memory_in_proportion(model):
    num_tokens = 10_000
    tokenizer = Tokenizer(model)
    (token_id,) = tokenizer.encode(" quick")
    request = Request("", None, [""], SamplingParams())
    processor = OutputProcessor(request, 0, [5], tokenizer, Thinking.OFF, 10 * num_tokens)
    reply = DecodeGenerateResponse(token={"id": token_id})
    bytes_before = psutil.Process().memory_info().rss
    for _ in range(num_tokens):
        processor.push(reply)
    reply.finish_reason = FINISH_REASON_LENGTH
    output = processor.push(reply)
    assert psutil.Process().memory_info().rss - bytes_before < 50 << 20
    assert output.text == " quick" * num_tokens
