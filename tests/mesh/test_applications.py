"""Choices, penalties, echo, schemas, tools and reasoning, through the openai package."""

import functools
import shutil

import openai
import pydantic
import pytest
import torch

from pdmesh.client import Client
from tests.support import openapi, tiny
from tests.support.processes import Cluster, events, eventually

CHAT = [{"role": "user", "content": "the quick brown fox"}]
PROMPT = tiny.prompt_of(20)


class Lamp(pydantic.BaseModel):
    on: bool
    level: int = pydantic.Field(ge=1, le=9)


TOOLS = [openai.pydantic_function_tool(Lamp), {"type": "function", "function": {"name": "wait"}}]


@pytest.fixture(scope="module")
def client(mesh):
    with openai.OpenAI(api_key="unused", max_retries=0, base_url=mesh.url + "/v1") as client:
        yield client


def test_each_prompt_of_a_batch_gets_its_n_choices_whole_and_streamed(mesh):
    prompts = [PROMPT, "the dog", [9]]
    options = {"temperature": 1.5, "n": 2, "seed": 4}
    alone = [mesh.tokens(p, 6, temperature=1.5, seed=4 + j) for p in prompts for j in range(2)]
    whole = mesh.request(prompts, 6, **options).json()
    found = [(choice["index"], choice["token_ids"]) for choice in whole["choices"]]
    assert found == list(enumerate(alone))
    usage = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, last, _ = events(
        mesh.request(prompts, 6, **options, stream=True, stream_options=usage)
    )
    streamed = [[] for _ in alone]
    for chunk in chunks:
        streamed[chunk["choices"][0]["index"]] += chunk["choices"][0]["token_ids"]
    assert streamed == alone
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == list(range(1, 37))
    prompt_tokens = 21 + mesh.post("/tokenize", prompt="the dog").json()["count"]
    for reply in (whole, last):
        assert reply["usage"]["prompt_tokens"] == prompt_tokens
        assert reply["usage"]["completion_tokens"] == 36


def test_penalties_and_logit_bias_apply_from_the_first_token_on(mesh, reference):
    options = {"presence_penalty": 0.7, "frequency_penalty": -1.5, "repetition_penalty": 1.4}
    answer = []
    for _ in range(30):
        logits = reference.logits(PROMPT + answer)[-1]
        counts = torch.bincount(torch.tensor(answer, dtype=int), minlength=300)
        seen = sorted({*PROMPT, *answer})
        logits[seen] = torch.where(logits[seen] > 0, logits[seen] / 1.4, logits[seen] * 1.4)
        logits += 1.5 * counts - 0.7 * (counts > 0)
        logits[reference.greedy(PROMPT, 1)] -= 100
        answer.append(int(logits.argmax()))
    bias = {str(reference.greedy(PROMPT, 1)[0]): -100}
    assert mesh.tokens(PROMPT, 30, **options, logit_bias=bias) == answer
    assert len(set(answer)) < 30


@pytest.mark.parametrize("count", [0, 2])
def test_echo_puts_the_prompt_first_in_the_legacy_shape(mesh, reference, count):
    text = "the lazy dog"
    ids = reference.tokenizer.encode(text)
    (choice,) = mesh.request(text, count, echo=True, logprobs=2).json()["choices"]
    logprobs = choice["logprobs"]
    answer = mesh.request(text, count).json()["choices"][0]["text"] if count else ""
    assert choice["text"] == text + answer
    assert "".join(logprobs["tokens"][: len(ids)]) == text
    assert logprobs["text_offset"][:2] == [0, len(logprobs["tokens"][0])]
    assert (logprobs["token_logprobs"][0], logprobs["top_logprobs"][0]) == (None, None)
    assert {len(column) for column in logprobs.values()} == {len(ids) + count}
    *chunks, _ = events(mesh.request(text, count, echo=True, logprobs=2, stream=True))
    for name, column in logprobs.items():
        assert [x for chunk in chunks for x in chunk["choices"][0]["logprobs"][name]] == column


def test_stream_interval_groups_the_tokens_after_the_first(mesh):
    *chunks, _ = events(mesh.request(PROMPT, 11, stream=True, stream_interval=4))
    choices = [chunk["choices"][0] for chunk in chunks]
    whole = mesh.request(PROMPT, 11).json()["choices"][0]
    assert [len(choice["token_ids"]) for choice in choices] == [1, 4, 4, 2]
    assert "".join(choice["text"] for choice in choices) == whole["text"]


def test_tokenize_and_detokenize_match_the_reference_tokenizer(mesh, reference):
    ids = reference.tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    assert mesh.post("/tokenize", messages=CHAT).json() == {
        "tokens": ids,
        "count": len(ids),
        "max_model_len": 4096,
    }
    assert mesh.post("/detokenize", tokens=ids).json() == {
        "prompt": reference.tokenizer.decode(ids)
    }
    assert mesh.post("/detokenize", tokens=[300]).json()["error"]["param"] == "tokens"


def test_a_schema_is_followed_even_by_a_random_model(client):
    reply = client.chat.completions.parse(
        model="tiny", messages=CHAT, response_format=Lamp, n=8, seed=0
    )
    assert all(isinstance(choice.message.parsed, Lamp) for choice in reply.choices)
    assert len({choice.message.content for choice in reply.choices}) > 1


