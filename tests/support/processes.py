"""Starts real pdmesh processes, and has an HTTP client for their gateway."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import requests
from prometheus_client.parser import text_string_to_metric_families

from pdmesh.rpc.credentials import ClusterCredentials

PDMESH = [sys.executable, "-m", "pdmesh"]
FAULTY = [sys.executable, str(Path(__file__).with_name("faulty.py"))]
PATIENCE_S = 300 if os.environ.get("TEST_ON_GPU") else 90
"""On a GPU, a worker compiles all its kernels before it is ready."""


def eventually(probe, what="the condition", timeout_s=PATIENCE_S):
    """Polls `probe`, and returns the first true value that it gives."""
    deadline = time.monotonic() + timeout_s
    while not (value := probe()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.03)
    return value


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def borrowed_threads(pid):
    """Returns the ids of the threads that core sharing runs on another worker's cores."""
    names = Path(f"/proc/{pid}/task").glob("*/comm")
    return [int(name.parent.name) for name in names if name.read_text() == "borrowed\n"]


def freeze(pid):
    """Returns once every thread has stopped. Until then a thread may still answer a peer."""
    process = psutil.Process(pid)
    process.suspend()

    def has_stopped():
        with contextlib.suppress(psutil.NoSuchProcess):  # A thread ended meanwhile.
            states = {psutil.Process(thread.id).status() for thread in process.threads()}
            return states == {psutil.STATUS_STOPPED}

    eventually(has_stopped, "every thread to stop")


def flags(settings):
    return [f"--{key.replace('_', '-')}={value}" for key, value in settings.items()]


def run_cli(*arguments, **options):
    command = [*PDMESH, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S, **options)


class Process:
    def __init__(self, command, env=None, cwd=None):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115 - closed by __exit__
        self.popen = subprocess.Popen(
            list(map(str, command)),
            stdout=self._log,
            stderr=subprocess.STDOUT,
            env=os.environ | (env or {}),
            cwd=cwd,
        )

    @property
    def output(self):
        return Path(self._log.name).read_text(errors="replace")

    def expect(self, pattern, timeout_s=PATIENCE_S):
        def found():
            ended = self.popen.poll() is not None
            match = re.search(pattern, self.output)
            assert match or not ended, f"exited without printing {pattern!r}:\n{self.output}"
            return match

        return eventually(found, repr(pattern), timeout_s)

    def describe(self):
        code = self.popen.poll()
        state = "is running" if code is None else f"exited with code {code}"
        return "\n".join([f"{state}, and its log ends with:", *self.output.splitlines()[-15:]])

    def send(self, number):
        if number == signal.SIGSTOP:
            freeze(self.popen.pid)
        else:
            self.popen.send_signal(number)

    def wait(self):
        return self.popen.wait(PATIENCE_S)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.send(signal.SIGCONT)
        self.send(signal.SIGINT)
        try:
            self.popen.wait(20)
        finally:
            self.popen.kill()
            print(self.output)  # pytest shows this if the test failed.
            self._log.close()


