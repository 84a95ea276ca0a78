"""Tests the gateway's status page in headless Chromium."""

import json
import re

import pytest
import requests
from playwright.sync_api import expect

from tests.clients.page_support import change_chats, enter_key, page_of, say
from tests.support import tiny
from tests.support.processes import Cluster

MARKUP = '<img src=x onerror="window.ran = 1"><b>bold</b>'


@pytest.fixture
def page(mesh_with_keys):
    with page_of(mesh_with_keys.url) as page:
        enter_key(page, "admin-key")
        expect(page.locator("#mesh")).to_be_visible()
        yield page


@pytest.fixture
def cluster(model):
    with Cluster(model) as cluster:
        yield cluster


def test_the_page_shows_the_workers_and_their_pair(page):
    expect(page.locator(".worker b")).to_have_text(["prefill-0", "decode-0"])
    expect(page.locator(".engine")).to_have_text(["engine pdmesh"] * 2)
    expect(page.locator("#pairs td")).to_have_text(
        ["prefill-0", "decode-0", "agreed", "grpc: direct"]
    )


def test_a_request_appears_as_a_waterfall_and_its_pages_in_the_pools(page, mesh_with_keys):
    body = {"prompt": tiny.prompt_of(600), "max_tokens": 30, "ignore_eos": True}
    headers = {"Authorization": "Bearer client-key"}
    reply = requests.post(
        mesh_with_keys.url + "/v1/completions", json=body, headers=headers, timeout=60
    )
    row = page.locator("#requests tr", has_text=reply.headers["x-trace-id"])
    expect(row).to_contain_text("600 + 30")
    expect(row).to_contain_text("length")
    lefts = [
        row.locator(f".{name}").first.bounding_box()["x"]
        for name in ("queue", "prefill", "transfer", "decode")
    ]
    assert lefts[0] <= lefts[1] < lefts[2] < lefts[3]
    assert row.locator(".transfer").count() == 3
    expect(page.locator(".worker").last).to_contain_text(re.compile(r"[1-9][\d,]* cached"))


def test_the_pages_chat_streams_an_answer(page, reference):
    change_chats(page, temperature=0, max_tokens=12)
    say(page, MARKUP)
    expect(page.locator(".user")).to_have_text(MARKUP)
    expect(page.get_by_role("button", name="Stop")).to_be_hidden()
    assert page.locator(".assistant .text").text_content() == reference.reply(MARKUP, 12)
    assert not page.locator("#turns img, #turns b").count()


def test_the_page_renders_markup_from_a_model_or_a_worker_as_text(page):
    def hostile_mesh(route):
        reply = route.fetch()
        mesh = reply.json() | {"model": MARKUP}
        for worker in mesh["workers"]:
            worker |= {"id": MARKUP, "revision": MARKUP, "unused_reason": MARKUP}
            worker |= {"engine": "vllm", "engine_version": MARKUP, "missing_features": ["seed"]}
            worker["pairings"] = [pair | {"reason": MARKUP} for pair in worker["pairings"]]
        route.fulfill(json=mesh)

    delta = json.dumps({"choices": [{"delta": {"content": MARKUP, "reasoning_content": MARKUP}}]})
    error = json.dumps({"error": {"message": MARKUP}})
    page.route("**/mesh", hostile_mesh)
    page.route(
        "**/v1/chat/completions", lambda r: r.fulfill(body=f"data: {delta}\n\ndata: {error}\n\n")
    )
    say(page, "hello")
    expect(page.locator(".assistant")).to_contain_text(MARKUP * 2)
    expect(page.get_by_role("alert")).to_contain_text(MARKUP)
    expect(page.locator("#pairs td").last).to_have_text(MARKUP)
    expect(page.locator(".engine").last).to_have_text(f"engine vllm {MARKUP}, without seed")
    assert page.locator("img").count() == 0
    assert page.evaluate("window.ran") is None
    page.unroute_all(behavior="ignoreErrors")


def test_the_page_shows_each_of_several_models_and_chats_with_the_chosen_one(cluster):
    cluster.bootstrap()
    models = [{"model": str(cluster.model), "served_model_name": name} for name in ("a", "b")]
    cluster.gateway(models=json.dumps(models), local_prefill="fallback")
    cluster.worker("decode-0", served_model_name="b")
    with page_of(cluster.url) as page:
        expect(page.locator(".model .badge")).to_have_text(["not ready", "ready"])
        expect(page.locator("#workers [data-key=b] .worker b")).to_have_text("decode-0")
        say(page, "hello")
        expect(page.get_by_role("alert")).to_contain_text("no decode worker is available")
        page.get_by_label("Model").select_option("b")
        say(page, "hello")
        expect(page.locator("#requests .model")).to_have_text(["b", "a"])
