"""Scales a loaded mesh under `up`, and switches its workers' roles, at random.

CHAOS_SEED varies the run.
"""

import os
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from pdmesh.config.roles import other_role
from tests.support import tiny
from tests.support.processes import Up, streamed_ids

CHANGES = 50
CLIENTS = 6
MOST_OF_A_ROLE = 3


def random_change(rng, workers):
    """Returns a route and its body. Each role keeps a worker."""
    counts = Counter(worker["role"] for worker in workers.values())
    spare = [name for name, worker in workers.items() if counts[worker["role"]] > 1]
    path = rng.choice(["/switch", "/switch", "/switch", "/scale", "/scale", "/drain"])
    if path == "/scale" or not spare:
        role = rng.choice(["prefill", "decode"])
        others = [count for count in range(1, MOST_OF_A_ROLE + 1) if count != counts[role]]
        return "/scale", {role: rng.choice(others)}
    name = rng.choice(spare)
    if path == "/drain":
        return path, {"worker": name}
    return path, {"worker": name, "role": other_role(workers[name]["role"])}


@pytest.mark.timeout(1200)
def test_random_scalings_and_switches_fail_no_request_change_no_token_and_leak_no_page(
    model, capsys
):
    rng = random.Random(os.environ.get("CHAOS_SEED", "0"))
    cases = [
        (tuple(tiny.prompt_of(rng.randint(1, 600), seed)), rng.randint(1, 200), seed)
        for seed in range(60)
    ]
    settings = {
        "workers__max_total_tokens": 4096,
        "workers__chunked_prefill_size": 64,
        "decode__kv_layout": "hnd",
        "gateway__handover_delay_s": 0.1,
    }
    with Up(model, "--prefill=2", "--decode=2", **settings) as mesh:

        def ask(case):
            prompt, count, seed = case
            response = mesh.request(list(prompt), count, stream=True, temperature=1, seed=seed)
            assert response.status_code == 200, response.text
            return streamed_ids(response)

        expected = {case: ask(case) for case in cases}
        is_over = threading.Event()

        def client(number):
            client_rng = random.Random(number)
            count = 0
            while not is_over.is_set():
                case = client_rng.choice(cases)
                assert ask(case) == expected[case]
                count += 1
                time.sleep(0.05)  # A worker that starts needs some of the cores.
            return count

        paths = Counter()
        with ThreadPoolExecutor(CLIENTS) as pool:
            clients = [pool.submit(client, number) for number in range(CLIENTS)]
            try:
                while paths.total() < CHANGES and not any(each.done() for each in clients):
                    time.sleep(0.5 * rng.random())
                    path, body = random_change(rng, mesh.workers())
                    response = mesh.post(path, **body)
                    assert response.status_code == 200, f"{path} {body}: {response.text}"
                    paths[path] += 1
            finally:
                is_over.set()
        num_requests = sum(each.result() for each in clients)
        mesh.await_idle()
        workers = mesh.workers().values()
        running = psutil.Process(mesh.popen.pid).children()
        assert len(running) == len(workers) + 2, "a removed worker is still running"
        kinds = "handed_over", "worker_lost", "handoff_failed"
        moves = {kind: int(mesh.metric("pdmesh_failovers_total", kind=kind)) for kind in kinds}
        assert "Traceback" not in mesh.output
    with capsys.disabled():
        print(f"{dict(paths)}\n{num_requests} requests, none failed or differed\n{moves}")
    assert moves["handed_over"]
