"""Which web pages a browser will let call the gateway, and what they can read."""

import pytest
from pdmesh.gateway.auth import GatewayAuth
from pdmesh.gateway.http.cors import parse_origins, with_cors
from starlette.responses import Response
from starlette.routing import Route

from pdmesh.config.settings import GatewaySettings
from pdmesh.errors import StartupError
from tests.support.http_app import client_of

PAGE = "https://app.example"
ALLOWED = "access-control-allow-origin"
SDK_HEADERS = "authorization,content-type,x-api-key,anthropic-version,x-stainless-os,traceparent"
CHAT = {"messages": [{"role": "user", "content": "hello"}]}


@pytest.fixture
async def http(model):
    admin_routes = [Route("/mesh", lambda _: Response("workers"))]
    async with client_of(model, admin_routes, api_key="k", cors_origins=PAGE) as client:
        yield client


async def preflight(http, path, origin=PAGE):
    headers = {
        "origin": origin,
        "access-control-request-method": "POST",
        "access-control-request-headers": SDK_HEADERS,
    }
    return await http.options(path, headers=headers)


@pytest.mark.parametrize(
    "path", ["/v1/chat/completions", "/v1/responses", "/v1/messages", "/v1/models/a", "/tokenize"]
)
async def test_a_preflight_needs_no_key_and_allows_the_sdks_headers(http, path):
    response = await preflight(http, path)
    assert (response.status_code, response.headers[ALLOWED]) == (200, PAGE)
    assert response.headers["access-control-allow-headers"] == SDK_HEADERS


@pytest.mark.parametrize(
    ("path", "key", "fields", "status"),
    [
        ("/v1/chat/completions", "k", {}, 200),
        ("/v1/messages", "k", {"stream": True}, 200),
        ("/v1/messages", "wrong", {}, 401),
        ("/v1/embeddings", "k", {}, 404),
        ("/v1/chat/completions", "k", {"cache_salt": "OVERLOADED"}, 429),
        ("/v1/chat/completions", "k", {"cache_salt": "crash"}, 500),
    ],
)
async def test_a_page_can_read_replies_errors_and_their_headers(http, path, key, fields, status):
    headers = {"origin": PAGE, "authorization": f"Bearer {key}"}
    response = await http.post(path, json=CHAT | fields, headers=headers)
    assert (response.status_code, response.headers[ALLOWED]) == (status, PAGE)
    exposed = response.headers["access-control-expose-headers"].split(", ")
    plumbing = ("access-control-", "content-", "cache-control", "vary", "x-accel-")
    assert {name for name in response.headers if not name.startswith(plumbing)} <= set(exposed)


async def test_another_origin_is_not_allowed(http):
    other = f"{PAGE}.org"
    assert ALLOWED not in (await preflight(http, "/v1/messages", other)).headers
    assert ALLOWED not in (await http.get("/v1/models", headers={"origin": other})).headers


@pytest.mark.parametrize("path", ["/mesh", "/"])
async def test_admin_routes_and_the_status_page_allow_no_origin(http, path):
    response = await http.get(path, headers={"origin": PAGE})
    assert response.status_code == 200
    assert ALLOWED not in response.headers
    assert (await preflight(http, path)).status_code == 405


@pytest.mark.parametrize(("setting", "allowed"), [(None, None), ("*", "*")])
async def test_by_default_no_origin_is_allowed_and_a_star_allows_all(model, setting, allowed):
    async with client_of(model, cors_origins=setting) as http:
        assert (await preflight(http, "/v1/messages")).headers.get(ALLOWED) == allowed


def test_without_origins_nothing_stands_between_the_app_and_the_server():
    app = Response()
    assert with_cors(app, parse_origins(None), lambda scope: True) is app


@pytest.mark.parametrize(
    ("typed", "origins"),
    [
        (" HTTPS://App.Example/ , http://localhost:3000,", [PAGE, "http://localhost:3000"]),
        ("https://app.example:443,http://[0:0::1]:80", [PAGE, "http://[::1]"]),
        ("https://bücher.example", ["https://xn--bcher-kva.example"]),
        (
            "tauri://localhost/,chrome-extension://abc",
            ["tauri://localhost", "chrome-extension://abc"],
        ),
    ],
)
def test_origins_as_people_type_them_become_what_browsers_send(typed, origins):
    assert parse_origins(typed) == origins


@pytest.mark.parametrize(
    "typed",
    [
        "localhost:3000",
        "app.example",
        "https://app.example/chat",
        "https://app.example?a",
        "https://user@app.example",
        "https://*.example",
        "https://a.example https://b.example",
        "http://localhost:99999",
        "file:///",
        '["*"]',
        ",",
    ],
)
def test_what_cannot_be_an_origin_stops_the_start(typed):
    with pytest.raises(StartupError, match=r"--cors-origins: .* is not an origin") as error:
        GatewayAuth(GatewaySettings(model="m", cors_origins=typed))
    assert typed in str(error.value)


@pytest.mark.parametrize(("api_key", "is_warned"), [(None, True), ("k", False)])
def test_allowing_every_origin_without_a_key_is_warned_of(caplog, api_key, is_warned):
    auth = GatewayAuth(GatewaySettings(model="m", cors_origins="*", api_key=api_key))
    auth.warn_if_exposed("127.0.0.1")
    assert ("any web page" in caplog.text) == is_warned
