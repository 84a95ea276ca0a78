"""Tests the OpenAI-compatible routes of a running mesh against transformers."""

import openai
import pytest
import requests

from tests.support import tiny
from tests.support.processes import events

CHAT = [{"role": "user", "content": "the quick brown fox"}]
COMPLETIONS = "/v1/completions"
CHATS = "/v1/chat/completions"
GREEDY = {"model": "tiny", "temperature": 0, "extra_body": {"ignore_eos": True}}
PROMPT = tiny.prompt_of(20)


@pytest.fixture(scope="module")
def client(mesh):
    options = {"api_key": "unused", "max_retries": 0, "base_url": mesh.url + "/v1"}
    with openai.OpenAI(**options) as client:
        yield client


def schema_format(schema):
    named = {"name": "answer", "schema": schema, "strict": True}
    return {"type": "json_schema", "json_schema": named}


def text_of(reference, ids):
    return reference.tokenizer.decode(ids, skip_special_tokens=True)


def test_models_are_listed(client):
    assert [model.id for model in client.models.list()] == ["tiny"]
    assert client.models.retrieve("tiny").max_model_len == 4096
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("other/model")


def test_a_request_for_a_model_that_is_not_served_is_refused_with_its_id(mesh):
    response = mesh.post(CHATS, messages=CHAT, model="other")
    assert (response.status_code, response.json()["error"]["code"]) == (404, "model_not_found")
    assert response.headers["x-request-id"].startswith("chatcmpl-")


@pytest.mark.parametrize("as_ids", [False, True])
def test_a_completion_matches_transformers_whole_and_streamed(client, reference, as_ids):
    ids = reference.tokenizer.encode("the lazy dog")
    request = GREEDY | {"prompt": ids if as_ids else "the lazy dog", "max_tokens": 30}
    whole = client.completions.create(**request)
    type(whole).model_validate(whole.to_dict())
    assert whole.choices[0].text == text_of(reference, reference.greedy(ids, 30))
    assert (whole.usage.prompt_tokens, whole.usage.total_tokens) == (len(ids), len(ids) + 30)
    *chunks, last = client.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    )
    assert "".join(chunk.choices[0].text for chunk in chunks) == whole.choices[0].text
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * 29 + ["length"]
    assert (last.choices, last.usage) == ([], whole.usage)


def test_a_chat_matches_transformers_whole_and_streamed(client, reference):
    ids = reference.tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    whole = client.chat.completions.create(**GREEDY, messages=CHAT, max_completion_tokens=12)
    type(whole).model_validate(whole.to_dict())
    assert whole.choices[0].message.content == text_of(reference, reference.greedy(ids, 12))
    assert whole.usage.prompt_tokens == len(ids)
    parts = [{"role": "user", "content": [{"type": "text", "text": CHAT[0]["content"]}]}]
    chunks = list(
        client.chat.completions.create(**GREEDY, messages=parts, max_tokens=12, stream=True)
    )
    deltas = [type(chunk).model_validate(chunk.to_dict()).choices[0].delta for chunk in chunks]
    assert [delta.role for delta in deltas] == ["assistant"] + [None] * 11
    assert "".join(delta.content for delta in deltas) == whole.choices[0].message.content


def test_logprobs_match_transformers_from_the_first_token_on(client, reference):
    answer = reference.greedy(PROMPT, 5)
    expected = reference.logits(PROMPT + answer)[19:-1].log_softmax(1).topk(3).values
    found = client.completions.create(**GREEDY, prompt=PROMPT, max_tokens=5, logprobs=3)
    logprobs = found.choices[0].logprobs
    assert logprobs.token_logprobs == pytest.approx(expected[:, 0].tolist(), abs=1e-3)
    assert [max(top.values()) for top in logprobs.top_logprobs] == logprobs.token_logprobs

    ids = reference.tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    chat = client.chat.completions.create(
        **GREEDY, messages=CHAT, max_tokens=4, logprobs=True, top_logprobs=3
    )
    content = chat.choices[0].logprobs.content
    best = reference.logits(ids)[-1].log_softmax(0).topk(3).values.tolist()
    assert [top.logprob for top in content[0].top_logprobs] == pytest.approx(best, abs=1e-3)
    joined = bytes(byte for entry in content for byte in entry.bytes)
    assert joined.decode(errors="replace") == chat.choices[0].message.content


