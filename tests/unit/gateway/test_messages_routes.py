"""The Messages API over HTTP: its keys, its errors and its list of models."""

import anthropic
import pytest
from anthropic.types import ModelInfo
from pdmesh.gateway import limits

from tests.support.anthropic_replies import error_of, events_of, validated
from tests.support.http_app import client_of

KEY = {"x-api-key": "k"}
CHAT = {"model": "tiny", "messages": [{"role": "user", "content": "hello"}]}
BODY = CHAT | {"max_tokens": 9}


@pytest.fixture
async def http(model):
    async with client_of(model, api_key="k") as client:
        yield client


def sdk(http, **credentials):
    return anthropic.AsyncAnthropic(
        base_url="http://gateway", http_client=http, max_retries=0, **credentials
    )


@pytest.mark.parametrize(
    "credentials",
    [
        {"api_key": "k"},
        {"auth_token": "k"},
        {"auth_token": "k", "default_headers": {"x-api-key": "x"}},
    ],
)
async def test_a_key_works_in_either_header_on_every_route(http, credentials):
    client = sdk(http, **credentials)
    message = await client.messages.create(**BODY, extra_body={"cache_salt": "hi"})
    assert message.content[0].text == "hi"
    assert message._request_id == message.id
    assert (await client.beta.messages.count_tokens(**CHAT)).input_tokens > 0
    assert [model.id async for model in client.models.list()] == ["tiny"]


@pytest.mark.parametrize("headers", [{}, {"x-api-key": "x"}, {"x-api-key": ""}])
@pytest.mark.parametrize("path", ["/v1/messages", "/v1/messages/count_tokens", "/v1/models"])
async def test_a_missing_or_wrong_key_is_an_authentication_error(http, path, headers):
    method = "GET" if path == "/v1/models" else "POST"
    headers = headers | {"anthropic-version": "2023-06-01"}
    response = await http.request(method, path, json=BODY, headers=headers)
    error = error_of(response.text)
    assert (response.status_code, error.type) == (401, "authentication_error")
    assert "x-api-key" in error.message


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize(
    ("fields", "status", "kind", "start"),
    [
        ({"stop_sequences": ["a"] * 17}, 400, "invalid_request_error", "stop_sequences: at most"),
        ({"model": "claude"}, 404, "not_found_error", "model: 'claude' is not served"),
        ({"system": " " * limits.MAX_BODY_BYTES}, 413, "invalid_request_error", "POST"),
        ({"cache_salt": "OVERLOADED"}, 429, "rate_limit_error", "it was told"),
        ({"cache_salt": "crash"}, 500, "api_error", "the gateway failed"),
        ({"cache_salt": "UNAVAILABLE"}, 503, "overloaded_error", "it was told"),
    ],
)
async def test_each_status_has_its_type_of_error(http, is_streamed, fields, status, kind, start):
    body = BODY | fields | {"stream": is_streamed}
    response = await http.post("/v1/messages?beta=true", json=body, headers=KEY)
    error = error_of(response.text)
    assert (response.status_code, error.type) == (status, kind)
    assert error.message.startswith(start)


@pytest.mark.parametrize(
    ("path", "status", "kind"),
    [
        ("/v1/messages/batches", 404, "not_found_error"),
        ("/v1/messages/batches/1/results", 404, "not_found_error"),
        ("/v1/messages/count_tokens", 405, "invalid_request_error"),
    ],
)
async def test_an_unknown_path_or_method_gets_anthropics_error(http, path, status, kind):
    response = await http.get(path, headers=KEY)
    assert (response.status_code, error_of(response.text).type) == (status, kind)


async def test_a_failure_in_mid_stream_is_the_last_event_and_the_package_raises_it(http):
    salt = {"cache_salt": "hi UNAVAILABLE"}
    response = await http.post("/v1/messages", json=BODY | salt | {"stream": True}, headers=KEY)
    *_, delta, failure = events_of(response.text)
    assert (delta.delta.text, failure.error.type) == ("hi", "overloaded_error")
    async with sdk(http, api_key="k").messages.stream(**BODY, extra_body=salt) as stream:
        with pytest.raises(anthropic.APIStatusError, match="it was told to fail"):
            await stream.until_done()


async def test_models_have_anthropics_shape_only_for_its_clients(http):
    response = await http.get("/v1/models/tiny", headers=KEY | {"anthropic-version": "2023-06-01"})
    assert validated(ModelInfo, response.text).id == "tiny"
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        await sdk(http, api_key="k").models.retrieve("claude")
    response = await http.get("/v1/models/tiny", headers={"authorization": "Bearer k"})
    assert response.json()["object"] == "model"
