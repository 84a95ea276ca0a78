"""The page asks for the keys that its gateway has, and says what became of a key."""

import pytest
from playwright.sync_api import expect

from tests.clients.page_support import enter_key, page_of, say
from tests.support.processes import Cluster


def test_a_wrong_key_is_refused_and_a_good_one_opens_only_what_it_authorises(mesh_with_keys):
    with page_of(mesh_with_keys.url) as page:
        message = page.locator("#locked")
        expect(message).to_contain_text("Enter an API key to chat, or the admin key")
        expect(page.get_by_role("status")).to_have_text("ready")
        say(page, "hello")
        expect(page.get_by_role("alert")).to_contain_text("The chat needs an API key")
        enter_key(page, "client-key")
        expect(message).to_contain_text("API key accepted for the chat. Enter the admin key")
        assert "decode-0" not in page.content()
        for wrong in ("admin-kex", "admin-kéy"):
            enter_key(page, wrong)
            expect(message).to_have_text("That key is wrong.")
        with page.expect_response("**/v1/chat/completions") as answered:
            say(page, "hello")
        assert answered.value.status == 200
        enter_key(page, "admin-key")
        expect(message).to_have_text("Admin key accepted.")
        expect(page.locator(".worker b")).to_have_text(["prefill-0", "decode-0"])
        local_storage = page.evaluate("JSON.stringify([localStorage, sessionStorage])")
        assert "admin-key" not in page.content() + page.url + local_storage


@pytest.mark.parametrize(
    ("variable", "prompt", "refusal", "confirmation"),
    [
        (
            "PDMESH_API_KEY",
            "Enter an API key to chat. The mesh isn't shown",
            "That key is wrong.",
            "API key accepted.",
        ),
        (
            "PDMESH_ADMIN_API_KEY",
            "The chat needs no key.",
            "That is not the admin key.",
            "Admin key accepted.",
        ),
    ],
)
def test_with_only_one_kind_of_key_the_page_asks_for_that_one(
    model, variable, prompt, refusal, confirmation
):
    with Cluster(model) as cluster:
        cluster.bootstrap()
        cluster.gateway(env={variable: "right"})
        with page_of(cluster.url) as page:
            expect(page.locator("#locked")).to_contain_text(prompt)
            enter_key(page, "wrong")
            expect(page.locator("#locked")).to_have_text(refusal)
            enter_key(page, "right")
            expect(page.locator("#locked")).to_contain_text(confirmation)
            expect(page.locator("#mesh")).to_be_visible(visible="ADMIN" in variable)
