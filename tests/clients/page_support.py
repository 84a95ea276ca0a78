"""What the tests of the gateway's page have in common."""

import contextlib

from playwright.sync_api import expect

from tests.support.observers import browser_page

expect.set_options(timeout=30_000)


@contextlib.contextmanager
def page_of(url, **options):
    """Opens the page, which must raise no error, keep to its CSP and fetch only from `url`."""
    with browser_page(**options) as page:
        fetched = []
        errors = []
        page.on("request", lambda request: fetched.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda line: "Security Policy" in line.text and errors.append(line.text))
        page.goto(url)
        yield page
        assert not errors
        assert all(each.startswith(url + "/") for each in fetched)


def enter_key(page, key):
    page.get_by_label("Key", exact=True).fill(key)
    page.get_by_role("button", name="Use key").click()


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_role("button", name="Send").click()


def change_chats(page, **fields):
    """Adds fields to the page's chat requests, and returns the list that collects their bodies."""
    bodies = []

    def change(route):
        bodies.append(route.request.post_data_json)
        route.continue_(post_data=bodies[-1] | fields)

    page.route("**/v1/chat/completions", change)
    return bodies


def card_of(page, worker_id):
    return page.locator(".worker", has=page.locator("b", has_text=worker_id))