class Client:
    def __init__(self, url):
        self.url = url

    def get(self, path):
        return requests.get(self.url + path, timeout=PATIENCE_S)

    def post(self, path="/v1/completions", **body):
        stream = bool(body.get("stream"))
        return requests.post(self.url + path, json=body, timeout=PATIENCE_S, stream=stream)

    def request(self, prompt, count, **options):
        defaults = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
        return self.post(prompt=prompt, max_tokens=count, **defaults | options)

    def tokens(self, prompt, count, **options):
        response = self.request(prompt, count, **options)
        assert response.status_code == 200, response.text
        return response.json()["choices"][0]["token_ids"]

    def tokens_at_once(self, prompts, count, **options):
        with ThreadPoolExecutor(len(prompts)) as pool:
            return list(pool.map(lambda prompt: self.tokens(prompt, count, **options), prompts))

    def workers(self):
        return {worker["id"]: worker for worker in self.get("/mesh").json()["workers"]}

    def metric(self, name, **labels):
        """Returns the sum of the metric's samples that have these labels."""
        families = text_string_to_metric_families(self.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return sum(
            sample.value
            for sample in samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )

    def is_ready(self):
        return self.get("/ready").status_code == 200

    def await_idle(self):
        """Waits until no worker holds a request, a page or staging memory."""
        held = ("requests_active", "pages_in_use", "pages_quarantined", "staging_bytes_in_use")
        eventually(
            lambda: not any(worker[key] for worker in self.workers().values() for key in held),
            "every page to be free",
            timeout_s=20,
        )


def events(response):
    """Yields the data of each server-sent event, and None for [DONE]."""
    for line in response.iter_lines(chunk_size=None):
        if line:
            yield None if line == b"data: [DONE]" else json.loads(line.removeprefix(b"data: "))


def streamed_ids(stream):
    """Returns the token ids of a streamed response or a list of events. [DONE] must end it."""
    *chunks, end = events(stream) if isinstance(stream, requests.Response) else stream
    assert end is None, end
    return [id_ for chunk in chunks for choice in chunk["choices"] for id_ in choice["token_ids"]]


class Up(Process, Client):
    """Runs `pdmesh up`, with local prefill off unless the test says otherwise."""

    def __init__(self, model, *options, program=PDMESH, env=None, cwd=None, **settings):
        settings = {"gateway__local_prefill": "never"} | settings
        sets = [f"--set={key.replace('__', '.')}={value}" for key, value in settings.items()]
        super().__init__([*program, "up", "--model", model, "--port=0", *sets, *options], env, cwd)

    @classmethod
    def of_recipe(cls, recipe, *options):
        """Runs `pdmesh up` with only what the recipe and the options say."""
        mesh = cls.__new__(cls)
        Process.__init__(mesh, [*PDMESH, "up", recipe, "--port=0", *options])
        return mesh

    def __enter__(self):
        try:
            self.url = self.expect(r"OpenAI API +(\S+)/v1")[1]
            self.token_path = Path(self.expect(r"with the token in (\S+)")[1])
            self.credentials = ClusterCredentials(self.token_path.read_text())
        except BaseException:
            self.__exit__()
            raise
        return self

    def children(self):
        return psutil.Process(self.popen.pid).children(recursive=True)


class Cluster(contextlib.ExitStack, Client):
    """A mesh whose processes the test starts one by one, as an operator would."""

    def __init__(self, model):
        super().__init__()
        self.model = model
        self.address = None
        self._started = []
        self._latest_workers = {}

    def start(self, role, program=PDMESH, env=None, **settings):
        if role != "bootstrap":
            shared = {"bootstrap": self.address, "model": self.model, "served_model_name": "tiny"}
            settings = shared | settings
        process = self.enter_context(Process([*program, role, *flags(settings)], env))
        self._started.append(process)
        return process

    def thaw(self):
        """Resumes every process, so that a test that failed mid-freeze doesn't fail later tests."""
        for process in self._started:
            process.send(signal.SIGCONT)

    def bootstrap(self, port=0, **settings):
        process = self.start("bootstrap", port=port, **settings)
        self.address = process.expect(r"ready on (\S+)")[1]
        return process

    def gateway(self, **settings):
        process = self.start("gateway", **{"port": 0, "local_prefill": "never"} | settings)
        self.url = process.expect(r"listening on (\S+),")[1]
        return process

    def worker(self, name, **settings):
        defaults = {"worker_id": name, "num_threads": 1, "transport": "grpc"}
        process = self.start(name.partition("-")[0], **defaults | settings)
        self._latest_workers[name] = process
        return process

    def await_paired(self, decode, *prefills):
        def paired():
            pairings = self.workers().get(decode, {}).get("pairings", [])
            agreed = sorted(pair["prefill"] for pair in pairings if pair["state"] == "agreed")
            return agreed == sorted(prefills) and self.is_ready()

        try:
            eventually(paired, f"{decode} to pair with {prefills}")
        except AssertionError as error:
            # A module's mesh prints its logs only after the module's last test.
            for name in sorted(self._latest_workers.keys() & {decode, *prefills}):
                error.add_note(f"{name} {self._latest_workers[name].describe()}")
            raise
        # /mesh queries the workers directly, so it is ahead of the reports that routing uses.
        time.sleep(0.3)
