"""Starts a real Jaeger and a real browser, for tests that observe a mesh through them."""

import contextlib
import shutil

import requests

from tests.support.needs import need
from tests.support.ports import free_port
from tests.support.processes import Process, eventually

JAEGER_PORTS = [
    "admin.http.host-port",
    "collector.grpc-server.host-port",
    "collector.http-server.host-port",
    "collector.zipkin.host-port",
    "http-server.host-port",
    "processor.jaeger-binary.server-host-port",
    "processor.jaeger-compact.server-host-port",
    "processor.zipkin-compact.server-host-port",
    "query.grpc-server.host-port",
    "query.http-server.host-port",
]


class Jaeger(Process):
    def __init__(self):
        need(shutil.which("jaeger-all-in-one"), "Jaeger")
        addresses = {name: f"127.0.0.1:{free_port()}" for name in JAEGER_PORTS}
        options = [f"--{name}={address}" for name, address in addresses.items()]
        super().__init__(["jaeger-all-in-one", *options])
        self.url = f"http://{addresses['query.http-server.host-port']}"
        endpoint = f"http://{addresses['collector.zipkin.host-port']}/api/v2/spans"
        self.env = {"OTEL_EXPORTER_ZIPKIN_ENDPOINT": endpoint}
        self.expect(r'"status":"ready"')

    def trace(self, trace_id, is_complete):
        """Waits for a trace's spans. Each gets its service's name, and its tags as a dictionary.

        Jaeger stores the spans of a batch one by one and in any order, so a root can show before
        its children. `is_complete` must ask for every span that the test reads.
        """

        def spans():
            found = requests.get(f"{self.url}/api/traces/{trace_id}", timeout=30).json()["data"]
            if not found:
                return None
            trace = found[0]
            for span in trace["spans"]:
                span["service"] = trace["processes"][span["processID"]]["serviceName"]
                span["tags"] = {tag["key"]: tag["value"] for tag in span["tags"]}
            return trace["spans"] if is_complete(trace["spans"]) else None

        return eventually(spans, "the trace", timeout_s=30)


@contextlib.contextmanager
def browser_page(**options):
    from playwright.sync_api import sync_playwright

    path = shutil.which("chromium") or shutil.which("google-chrome")
    need(path, "Chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path)
        yield browser.new_page(**options)
        browser.close()
