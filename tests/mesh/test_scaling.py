"""`pdmesh scale`, `switch`, `drain` and `down`, on a mesh under `up`."""

import itertools
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import psutil
import pytest
import requests

from pdmesh.v1 import admin_pb2
from pdmesh.v1.admin_pb2_grpc import AdminStub
from pdmesh.v1.worker_pb2 import ROLE_DECODE
from tests.support import tiny
from tests.support.processes import (
    PATIENCE_S,
    PDMESH,
    Client,
    Process,
    Up,
    events,
    eventually,
    has_ended,
    run_cli,
    streamed_ids,
)

PROMPT = tiny.prompt_of(90, 1)


def roles(mesh):
    return {name: w["role"] for name, w in mesh.workers().items() if w["state"] == "ready"}


def change(mesh, path, **body):
    response = mesh.post(path, **body)
    assert response.status_code == 200, response.text
    return response.json()


def refusal(mesh, path, **body):
    response = mesh.post(path, **body)
    assert response.status_code in (400, 404), response.text
    return response.json()["error"]["message"]


def test_an_operator_grows_switches_shrinks_and_stops_a_mesh(model):
    with Up(model, decode__page_size=32, decode__speculative_algorithm="ngram") as mesh:

        def pdmesh(*arguments):
            result = run_cli(*arguments, "--url", mesh.url)
            return result.stdout + result.stderr

        expected = mesh.tokens(PROMPT, 400)
        assert "no decode worker is available" in refusal(mesh, "/drain", worker="decode-0")
        assert "local_prefill is never" in refusal(mesh, "/scale", prefill=0)
        assert "local_prefill is never" in refusal(
            mesh, "/switch", worker="prefill-0", role="decode"
        )
        assert "pdmesh status" in refusal(mesh, "/drain", worker="nobody")
        assert "decode: must be from 1" in refusal(mesh, "/scale", decode=0)
        assert "workers: this parameter" in refusal(mesh, "/scale", workers=2)

        grown = pdmesh("scale", "--decode", 2)
        assert grown == "started decode-1\n1 prefill and 2 decode workers\n"
        assert mesh.workers()["decode-1"]["page_size"] == 32

        # The worker that has a stream switches, in the same process.
        stream = events(mesh.request(PROMPT, 400, stream=True))
        first = next(stream)
        busy = mesh.get("/requests").json()["requests"][0]["stages"][-1]["worker"]
        pid = mesh.workers()[busy]["pid"]
        assert change(mesh, "/switch", worker=busy, role="prefill")["switched"]
        assert streamed_ids([first, *stream]) == expected
        assert mesh.workers()[busy]["pid"] == pid
        assert pdmesh("switch", busy, "prefill") == f"{busy} already serves as prefill\n"

        # A worker that started as prefill decodes with the decode workers' settings.
        address = mesh.expect(r"gRPC +(\S+)\n  bootstrap")[1]
        with grpc.insecure_channel(address) as channel:
            request = admin_pb2.SwitchWorkerRequest(worker="prefill-0", role=ROLE_DECODE)
            assert AdminStub(channel).SwitchWorker(request).switched
        other = "decode-1" if busy == "decode-0" else "decode-0"
        process = psutil.Process(mesh.workers()[other]["pid"])
        assert pdmesh("drain", other) == f"{other} has drained\n"
        assert has_ended(process)
        assert roles(mesh) == {busy: "prefill", "prefill-0": "decode"}
        assert mesh.tokens(PROMPT, 400) == expected
        assert mesh.workers()["prefill-0"]["guesses_checked"]
        mesh.await_idle()

        children = mesh.children()
        assert pdmesh("down") == "pdmesh has stopped\n"
        assert mesh.wait() == 0
        assert all(map(has_ended, children))
        assert "restarting" not in mesh.output
        assert "Traceback" not in mesh.output


@pytest.mark.slow
def test_restarts_keep_a_switched_role_and_a_smaller_mesh(model):
    with Up(model, "--prefill=2", "--decode=2") as mesh:
        expected = mesh.tokens(PROMPT, 20)
        change(mesh, "/switch", worker="prefill-1", role="decode")
        assert change(mesh, "/scale", decode=1)["removed"] == ["decode-0", "decode-1"]
        before = mesh.workers()["prefill-1"]["pid"]
        (gateway,) = [each for each in mesh.children() if "pdmesh.gateway" in each.cmdline()]
        psutil.Process(before).kill()
        gateway.kill()
        gateway.wait()

        def is_back():
            try:
                return mesh.is_ready() and mesh.workers()["prefill-1"]["pid"] != before
            except (requests.ConnectionError, KeyError):
                return False

        eventually(is_back)
        assert roles(mesh) == {"prefill-0": "prefill", "prefill-1": "decode"}
        assert mesh.tokens(PROMPT, 20) == expected
        assert change(mesh, "/scale", decode=2)["started"] == ["decode-2"]


