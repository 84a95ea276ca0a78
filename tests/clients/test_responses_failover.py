"""A stream of the Responses API outlives its decode worker, and says so if it can't go on."""

import openai
import pytest

from tests.support.fault_mesh import FaultyMesh
from tests.support.responses import final_response, streamed_events, without_ids

DECODES = ["decode-0", "decode-1"]
REQUEST = {"input": "hello", "max_output_tokens": 100, "ignore_eos": True, "seed": 5}


def test_a_stream_outlives_one_decode_worker_unchanged_and_fails_with_the_last(model, tmp_path):
    with FaultyMesh(model, tmp_path, "grpc") as mesh:
        mesh.bootstrap(lease_s=3)
        mesh.gateway()
        mesh.start_prefill()
        decodes = {name: mesh.worker(name, **mesh.worker_options) for name in DECODES}
        for name in DECODES:
            mesh.await_paired(name, "prefill-0")
        expected = list(streamed_events(mesh, **REQUEST))
        mesh.await_idle()

        with mesh.fault("slow"):
            stream = streamed_events(mesh, **REQUEST)
            begun = [next(stream) for _ in range(8)]
            workers = mesh.workers()
            (busy,) = (name for name in DECODES if workers[name]["requests_active"])
            decodes.pop(busy).popen.kill()
        found = [*begun, *stream]
        assert mesh.metric("pdmesh_failovers_total", kind="worker_lost") == 1
        assert without_ids(found[:-1]) == without_ids(expected[:-1])
        assert final_response(found)["usage"]["output_tokens"] == 100

        (last,) = decodes.values()
        client = openai.OpenAI(base_url=f"{mesh.url}/v1", api_key="-")
        with mesh.fault("slow"), client:
            stream = client.responses.create(stream=True, extra_body=REQUEST)
            next(stream)
            last.popen.kill()
            with pytest.raises(openai.APIError, match="no decode worker") as raised:
                list(stream)
        assert raised.value.code == "unavailable"
