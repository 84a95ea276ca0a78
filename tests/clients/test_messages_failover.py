"""A Messages API stream outlives its decode worker, and its client can't tell."""

from tests.support.anthropic_replies import events_of
from tests.support.fault_mesh import FaultyMesh

BODY = {
    "messages": [{"role": "user", "content": "the quick brown fox"}],
    "max_tokens": 4096,
    "temperature": 0,
    "stream": True,
}


def test_a_messages_stream_outlives_its_decode_worker_unchanged(model, tmp_path):
    with FaultyMesh(model, tmp_path, "grpc") as mesh:
        mesh.bootstrap()
        mesh.gateway()
        mesh.start_prefill()
        options = {"max_total_tokens": mesh.pool_tokens, **mesh.worker_options}
        decodes = {name: mesh.worker(name, **options) for name in ("decode-0", "decode-1")}
        for name in decodes:
            mesh.await_paired(name, "prefill-0")
        expected = events_of(mesh.post("/v1/messages", **BODY, cache_salt="a").content.decode())

        with mesh.fault("slow"):
            chunks = mesh.post("/v1/messages", **BODY, cache_salt="b").iter_content(None)
            begun = [next(chunks) for _ in range(5)]
            workers = mesh.workers()
            (serving,) = (name for name in decodes if workers[name]["requests_active"])
            decodes[serving].popen.kill()
        found = events_of(b"".join([*begun, *chunks]).decode())

        assert mesh.metric("pdmesh_failovers_total", kind="worker_lost") == 1
    found[0].message.id = expected[0].message.id
    assert found == expected
    assert found[-1].type == "message_stop"