@pytest.mark.slow
def test_a_rollout_of_new_weights_holds(model, tmp_path):
    other_model = tiny.save_model(tmp_path, seed=1)
    with Up(model, workers__served_model_name="tiny") as mesh:
        old_answer = mesh.tokens(PROMPT, 20)
        old = {name: psutil.Process(worker["pid"]) for name, worker in mesh.workers().items()}
        flags = [
            f"--bootstrap={mesh.get('/mesh').json()['bootstrap']}",
            f"--model={other_model}",
            "--served-model-name=tiny",
            "--revision=2",
        ]
        with (
            Process([*PDMESH, "prefill", "--worker-id=new-prefill", *flags]),
            Process([*PDMESH, "decode", "--worker-id=new-decode", *flags]) as decode,
        ):
            decode.expect("paired with new-prefill")
            eventually(lambda: len(roles(mesh)) == 4)
            change(mesh, "/drain", worker="decode-0")
            old["prefill-0"].send_signal(signal.SIGTERM)
            mesh.expect("prefill-0 was told to stop, and won't be restarted")
            assert "the mesh now serves '2'" in refusal(mesh, "/scale", decode=2)
            assert all(map(has_ended, old.values()))
            assert roles(mesh) == {"new-prefill": "prefill", "new-decode": "decode"}
            assert mesh.tokens(PROMPT, 20) != old_answer
            assert "restarting" not in mesh.output


@pytest.mark.slow
def test_a_mesh_turns_aggregated_and_back_without_counting_fallbacks(model):
    with Up(model, "--prefill=0", gateway__local_prefill="fallback") as mesh:
        expected = mesh.tokens(PROMPT, 20)
        for prefill in (1, 0):
            change(mesh, "/scale", prefill=prefill)
            mesh.post("/flush_cache")
            assert mesh.tokens(PROMPT, 20) == expected
        decode = mesh.workers()["decode-0"]
        assert decode["kv_bytes_received"]
        assert decode["fallbacks"] == {}


@pytest.mark.slow
def test_a_worker_that_cannot_start_fails_the_scaling_and_is_not_kept(model, tmp_path):
    link = tmp_path / "model"
    link.symlink_to(model)
    with Up(link) as mesh:
        link.unlink()
        response = mesh.post("/scale", decode=2)
        assert "decode-1 exited while it started" in response.text
        assert change(mesh, "/scale", decode=1)["removed"] == []


@pytest.mark.slow
def test_two_gateways_cannot_switch_both_decode_workers_away(model):
    with Up(model, "--decode=2") as mesh:
        flags = [f"--bootstrap={mesh.get('/mesh').json()['bootstrap']}", f"--model={model}"]
        with Process([*PDMESH, "gateway", "--port=0", "--expect-decode=2", *flags]) as second:
            url = second.expect(r"listening on (\S+),")[1]
            eventually(lambda: requests.get(f"{url}/ready", timeout=PATIENCE_S).ok)

            def switch(gateway_url, worker):
                body = {"worker": worker, "role": "prefill"}
                return requests.post(f"{gateway_url}/switch", json=body, timeout=PATIENCE_S)

            with ThreadPoolExecutor() as pool:
                replies = list(pool.map(switch, [mesh.url, url], ["decode-0", "decode-1"]))
            assert sorted(reply.status_code for reply in replies) == [200, 400]
            assert sorted(roles(mesh).values()) == ["decode", "prefill", "prefill"]
            refused = requests.post(f"{url}/scale", json={"decode": 2}, timeout=PATIENCE_S)
            assert "only the gateway that `pdmesh up` started" in refused.text


@pytest.mark.slow
def test_two_gateways_balance_roles_under_long_prompts_and_keep_a_decode_worker(model):
    balancing = ["--role-balancing=auto", "--balancing-window-s=2", "--target-ttft-ms=100"]
    with Up(model, "--decode=3", *balancing) as mesh:
        flags = [f"--bootstrap={mesh.get('/mesh').json()['bootstrap']}", f"--model={model}"]
        with Process([*PDMESH, "gateway", "--port=0", *flags, *balancing]) as process:
            second = Client(process.expect(r"listening on (\S+),")[1])
            eventually(second.is_ready)
            seeds = itertools.count()

            def send_until(is_done):
                def round_is_last():
                    prompts = [tiny.prompt_of(3000, next(seeds)) for _ in range(8)]
                    assert all(mesh.tokens_at_once(prompts, 1))
                    return is_done()

                eventually(round_is_last)

            send_until(lambda: list(roles(mesh).values()).count("prefill") == 3)
            settled_at = time.monotonic() + 4
            send_until(lambda: time.monotonic() > settled_at)
            assert list(roles(mesh).values()).count("decode") == 1
            for gateway in (mesh, second):
                assert gateway.metric("pdmesh_workers_wanted", role="prefill") > 1
                assert gateway.metric("pdmesh_workers_wanted", role="decode") == 1
            decision = r"gateway: switching decode-\d to prefill, because prefill needs"
            assert len(re.findall(decision, mesh.output + process.output)) == 2
