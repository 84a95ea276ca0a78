"""The page's requests, plots and chat, on a mesh whose model steps a test can slow or stop."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
from playwright.sync_api import expect

from tests.clients.page_support import change_chats, page_of, say
from tests.support import tiny
from tests.support.fault_mesh import FaultyMesh
from tests.support.processes import PATIENCE_S, events

PHONE = {"viewport": {"width": 375, "height": 700}}


@pytest.fixture(scope="module")
def running(model, tmp_path_factory):
    with FaultyMesh(model, tmp_path_factory.mktemp("faults"), "grpc") as mesh:
        mesh.bootstrap()
        mesh.gateway()
        mesh.worker("prefill-0", chunked_prefill_size=64, **mesh.worker_options)
        mesh.worker("decode-0", page_size=64, max_pending_handoffs=1, **mesh.worker_options)
        mesh.await_paired("decode-0", "prefill-0")
        yield mesh


@pytest.fixture
def mesh(running):
    yield running
    running.await_idle()


@pytest.fixture
def page(mesh):
    with page_of(mesh.url) as page:
        yield page


def row_of(page, response):
    return page.locator(".request", has_text=response.headers["x-trace-id"])


def test_a_converted_pair_says_what_differs(page):
    expect(page.locator("#pairs td").last).to_contain_text("(page size 16 → 64)")


def test_before_its_first_token_a_request_is_shown_as_queued_or_in_prefill(page, mesh):
    with ThreadPoolExecutor() as pool, mesh.fault("stuck", 128):
        pool.submit(mesh.request, tiny.prompt_of(300), 2)
        in_prefill = page.locator(".request", has_text="300 + ")
        expect(in_prefill).to_contain_text("prefill on prefill-0: 128 of 300")
        expect(in_prefill.locator(".prefill.seen")).to_be_visible()
        pool.submit(mesh.request, tiny.prompt_of(400), 2)
        queued = page.locator(".request", has_text="400 + ")
        expect(queued).to_contain_text("queued on decode-0")
        expect(queued.locator(".queue.seen")).to_be_visible()
    expect(queued).to_contain_text("length")
    expect(queued.locator(".seen")).to_have_count(0)


def test_a_running_request_stays_listed_among_many_and_its_trace_stays_selected(page, mesh):
    with mesh.fault("slow"), mesh.request([5], 4000, stream=True) as running:
        stream = events(running)
        next(stream)
        row = row_of(page, running)
        for _ in range(4):
            last = mesh.request([[5]] * 16, 1)
        expect(row_of(page, last).first).to_be_visible()
        expect(row.locator(".outcome")).to_have_text("running")
        expect(row.locator(".workers")).to_have_text("prefill-0 → decode-0")
        expect(row.locator(".time")).to_have_text(re.compile(r"\d\d:\d\d:\d\d"))

        row.locator(".trace").click()
        later = mesh.request([5], 1)
        for _ in range(2):
            expect(row.locator(".total")).not_to_have_text(row.locator(".total").text_content())
        assert page.evaluate("getSelection().toString()").strip() == running.headers["x-trace-id"]
        assert row_of(page, later).count() == 0
        page.get_by_role("heading", name="Requests", exact=True).click()
        expect(row_of(page, later)).to_be_visible()


def test_a_refused_request_is_found_by_its_clients_id(page, mesh):
    body = {"prompt": "a", "top_p": 2}
    headers = {"X-Request-Id": "a&b#1"}
    requests.post(mesh.url + "/v1/completions", json=body, headers=headers, timeout=PATIENCE_S)
    search = page.get_by_label("Request or trace id")
    search.fill("a&b#1")
    search.press("Enter")
    expect(page.locator(".request")).to_have_count(1)
    expect(page.locator(".details")).to_contain_text("status 400")
    expect(page.locator(".details")).to_contain_text("bad request: top_p")
    search.fill("a")
    search.press("Enter")
    expect(page.locator("#requests-note")).to_contain_text("remembers no request with that id")


def test_the_plots_show_latency_and_load_and_outlive_a_reload(page, mesh):
    def largest(title, name):
        """Moves the pointer along the plot, and returns the largest figure that it shows."""
        figure = page.locator("figure", has_text=title)
        box = figure.locator("svg").bounding_box()
        texts = []
        for from_right in range(8, 100, 4):
            figure.locator("svg").hover(position={"x": box["width"] - from_right, "y": 20})
            texts.append(figure.locator("span", has_text=name).locator("b").text_content())
        return max(float(match[0]) for text in texts if (match := re.match(r"[\d.]+", text)))

    with mesh.fault("slow"):
        mesh.tokens([5, 6, 7], 120)  # Each step takes over 50 ms.
    page.reload()
    page.get_by_label("Time window").select_option("1 minute")
    expect(page.locator("figure")).to_have_count(4)
    assert largest("TTFT", "p50") >= 50
    assert 50 <= largest("ITL", "p50") < 200
    assert 50 < largest("Time busy", "decode") <= 100
    assert largest("Running or waiting", "decode") >= 1


def test_at_a_phones_width_a_waterfall_and_everything_else_is_on_screen(mesh):
    answered = mesh.request(tiny.prompt_of(200), 8)
    with page_of(mesh.url, **PHONE) as page:
        box = row_of(page, answered).locator(".waterfall").bounding_box()
        assert 0 < box["x"] < box["x"] + 300 < box["x"] + box["width"] <= 375
        overflows = "all => all.map(each => each.scrollWidth - each.clientWidth)"
        assert not any(page.locator("html, section").evaluate_all(overflows))


def test_a_message_keeps_its_newlines_and_waits_for_the_answer_under_way(page, mesh):
    bodies = change_chats(page, ignore_eos=True, max_tokens=20)
    message = page.get_by_label("Message")
    with mesh.fault("stuck"):
        message.focus()
        page.keyboard.insert_text("one\ntwo")
        message.press("Shift+Enter")
        message.press_sequentially("three")
        message.press("Enter")
        message.fill("next")
        message.press("Enter")
        expect(page.locator(".user.waiting")).to_have_text("next")
    expect(page.locator(".ending")).to_have_text([re.compile("reached its limit")] * 2)
    question, answer, follow_up = (each["content"] for each in bodies[1]["messages"])
    assert (question, follow_up) == ("one\ntwo\nthree", "next")
    assert answer == page.locator(".assistant .text").first.text_content()


def test_the_chat_keeps_the_readers_place_and_shows_an_error_wherever_that_is(page, mesh):
    turns = page.locator("#turns")
    text = page.locator(".assistant .text").first
    change_chats(page, ignore_eos=True, max_tokens=2000)
    with mesh.fault("slow"):
        say(page, "line\n" * 60)
        expect(text).not_to_be_empty()
        expect(text).to_be_in_viewport()
        say(page, "x" * 5000)
        turns.evaluate("turns => turns.scrollTop = 0")
        for _ in range(3):
            page.wait_for_function(
                "([node, length]) => node.textContent.length > length",
                arg=[text.element_handle(), len(text.text_content())],
            )
        assert turns.evaluate("turns => turns.scrollTop") == 0
        page.get_by_role("button", name="Stop").click()
    expect(page.locator(".ending")).to_have_text(["Stopped.", "Not answered."])
    expect(page.get_by_role("alert")).to_contain_text("context")
    expect(page.get_by_role("alert")).to_be_in_viewport(ratio=1)
