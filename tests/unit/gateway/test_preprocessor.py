"""Preprocessing keeps only what answers need, and refuses what is too large at a bounded cost."""

import pickle
import shutil
from dataclasses import replace

import orjson
import pytest
from pdmesh.gateway import limits
from pdmesh.gateway.catalog import Catalog
from pdmesh.gateway.jobs import Outgrown, attempt
from pdmesh.gateway.openai import jobs
from pdmesh.gateway.request import Chat, Tool, Tools
from pdmesh.gateway.rpc import jobs as rpc_jobs
from pdmesh.gateway.served_model import ServedModel
from pdmesh.gateway.text.chat_template import ChatTemplate

from pdmesh.config.settings import GatewaySettings
from pdmesh.errors import RequestError
from pdmesh.v1.inference_pb2 import GenerateRequest
from tests.support import costly_bodies

CONTEXT_LENGTH = 20_000
USER = {"role": "user", "content": "a"}
HUGE_FORMAT = {"type": "json_schema", "json_schema": {"schema": {"const": "a" * 300_000}}}
LOOKING_AHEAD = "{% for a in messages %}{% for b in messages %}{{ b.x }}{% endfor %}{% endfor %}"


@pytest.fixture(scope="module")
def preprocessor(model):
    served = ServedModel(GatewaySettings(model="m"), model)
    return replace(served.preprocessor(), served_context_length=CONTEXT_LENGTH)


def prepare(preprocessor, body):
    parse = jobs.chat if "messages" in body else jobs.completion
    return preprocessor.prepare(parse(orjson.dumps(body), Catalog([preprocessor])).request)


def chat_with_tool(parameters, **fields):
    function = {"name": "f", "description": "Does it.", "parameters": parameters} | fields
    return {"messages": [USER], "tools": [{"type": "function", "function": function}]}


@pytest.mark.parametrize("num_words", [CONTEXT_LENGTH, 5 * CONTEXT_LENGTH, 2_000_000])
@pytest.mark.parametrize("is_chat", [False, True])
def test_overflow_of_any_size_has_the_words_that_clients_look_for(preprocessor, num_words, is_chat):
    text = "a " * num_words
    body = {"messages": [USER | {"content": text}]} if is_chat else {"prompt": text}
    with pytest.raises(RequestError, match=r"maximum context length.*context_length_exceeded"):
        prepare(preprocessor, body)


def test_a_text_far_beyond_the_context_is_tokenized_only_to_about_the_context(
    preprocessor, monkeypatch
):
    lengths = []
    encode = preprocessor.tokenizer.encode

    def counting(text, add_special_tokens):
        lengths.append(len(text))
        return encode(text, add_special_tokens)

    monkeypatch.setattr(preprocessor.tokenizer, "encode", counting)
    with pytest.raises(RequestError, match="prompt: its text has more tokens than the context"):
        prepare(preprocessor, costly_bodies.prompt_of_digits(4 * CONTEXT_LENGTH))
    assert sum(lengths) < 2.5 * CONTEXT_LENGTH


def test_a_long_text_that_just_fits_has_the_tokens_of_the_whole_text(preprocessor, reference):
    unit = " quick brown jumps é"
    text = unit * ((CONTEXT_LENGTH - 1) // len(reference.tokenizer.encode(unit)))
    (token_ids,) = prepare(preprocessor, {"prompt": text}).prompts
    assert list(token_ids) == reference.tokenizer.encode(text)


def test_tokenize_counts_a_text_that_is_longer_than_the_context(preprocessor):
    assert len(preprocessor.tokenize("1 " * CONTEXT_LENGTH, "prompt", True)) == 2 * CONTEXT_LENGTH


def test_a_prepared_chat_keeps_no_messages_and_only_what_reads_its_tool_calls(preprocessor):
    properties = {"code": {"type": "string"}, "n": {"enum": [0.5] * 2000}}
    prepared = prepare(preprocessor, chat_with_tool({"properties": properties}))
    assert len(pickle.dumps([prepared.request, prepared.output_format])) < 2000
    assert prepared.output_format.tools["f"].keys() == {"code", "n"}


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"messages": [USER], "response_format": HUGE_FORMAT}, "response_format: its schemas may"),
        ({"prompt": ["a" * 100_000] * 21}, "prompt: its texts have over 2097152 characters"),
        (costly_bodies.echoed_prompt(1000, n=128), "echo: 1000 tokens, times n"),
        ({"prompt": "a" * 400_000}, "prompt: its 400000 characters can't fit"),
    ],
    ids=["schema", "batch", "echo", "text"],
)
def test_a_request_over_a_limit_is_refused_by_its_field(preprocessor, body, message):
    with pytest.raises(RequestError, match=message):
        prepare(preprocessor, body)


@pytest.mark.parametrize(
    ("limit", "message"),
    [("MAX_BATCH_TOKENS", "over 50000 tokens together"), ("MAX_CHOICE_TOKENS", "tokens times n")],
)
def test_the_tokens_of_a_batch_have_limits_together(preprocessor, monkeypatch, limit, message):
    monkeypatch.setattr(limits, "MAX_TEXT_TOKENS", 0)
    monkeypatch.setattr(limits, limit, 50_000)
    with pytest.raises(RequestError, match=message):
        prepare(preprocessor, {"prompt": ["1" * 9000] * 6})


def test_a_grpc_message_is_held_to_the_counts_of_a_json_body(preprocessor):
    calls = [{"role": "assistant", "tool_calls": [{}] * limits.MAX_CONTAINERS}]
    with pytest.raises(RequestError, match="messages: it has 65537 entries"):
        rpc_jobs.prepare(
            "", GenerateRequest(messages=calls).SerializeToString(), Catalog([preprocessor])
        )


def template_of(source, model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    (folder / "chat_template.jinja").write_text(source)
    return ChatTemplate(folder)


def deep_tool():
    value = [0] * 500
    for _ in range(55):
        value = [value]
    return Tools([Tool("f", None, {"enum": value})])


@pytest.mark.parametrize(
    ("source", "chat"),
    [
        (LOOKING_AHEAD, Chat([USER] * 200)),
        ("<tool_call>{{ tools | tojson(indent=4) | length }}", Chat([USER], deep_tool())),
        (
            "{% for m in messages %}{{ x }}{% endfor %}",
            Chat([USER] * 99, Tools(), {"x": "a" * 999}),
        ),
    ],
    ids=["steps", "indented JSON", "text"],
)
def test_a_small_chat_that_its_template_makes_costly_outgrows_its_job(
    model, tmp_path, source, chat
):
    template = template_of(source, model, tmp_path)
    assert isinstance(attempt(lambda: template.render(chat), max_size=16_000), Outgrown)
    assert isinstance(attempt(lambda: template.render(chat)), str)


def test_a_template_is_stopped_at_its_limit_of_steps(model, tmp_path):
    with pytest.raises(RequestError, match="messages: the chat template takes over 262144 steps"):
        template_of(LOOKING_AHEAD, model, tmp_path).render(Chat([USER | {"x": ""}] * 30_000))
