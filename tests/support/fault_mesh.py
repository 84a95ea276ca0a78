"""A mesh whose workers run under faulty.py, so that a test can inject faults into them."""

import json
import socket
from contextlib import contextmanager
from urllib.parse import urlsplit

from tests.support.ports import free_port
from tests.support.processes import FAULTY, Client, Cluster, eventually


class FaultyMesh(Cluster):
    """A fault is active for as long as a file with its name exists in `folder`."""

    pool_tokens = 256
    """The size of the decode worker's KV cache."""
    pages_quarantined_by_a_read = 2
    """How many pages the decode worker withholds while an abandoned read may still land."""
    reads_ahead = False
    """Whether a second chunk is withheld too, if it was announced before the handoff ended."""
    num_restarts = 4
    """How often a test of repeated restarts starts a worker."""

    def __init__(self, model, folder, transport, **env):
        super().__init__(model)
        self.folder = folder
        env["FAULTS"] = str(folder)
        self.worker_options = {"program": FAULTY, "env": env, "transport": transport}

    def start_all(self, chunk_tokens=32, **decode):
        """Starts the bootstrap service, the gateways and one worker of each role."""
        self.bootstrap()
        self.start_gateways()
        self.start_prefill(chunk_tokens)
        self.decode = self.worker(
            "decode-0", max_total_tokens=self.pool_tokens, **self.worker_options, **decode
        )
        self.await_paired("decode-0", "prefill-0")

    def start_gateways(self):
        """Only the gateway behind `with_fallback` allows local prefill."""
        self.gateway(local_prefill="fallback")
        self.with_fallback = Client(self.url)
        self.gateway()

    def start_prefill(self, chunk_tokens=32, port=None, **settings):
        """The default port is not ephemeral, so no other test can take it during a restart."""
        limits = {
            "max_total_tokens": 256,
            "chunked_prefill_size": chunk_tokens,
            "hold_timeout_s": 3,
        }
        self.prefill = self.worker(
            "prefill-0", port=port or free_port(), **limits, **self.worker_options, **settings
        )

    @contextmanager
    def fault(self, name, value=""):
        (self.folder / "holding").unlink(missing_ok=True)
        # The file is renamed into place, so that a worker never reads it half written.
        (self.folder / "next").write_text(str(value))
        (self.folder / "next").rename(self.folder / name)
        try:
            yield
        finally:
            (self.folder / name).unlink(missing_ok=True)

    def recover(self):
        """Resumes any frozen process, and waits until both workers are idle and paired again."""
        self.thaw()
        self.await_idle()
        self.await_paired("decode-0", "prefill-0")

    def await_held_read(self):
        eventually((self.folder / "holding").exists, "a read to start")

    def has_held_reads_in_quarantine(self):
        """Whether decode withholds the pages of one handoff's held reads, and no others."""
        one_read = self.pages_quarantined_by_a_read
        expected = [one_read, 2 * one_read] if self.reads_ahead else [one_read]
        return self.worker_field("decode", "pages_quarantined") in expected

    def worker_field(self, role, name):
        """Returns one `/mesh` field of the first worker of that role."""
        return self.workers()[f"{role}-0"][name]

    def connect_and_ask(self, prompt, **options):
        """Sends a request on a raw socket, so that the test can disconnect before any response."""
        body = json.dumps({"prompt": prompt, "max_tokens": 150, "ignore_eos": True, **options})
        connection = socket.create_connection(("127.0.0.1", urlsplit(self.url).port))
        head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n"
        connection.sendall((head + body).encode())
        return connection
