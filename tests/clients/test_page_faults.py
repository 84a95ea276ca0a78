"""The page tells the truth about a hung or dead gateway, and lost, switched or unused workers."""

import re
import signal
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from tests.clients.page_support import card_of, change_chats, page_of, say
from tests.support.ports import free_port
from tests.support.processes import Cluster, run_cli


@pytest.fixture
def cluster(model):
    with Cluster(model) as cluster:
        cluster.bootstrap(lease_s=6)
        cluster.gateway_process = cluster.gateway(port=free_port())
        cluster.worker("prefill-0")
        cluster.worker("decode-0")
        cluster.await_paired("decode-0", "prefill-0")
        yield cluster


def test_a_gateway_that_hangs_or_dies_is_not_shown_as_ready(cluster):
    gateway = cluster.gateway_process
    with page_of(cluster.url) as page:
        status = page.get_by_role("status")
        expect(status).to_have_text("ready")
        gateway.send(signal.SIGSTOP)
        expect(status).to_have_text("the gateway doesn't answer", timeout=10_000)
        expect(page.locator("#age")).to_contain_text(
            re.compile(r"last heard from at .*, \d+ s ago")
        )
        expect(page.locator("#mesh")).to_have_class("stale")
        hung = run_cli("status", "--url", cluster.url)
        assert (hung.returncode, "has sent nothing for 5 s" in hung.stderr) == (1, True)
        gateway.send(signal.SIGCONT)
        expect(status).to_have_text("ready")
        expect(page.locator("#age")).to_be_empty()

        change_chats(page, ignore_eos=True, max_tokens=4000)
        say(page, "hello")
        expect(page.locator(".assistant .text")).not_to_be_empty()
        gateway.send(signal.SIGKILL)
        expect(page.get_by_role("alert")).to_contain_text("the connection to the gateway broke off")
        expect(page.locator(".ending")).to_have_text("Cut off by an error.")
        expect(status).to_have_text("the gateway can't be reached")
        say(page, "hello")
        expect(page.get_by_role("alert")).to_contain_text("the gateway can't be reached")

        cluster.gateway(port=urlsplit(cluster.url).port)
        expect(status).to_have_text("ready")
        expect(page.locator("#requests tr")).to_have_count(0)


def test_a_lost_worker_is_missed_until_it_returns_and_a_drained_one_is_not(cluster):
    second = cluster.worker("decode-1")
    with page_of(cluster.url) as page:
        status = page.get_by_role("status")
        tally = page.locator(".decode-role h3")
        card = card_of(page, "decode-1")
        pair = page.locator("#pairs tr", has_text="decode-1")
        expect(tally).to_have_text("decode 2 of 2 ready")
        expect(pair.locator(".badge")).to_have_text("agreed")

        second.send(signal.SIGSTOP)
        expect(card.locator(".badge")).to_have_text("unreachable")
        assert "in use" not in card.text_content()
        assert pair.locator(".badge").text_content() == "suspended"
        expect(tally).to_have_text("decode 1 of 2 ready")
        second.send(signal.SIGKILL)
        expect(card.locator(".badge")).to_have_text("lost")
        expect(status).to_have_text("ready, but only 1 of 2 decode workers")
        expect(page.locator(".mark.lost")).to_have_count(4)

        second = cluster.worker("decode-1")
        expect(card).to_contain_text("Was lost, and returned at")
        expect(status).to_have_text("ready")
        expect(page.locator(".mark.returned")).to_have_count(4)

        second.send(signal.SIGTERM)
        expect(page.locator("#events li").first).to_contain_text("decode-1 drained and left")
        expect(tally).to_have_text("decode 1 of 1 ready")
        expect(card).to_have_count(0)


def test_a_switch_of_role_is_marked_in_the_plots_and_is_no_loss(cluster):
    cluster.worker("decode-1")
    cluster.await_paired("decode-1", "prefill-0")
    assert run_cli("switch", "decode-1", "prefill", "--url", cluster.url).returncode == 0
    with page_of(cluster.url) as page:
        expect(page.locator(".mark.switched")).to_contain_text(["decode-1 switched to prefill"] * 4)
        expect(page.locator(".prefill-role .worker b")).to_have_text(["decode-1", "prefill-0"])
        expect(card_of(page, "decode-1")).to_contain_text("Switched to prefill: an operator asked")
        expect(page.get_by_role("status")).to_have_text("ready")
        assert page.locator(".lost").count() == 0


def test_the_page_status_and_doctor_say_why_a_worker_is_unused(cluster):
    cluster.worker("decode-other", served_model_name="other")
    cluster.worker("prefill-next", revision="v2")
    reasons = {
        "decode-other": "it serves other, and this gateway serves tiny",
        "prefill-next": "no decode worker serves tiny with revision v2",
    }
    with page_of(cluster.url) as page:
        for worker_id, reason in reasons.items():
            expect(card_of(page, worker_id).locator(".badge")).to_have_text("unused")
            expect(card_of(page, worker_id)).to_contain_text(reason)
        expect(page.locator(".identity")).to_have_text(
            ["prefill, tiny, revision v2", "decode, other"]
        )
        expect(page.get_by_role("status")).to_contain_text("2 workers unused")
    status = run_cli("status", "--url", cluster.url).stdout
    doctor = run_cli("doctor", "--url", cluster.url)
    for worker_id, reason in reasons.items():
        assert f"{worker_id} is unused: {reason}" in status
        assert re.search(f"FAIL +worker +{worker_id}: .*; it is unused: {reason}", doctor.stdout)
    assert doctor.returncode == 1
    by_bootstrap = run_cli("doctor", "--bootstrap", cluster.address).stdout
    assert "prefill-next: prefill, tiny, revision v2; it is unused" in by_bootstrap
    assert "decode-other: decode, other, revision none; it may be unused" in by_bootstrap
    assert re.search("ok +worker +decode-0: decode, tiny, revision none\n", by_bootstrap)