def test_a_seed_repeats_an_answer_alone_or_in_a_batch(mesh):
    sampled = {"temperature": 1.5, "top_p": 0.95, "top_k": 50}
    alone = mesh.tokens(PROMPT, 20, **sampled, seed=-3)
    assert mesh.tokens_at_once([PROMPT] * 6, 20, **sampled, seed=-3) == [alone] * 6
    assert mesh.tokens(PROMPT, 20, **sampled, seed=4) != alone
    assert mesh.tokens(PROMPT, 20, **sampled) != mesh.tokens(PROMPT, 20, **sampled)


def test_a_seeded_answer_continues_unchanged_when_its_start_is_sent_as_prompt(mesh):
    whole = mesh.tokens(PROMPT, 20, temperature=1, seed=1)
    assert mesh.tokens(PROMPT + whole[:7], 13, temperature=1, seed=1) == whole[7:]


def test_fifty_requests_at_once_each_get_their_own_first_token(mesh, reference):
    prompts = [tiny.prompt_of(9, seed) for seed in range(50)]
    assert mesh.tokens_at_once(prompts, 1) == [reference.greedy(prompt, 1) for prompt in prompts]
    mesh.await_idle()


def prompt_whose_first_token(reference, suits):
    prompts = (tiny.prompt_of(5, seed) for seed in range(3000))
    return next(prompt for prompt in prompts if suits(reference.greedy(prompt, 1)[0]))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("ending", ["max_tokens", "eos", "stop_token_ids", "stop"])
def test_a_first_token_that_ends_the_answer_is_the_only_one(mesh, reference, ending, stream):
    def suits(token):
        return token == tiny.EOS if ending == "eos" else text_of(reference, [token]).isalpha()

    prompt = prompt_whose_first_token(reference, suits)
    (first,) = reference.greedy(prompt, 1)
    text = text_of(reference, [first])
    options = {
        "eos": {"ignore_eos": False},
        "stop_token_ids": {"stop_token_ids": [first]},
        "stop": {"stop": text},
    }.get(ending, {})
    response = mesh.request(prompt, 50 if options else 1, stream=stream, **options)
    reply, *rest = events(response) if stream else [response.json(), None]
    choice = reply["choices"][0]
    assert (choice["token_ids"], rest) == ([first], [None])
    assert choice["text"] == ("" if options else text)
    assert choice["finish_reason"] == ("stop" if options else "length")
    if ending == "eos":
        assert mesh.tokens(prompt, 5) == reference.greedy(prompt, 5)
    mesh.await_idle()


def test_a_stop_string_cuts_the_text_and_frees_the_pages(mesh, reference):
    text = text_of(reference, reference.greedy(PROMPT, 60))
    stop = next(text[at : at + 2] for at in range(10, 99) if text[at : at + 2].isascii())
    choice = mesh.request(PROMPT, 4000, stop=["never appears", stop]).json()["choices"][0]
    assert (choice["text"], choice["finish_reason"]) == (text[: text.index(stop)], "stop")
    mesh.await_idle()


@pytest.mark.parametrize("max_tokens", [6, -1])
def test_a_request_may_fill_the_context_exactly(mesh, max_tokens):
    assert len(mesh.tokens(tiny.prompt_of(4090), max_tokens)) == 6


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("num_tokens", "max_tokens"), [(5000, 1), (4000, 100)])
def test_a_context_overflow_has_the_words_that_client_libraries_look_for(
    mesh, num_tokens, max_tokens, stream
):
    response = mesh.request(tiny.prompt_of(num_tokens), max_tokens, stream=stream)
    error = response.json()["error"]
    assert (response.status_code, error["code"]) == (400, "invalid")
    assert "maximum context length is 4096 tokens" in error["message"]
    assert "context_length_exceeded" in error["message"]


