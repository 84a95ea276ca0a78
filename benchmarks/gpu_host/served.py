"""Measures pdmesh as a client sees it: one worker with default settings, behind its gateway."""

import json
import sys
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import requests
from servers import THIS_CHECKOUT, running

from gpu_host.measurement import Measurement, Prompts

SETTINGS = ["prefix_cache=false", "target_gap_ms=600000"]
"""A repeated prompt is computed again, and a batch's prompts aren't paced, so it fills at once."""
INTERPRETER_SETTINGS = ["attention_backend=triton", "dtype=float16"]
MAX_READ_BYTES = 1 << 20
"""A read of a stream returns at the end of each HTTP chunk, however little that holds."""


class Arrival(NamedTuple):
    time_s: float
    sequence: int
    num_tokens: int


def full_batch_rate(arrivals: Sequence[Arrival]) -> float:
    """Returns the tokens a second between the last sequence's start and the first one's end."""
    start_s = max({each.sequence: each.time_s for each in reversed(arrivals)}.values())
    end_s = min({each.sequence: each.time_s for each in arrivals}.values())
    if end_s <= start_s:
        sys.exit("a sequence ended before the whole batch had started")
    num_tokens = sum(each.num_tokens for each in arrivals if start_s < each.time_s <= end_s)
    return num_tokens / (end_s - start_s)


class Client:
    def __init__(self, url: str) -> None:
        self._url = url
        self._session = requests.Session()

    def complete(self, prompts: Prompts, max_tokens: int = 1, **options: Any) -> requests.Response:
        greedy = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
        body = {"prompt": prompts, "max_tokens": max_tokens, **greedy, **options}
        url = f"{self._url}/v1/completions"
        response = self._session.post(url, json=body, stream="stream" in options)
        if not response.ok:
            sys.exit(f"the gateway answered {response.status_code}: {response.text}")
        return response

    def decode_rate(self, prompts: Prompts, steps: int) -> float:
        arrivals = []
        for line in self.complete(prompts, 1 + steps, stream=True).iter_lines(MAX_READ_BYTES):
            if not line.startswith(b"data: {"):
                continue
            event = json.loads(line.removeprefix(b"data: "))
            if "error" in event:
                sys.exit(f"the stream failed: {event['error']}")
            for choice in event["choices"]:
                if token_ids := choice["token_ids"]:
                    arrivals.append(Arrival(time.perf_counter(), choice["index"], len(token_ids)))
        return full_batch_rate(arrivals)

    def kernels(self) -> str:
        (worker,) = self._session.get(f"{self._url}/mesh").json()["workers"]
        return str(worker["kernels"])


def save_answer(measurement: Measurement, client: Client) -> None:
    batch = measurement.workload.checked
    (prompt,) = measurement.prompts(batch)
    (choice,) = client.complete([prompt], 1 + batch.decode_steps, logprobs=0).json()["choices"]
    answer = [choice["token_ids"], choice["logprobs"]["token_logprobs"]]
    measurement.answer_file.write_text(json.dumps(answer))


def main() -> None:
    measurement = Measurement.from_arguments()
    device = measurement.workload.device
    settings = [f"device={device}", *SETTINGS, *(INTERPRETER_SETTINGS if device == "cpu" else [])]
    options = ["--prefill=0", "--transport=grpc", *(f"--set=decode.{each}" for each in settings)]
    command = THIS_CHECKOUT.pdmesh("up", str(measurement.checkpoint), *options)
    with running(command, "/ready", shows_output=True) as server:
        measurement.record(f"{measurement.model}, start-up s", server.ready_after_s)
        client = Client(server.url)
        if client.kernels() != "triton":
            sys.exit(f"the worker has fallen back to the {client.kernels()} kernels")
        save_answer(measurement, client)
        measurement.record_rates("pdmesh", client.complete, client.decode_rate)


if __name__ == "__main__":
    main()