def test_a_required_tool_call_is_the_same_whole_and_streamed(client):
    request = {
        "model": "tiny",
        "messages": CHAT,
        "tools": TOOLS,
        "tool_choice": "required",
        "n": 12,
    }
    whole = client.chat.completions.create(**request, seed=0, temperature=3)
    type(whole).model_validate(whole.to_dict())
    with client.chat.completions.stream(**request, seed=0, temperature=3) as stream:
        streamed = stream.get_final_completion()

    def calls(reply):
        return [
            [(call.function.name, call.function.arguments) for call in choice.message.tool_calls]
            for choice in reply.choices
        ]

    assert calls(whole) == calls(streamed)
    assert {(x.finish_reason, x.message.content) for x in whole.choices} == {("tool_calls", None)}
    assert {name for ((name, _),) in calls(whole)} == {"Lamp", "wait"}
    for ((name, arguments),) in calls(whole):
        assert Lamp.model_validate_json(arguments) if name == "Lamp" else arguments == "{}"


def test_with_a_schema_and_a_tool_the_model_may_answer_with_either(client, reference):
    def reply(first_character):
        bias = {str(reference.tokenizer.encode(first_character)[0]): 100}
        request = {"tools": TOOLS[:1], "response_format": Lamp, "parallel_tool_calls": False}
        return client.chat.completions.parse(
            model="tiny", messages=CHAT, logit_bias=bias, seed=0, **request
        ).choices[0]

    (call,) = reply("<").message.tool_calls
    assert isinstance(call.function.parsed_arguments, Lamp)
    assert isinstance(reply("{").message.parsed, Lamp)


def test_reasoning_is_split_off_and_the_template_takes_its_options(mesh, model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "thinking")
    ending = "{% if enable_thinking is not false %}<think>\n{% endif %}"
    (folder / "chat_template.jinja").write_text(tiny.TEMPLATE + ending)
    with Cluster(folder) as other:
        other.address = mesh.get("/mesh").json()["bootstrap"]
        other.gateway(reasoning_parser="qwen3", stream_interval=5)
        eventually(other.is_ready)
        request = {"messages": CHAT, "max_tokens": 11, "temperature": 0, "ignore_eos": True}
        message = other.post("/v1/chat/completions", **request).json()["choices"][0]["message"]
        assert message["content"] == ""
        assert message["reasoning_content"]
        *chunks, _ = events(other.post("/v1/chat/completions", **request, stream=True))
        thoughts = [chunk["choices"][0]["delta"].get("reasoning_content", "") for chunk in chunks]
        assert len(thoughts) == 3
        assert "".join(thoughts) == message["reasoning_content"]
        plain = other.post(
            "/v1/chat/completions", **request, chat_template_kwargs={"enable_thinking": False}
        )
        assert (
            plain.json()["choices"]
            == mesh.post("/v1/chat/completions", **request).json()["choices"]
        )


def test_a_request_that_names_no_sampling_takes_the_checkpoints(mesh, model, tmp_path):
    def first_tokens(gateway, **fields):
        request = {"max_tokens": 1, "n": 16, "seed": 0} | fields
        choices = gateway.post(prompt=PROMPT, return_token_ids=True, **request).json()["choices"]
        with Client(gateway.get("/mesh").json()["grpc"]) as client:
            answers = client.generate_all([PROMPT], **request)
        tokens = {choice["token_ids"][0] for choice in choices}
        assert {answer.tokens[0].id for answer in answers} == tokens
        return tokens

    folder = shutil.copytree(model, tmp_path / "narrow")
    (folder / "generation_config.json").write_text('{"top_k": 1}')
    with Cluster(folder) as other:
        other.address = mesh.get("/mesh").json()["bootstrap"]
        other.gateway().expect("the sampling defaults are top_k=1")
        eventually(other.is_ready)
        assert first_tokens(other) == set(mesh.tokens(PROMPT, 1))
        assert len(first_tokens(mesh)) > 1
        assert first_tokens(other, top_k=0) == first_tokens(mesh)


def test_replies_validate_against_openais_openapi_document(mesh):
    components = openapi.openai_components()
    check = functools.partial(openapi.validate, components)
    check("ListModelsResponse", mesh.get("/v1/models").json())
    check("ErrorResponse", mesh.request([], 1).json())
    check("ErrorResponse", mesh.get("/nowhere").json())
    check("CreateCompletionResponse", mesh.request([PROMPT, "a"], 4, n=2, logprobs=2).json())
    usage = {"stream": True, "stream_options": {"include_usage": True}}
    tools = {"tools": TOOLS, "tool_choice": "required", "max_tokens": 99}
    for extra in ({}, {"n": 2, "logprobs": True, "top_logprobs": 2}, tools):
        request = {"messages": CHAT, "max_tokens": 4} | extra
        check("CreateChatCompletionResponse", mesh.post("/v1/chat/completions", **request).json())
        for chunk in filter(None, events(mesh.post("/v1/chat/completions", **request, **usage))):
            check("CreateChatCompletionStreamResponse", chunk)

    # For legacy completions the document forbids two nulls that can't be avoided: an unfinished
    # chunk's finish reason, and the logprobs of a prompt's first token.
    completion = components["schemas"]["CreateCompletionResponse"]["properties"]
    choice = completion["choices"]["items"]["properties"]
    choice["finish_reason"] = {"anyOf": [choice["finish_reason"], {"type": "null"}]}
    for name in ("token_logprobs", "top_logprobs"):
        choice["logprobs"]["anyOf"][0]["properties"][name]["prefixItems"] = [{}]
    for chunk in filter(None, events(mesh.request(PROMPT, 4, echo=True, logprobs=2, **usage))):
        check("CreateCompletionResponse", chunk)