def test_parameters_that_change_nothing_are_accepted(mesh):
    neutral = {
        "n": 1,
        "user": "u",
        "frequency_penalty": 0.0,
        "stop": None,
        "logit_bias": {},
        "top_k": -1,
    }
    assert mesh.tokens([PROMPT], 3, **neutral) == mesh.tokens(PROMPT, 3)


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        (COMPLETIONS, {"prompt": None}, "prompt"),
        (COMPLETIONS, {"prompt": ""}, "prompt"),
        (COMPLETIONS, {"prompt": []}, "prompt"),
        (COMPLETIONS, {"prompt": [1, 300]}, "prompt"),
        (COMPLETIONS, {"prompt": [-1]}, "prompt"),
        (COMPLETIONS, {"prompt": [1.5]}, "prompt"),
        (COMPLETIONS, {"prompt": ["a", 5]}, "prompt"),
        (COMPLETIONS, {"prompt": [5] * 4096}, "prompt"),
        (COMPLETIONS, {"max_tokens": 0}, "max_tokens"),
        (COMPLETIONS, {"max_tokens": 2**63, "stream": True}, "max_tokens"),
        (COMPLETIONS, {"max_tokens": "5"}, "max_tokens"),
        (COMPLETIONS, {"temperature": -0.1}, "temperature"),
        (COMPLETIONS, {"top_p": -0.1}, "top_p"),
        (COMPLETIONS, {"top_k": 2**40}, "top_k"),
        (COMPLETIONS, {"logprobs": 21}, "logprobs"),
        (COMPLETIONS, {"stop": [1]}, "stop[0]"),
        (COMPLETIONS, {"stop_token_ids": [-4]}, "stop_token_ids"),
        (COMPLETIONS, {"n": 129}, "n"),
        (COMPLETIONS, {"suffix": "x"}, "suffix"),
        (COMPLETIONS, {"temprature": 1}, "temprature"),
        (CHATS, {"messages": []}, "messages"),
        (CHATS, {"messages": [{"role": "robot", "content": "x"}]}, "messages[0].role"),
        (CHATS, {"messages": [{"role": "user", "content": [{}]}]}, "messages[0].content"),
        (CHATS, {"max_completion_tokens": 5000}, "max_completion_tokens"),
        (CHATS, {"top_logprobs": 2}, "top_logprobs"),
        (CHATS, {"tools": [{"type": "function"}]}, "tools[0].function"),
        (COMPLETIONS, {"n": 0}, "n"),
        (COMPLETIONS, {"n": 128, "prompt": ["a"] * 5}, "prompt"),
        (COMPLETIONS, {"prompt": ["a", ""]}, "prompt"),
        (COMPLETIONS, {"best_of": 2}, "best_of"),
        (COMPLETIONS, {"min_p": 2}, "min_p"),
        (COMPLETIONS, {"presence_penalty": 3}, "presence_penalty"),
        (COMPLETIONS, {"repetition_penalty": 0}, "repetition_penalty"),
        (COMPLETIONS, {"logit_bias": {"300": 1}}, "logit_bias"),
        (COMPLETIONS, {"logit_bias": {"x": 1}}, "logit_bias"),
        (COMPLETIONS, {"logit_bias": {"1": 101}}, "logit_bias"),
        (COMPLETIONS, {"stop": ["a"] * 17}, "stop"),
        (COMPLETIONS, {"stop": "a" * 257}, "stop"),
        (COMPLETIONS, {"stream_interval": 0}, "stream_interval"),
        (CHATS, {"echo": True}, "echo"),
        (CHATS, {"reasoning_effort": "some"}, "reasoning_effort"),
        (CHATS, {"messages": [{"role": "user"}]}, "messages"),
        (CHATS, {"tool_choice": "required"}, "tool_choice"),
        (CHATS, {"tool_choice": 5}, "tool_choice"),
        (CHATS, {"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
        (CHATS, {"response_format": {"type": "json_schema"}}, "response_format"),
        (CHATS, {"response_format": {"type": "json_object"}, "ignore_eos": True}, "ignore_eos"),
        (CHATS, {"response_format": schema_format({"uniqueItems": "yes"})}, "response_format"),
        (CHATS, {"response_format": schema_format({"$ref": "other.json"})}, "response_format"),
    ],
)
def test_a_bad_request_gets_400_and_its_field_is_named(mesh, path, body, field):
    response = mesh.post(path, **({"messages": CHAT} if path == CHATS else {"prompt": "a"}) | body)
    error = response.json()["error"]
    assert (response.status_code, error["type"]) == (400, "invalid_request_error")
    assert error["param"] == field
    assert error["message"].startswith(field)


@pytest.mark.parametrize(
    ("method", "path", "data", "status"),
    [
        ("POST", COMPLETIONS, b"{", 400),
        ("POST", COMPLETIONS, b"[]", 400),
        ("POST", COMPLETIONS, b'{"prompt": "\\ud800"}', 400),
        ("POST", COMPLETIONS, b'{"prompt": "a", "model": "other"}', 404),
        ("POST", COMPLETIONS, b" " * (9 << 20), 413),
        ("GET", COMPLETIONS, None, 405),
        ("GET", "/v2", None, 404),
    ],
    ids=range(7),
)
def test_malformed_oversized_and_misrouted_requests_get_openais_error_shape(
    mesh, method, path, data, status
):
    response = requests.request(method, mesh.url + path, data=data, timeout=30)
    assert response.status_code == status
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}
