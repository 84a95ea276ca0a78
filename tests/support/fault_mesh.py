"""A mesh whose workers run under faulty.py."""

import json
import socket
from contextlib import contextmanager
from urllib.parse import urlsplit

from tests.support.processes import FAULTY, Client, Cluster, eventually


class Faulty(Cluster):
    def __init__(self, model, folder, transport, **env):
        super().__init__(model)
        self.folder = folder
        env["FAULTS"] = str(folder)
        self.common = {"program": FAULTY, "env": env, "transport": transport}

    def begin(self, chunk_tokens=32, **decode):
        self.bootstrap()
        self.gateway(local_prefill="fallback")
        self.with_fallback = Client(self.url)
        self.gateway()
        self.start_prefill(chunk_tokens)
        self.decode = self.worker("decode-0", max_total_tokens=256, **self.common, **decode)
        self.await_paired("decode-0", "prefill-0")

    def start_prefill(self, chunk_tokens=32, **settings):
        limits = {
            "max_total_tokens": 256,
            "chunked_prefill_size": chunk_tokens,
            "hold_timeout_s": 3,
        }
        self.prefill = self.worker("prefill-0", **limits, **self.common, **settings)

    @contextmanager
    def fault(self, name, value=""):
        (self.folder / "holding").unlink(missing_ok=True)
        (self.folder / "next").write_text(str(value))
        (self.folder / "next").rename(self.folder / name)  # So it is never seen half written.
        try:
            yield
        finally:
            (self.folder / name).unlink(missing_ok=True)

    def await_held_read(self):
        eventually((self.folder / "holding").exists, "a read to start")

    def count(self, worker, name):
        return self.workers()[f"{worker}-0"][name]

    def connect_and_ask(self, prompt, **options):
        """A raw connection, so that the test can hang up before any reply."""
        body = json.dumps({"prompt": prompt, "max_tokens": 150, "ignore_eos": True, **options})
        connection = socket.create_connection(("127.0.0.1", urlsplit(self.url).port))
        head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n"
        connection.sendall((head + body).encode())
        return connection
