"""Takes the README's screenshots, from a real mesh and a real Jaeger. Run by `make screenshots`."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

from playwright.sync_api import expect

from pdmesh.config.settings import DEFAULT_MODEL
from tests.support import tiny
from tests.support.observers import Jaeger, browser_page
from tests.support.processes import Up

# The workers are heterogeneous, so that the trace shows a conversion.
SETTINGS = {"decode__page_size": 64, "decode__kv_layout": "hnd", "workers__max_total_tokens": 8192}
NUM_ANSWER_TOKENS = 48
MIN_SPANS_IN_TRACE = 17

with Jaeger() as jaeger, Up(DEFAULT_MODEL, "--prefill=2", env=jaeger.env, **SETTINGS) as mesh:

    def ask(length: int) -> str:
        time.sleep(length % 7 / 20)  # Staggers the requests in the page's waterfall.
        return mesh.request(tiny.prompt_of(length), NUM_ANSWER_TOKENS).headers["x-trace-id"]

    trace_id = ask(700)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(ask, random.Random(0).sample(range(400, 900), 15)))
        mesh.post("/switch", worker="prefill-1", role="decode").raise_for_status()
        list(pool.map(ask, random.Random(0).sample(range(30, 400), 21)))
    with browser_page(viewport={"width": 1280, "height": 1100}) as page:
        page.goto(mesh.url)
        page.get_by_label("Time window").select_option("1 minute")
        page.get_by_label("Message").fill("In one sentence, why is the sky blue?")
        page.get_by_role("button", name="Send").click()
        expect(page.locator("#requests tr").first).to_contain_text("stop", timeout=90_000)
        page.screenshot(path="docs/images/page.png")

        jaeger.trace(trace_id, lambda spans: len(spans) >= MIN_SPANS_IN_TRACE)
        page.add_init_script("localStorage.setItem('spanNameColumnWidth', '0.36')")
        page.goto(f"{jaeger.url}/trace/{trace_id}")
        page.get_by_text("decode.tokens").wait_for()
        page.set_viewport_size({"width": 1280, "height": 770})
        time.sleep(1)
        page.screenshot(path="docs/images/jaeger.png")
