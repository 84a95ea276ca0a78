"""Tests auth on a mesh with API keys, TLS, the cluster token and mutual TLS all turned on."""

import json
import os
import re
import signal
import ssl
import stat
from pathlib import Path
from urllib.parse import urlsplit

import grpc
import openai
import psutil
import pytest
import requests
import trustme

from pdmesh import client as sdk
from pdmesh.rpc.credentials import ClusterCredentials
from pdmesh.rpc.tls import Tls
from pdmesh.v1.admin_pb2 import DrainWorkerRequest
from pdmesh.v1.admin_pb2_grpc import AdminStub
from pdmesh.v1.bootstrap_pb2 import ListWorkersRequest
from pdmesh.v1.bootstrap_pb2_grpc import BootstrapStub
from pdmesh.v1.inference_pb2 import GenerateRequest, ListModelsRequest
from pdmesh.v1.inference_pb2_grpc import InferenceStub
from pdmesh.v1.transport_pb2 import ReadRequest
from pdmesh.v1.transport_pb2_grpc import MemoryStub
from pdmesh.v1.worker_pb2 import DescribeRequest
from pdmesh.v1.worker_pb2_grpc import WorkerStub
from tests.support.processes import Cluster, Up, eventually, run_cli

KEY = "sk-first-secret"
SECOND_KEY = "sk-second-secret"
ADMIN_KEY = "sk-admin-secret"
PRIVATE = "the lazy fox"


def issue_certificate(folder, prefix, authority, name):
    certificate = authority.issue_cert(name)
    blobs = certificate.cert_chain_pems[0], certificate.private_key_pem, authority.cert_pem
    paths = {f"{prefix}_{part}": folder / f"{prefix}_{part}.pem" for part in ("cert", "key", "ca")}
    for blob, path in zip(blobs, paths.values(), strict=True):
        blob.write_to_path(path)
    return paths


@pytest.fixture(scope="module")
def secured(model, collector, tmp_path_factory):
    folder = tmp_path_factory.mktemp("certificates")
    cluster_tls = issue_certificate(folder, "cluster_tls", trustme.CA(), "pdmesh")
    client_tls = issue_certificate(folder, "tls", trustme.CA(), "127.0.0.1")
    authority = str(client_tls.pop("tls_ca"))
    settings = {f"gateway__{key}": value for key, value in (cluster_tls | client_tls).items()}
    settings |= {"gateway__admin_api_key": ADMIN_KEY, "gateway__reasoning_parser": "qwen3"}
    env = {"PDMESH_API_KEY": f"{KEY},{SECOND_KEY}", "PDMESH_LOG_LEVEL": "debug"}
    env |= {"PDMESH_LOG_FORMAT": "json", "OTEL_EXPORTER_OTLP_ENDPOINT": collector.url}
    with Up(model, "--transport=grpc", "--sample=hello", env=env, **settings) as mesh:
        mesh.expect("Serving until Ctrl-C")
        mesh.authority = authority
        mesh.cluster_tls = cluster_tls
        mesh.trusted = ClusterCredentials(mesh.credentials.token, Tls.read(**cluster_tls), "pdmesh")
        mesh.view = ask(mesh, "GET", "/mesh", ADMIN_KEY).json()
        yield mesh


def ask(mesh, method, path, key, **body):
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    options = {"headers": headers, "json": body or None, "verify": mesh.authority, "timeout": 60}
    return requests.request(method, mesh.url + path, **options)


def status_of(call):
    try:
        call()
    except grpc.RpcError as error:
        return error.code().name
    return "OK"


@pytest.mark.parametrize(
    ("method", "path", "statuses"),
    [
        ("GET", "/health", [200, 200, 200, 200]),
        ("GET", "/ready", [200, 200, 200, 200]),
        ("GET", "/access", [200, 200, 200, 200]),
        ("GET", "/", [200, 200, 200, 200]),
        ("GET", "/v1/models", [401, 401, 200, 200]),
        ("GET", "/v1/models/other", [401, 401, 404, 404]),
        ("POST", "/v1/completions", [401, 401, 400, 400]),
        ("POST", "/v1/chat/completions", [401, 401, 400, 400]),
        ("POST", "/tokenize", [401, 401, 400, 400]),
        ("POST", "/detokenize", [401, 401, 400, 400]),
        ("GET", "/mesh", [401, 401, 403, 200]),
        ("GET", "/requests", [401, 401, 403, 200]),
        ("GET", "/history", [401, 401, 403, 200]),
        ("GET", "/metrics", [401, 401, 403, 200]),
        ("POST", "/flush_cache", [401, 401, 403, 200]),
        ("POST", "/scale", [401, 401, 403, 400]),
        ("POST", "/switch", [401, 401, 403, 400]),
        ("POST", "/drain", [401, 401, 403, 400]),
    ],
)
def test_each_route_accepts_only_the_api_keys_that_it_should(secured, method, path, statuses):
    keys = None, KEY[:-1] + "\xe9", SECOND_KEY, ADMIN_KEY
    assert [ask(secured, method, path, key).status_code for key in keys] == statuses


def test_the_openai_client_is_served_over_tls_and_plain_http_is_refused(secured, reference):
    http = openai.DefaultHttpxClient(verify=ssl.create_default_context(cafile=secured.authority))
    with openai.OpenAI(base_url=secured.url + "/v1", api_key=KEY, http_client=http) as client:
        request = {
            "model": secured.view["model"],
            "prompt": [5, 6],
            "max_tokens": 6,
            "temperature": 0,
        }
        (choice,) = client.completions.create(
            **request, extra_body={"return_token_ids": True}
        ).choices
        assert choice.token_ids == reference.greedy([5, 6], 6)
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="wrong").models.list()
    with pytest.raises(requests.ConnectionError):
        requests.get(secured.url.replace("https", "http") + "/health", timeout=30)


def test_only_the_admin_key_can_stop_the_mesh_or_change_it_over_grpc(secured):
    assert [ask(secured, "POST", "/down", key).status_code for key in (None, KEY)] == [401, 403]
    trusted = grpc.ssl_channel_credentials(Path(secured.authority).read_bytes())
    with grpc.secure_channel(secured.view["grpc"], trusted) as channel:

        def drain(key):
            metadata = [("authorization", f"Bearer {key}")]
            request = DrainWorkerRequest(worker="nobody")
            return status_of(lambda: AdminStub(channel).DrainWorker(request, metadata=metadata))

        statuses = list(map(drain, ["wrong", KEY, ADMIN_KEY]))
    assert statuses == ["UNAUTHENTICATED", "PERMISSION_DENIED", "NOT_FOUND"]


def test_grpc_clients_need_tls_and_a_key(secured):
    def generate(channel, key):
        request = GenerateRequest(prompt="a", max_tokens=1)
        metadata = [("authorization", key)]
        return status_of(lambda: list(InferenceStub(channel).Generate(request, metadata=metadata)))

    with open(secured.authority, "rb") as file:
        credentials = grpc.ssl_channel_credentials(file.read())
    with grpc.secure_channel(secured.view["grpc"], credentials) as channel:
        assert generate(channel, f"Bearer {KEY}") == "OK"
        for key in ("", KEY, "Bearer ", f"Bearer {secured.credentials.token}"):
            assert generate(channel, key) == "UNAUTHENTICATED"
        listing = InferenceStub(channel).ListModels
        assert status_of(lambda: listing(ListModelsRequest())) == "UNAUTHENTICATED"
        secured.expect('"route": "pdmesh.v1.Inference/ListModels", "status": "UNAUTHENTICATED"')
    with grpc.insecure_channel(secured.view["grpc"]) as channel:
        assert generate(channel, f"Bearer {KEY}") == "UNAVAILABLE"
    with sdk.Client(secured.view["grpc"], api_key=KEY, tls=secured.authority) as client:
        assert client.models()
    with (
        sdk.Client(secured.view["grpc"], tls=secured.authority) as client,
        pytest.raises(sdk.AuthenticationError),
    ):
        client.models()


def listeners(processes):
    connections = (c for process in processes for c in process.net_connections())
    return [c.laddr for c in connections if c.status == psutil.CONN_LISTEN]


def test_every_internal_port_needs_the_cluster_certificate_and_token(secured, tmp_path):
    trusted = secured.trusted
    view = secured.view
    calls = {view["bootstrap"]: lambda c: BootstrapStub(c).ListWorkers(ListWorkersRequest())}
    for worker in view["workers"]:
        calls[worker["address"]] = lambda c: WorkerStub(c).Describe(DescribeRequest())
    internal = {f"127.0.0.1:{address.port}" for address in listeners(secured.children())}
    internal -= {view["grpc"], urlsplit(secured.url).netloc}
    assert len(internal) == 5
    foreign = Tls.read(**issue_certificate(tmp_path, "cluster_tls", trustme.CA(), "pdmesh"))
    impostor = Tls(foreign.certificate, foreign.key, trusted.tls.authority)
    for address in internal:
        call = calls.get(address, lambda c: list(MemoryStub(c).Read(ReadRequest())))
        for credentials, expected in [
            (trusted, "OK" if address in calls else "FAILED_PRECONDITION"),
            (ClusterCredentials("", trusted.tls, "pdmesh"), "UNAUTHENTICATED"),
            (ClusterCredentials("wrong", trusted.tls, "pdmesh"), "UNAUTHENTICATED"),
            (ClusterCredentials(trusted.token, impostor, "pdmesh"), "UNAVAILABLE"),
            (ClusterCredentials(trusted.token), "UNAVAILABLE"),
        ]:
            with credentials.blocking_channel(address) as channel:
                assert status_of(lambda call=call, channel=channel: call(channel)) == expected


def test_by_default_everything_listens_on_loopback_and_needs_the_token(mesh):
    if mesh.workers()["decode-0"]["transports"][0].startswith("mooncake"):
        assert "Mooncake listens on every interface" in mesh.output
    else:
        assert {a.ip.removeprefix("::ffff:") for a in listeners(mesh.children())} == {"127.0.0.1"}
    with grpc.insecure_channel(mesh.get("/mesh").json()["bootstrap"]) as channel:
        listing = BootstrapStub(channel).ListWorkers
        assert status_of(lambda: listing(ListWorkersRequest())) == "UNAUTHENTICATED"
    assert stat.S_IMODE(mesh.token_path.stat().st_mode) == 0o600


def test_the_same_user_finds_the_cluster_token_and_a_wrong_token_is_reported(mesh, model):
    with Cluster(model) as cluster:
        cluster.address = mesh.get("/mesh").json()["bootstrap"]
        stranger = cluster.start("gateway", port=0, env={"PDMESH_CLUSTER_TOKEN": "wrong"})
        cluster.gateway()
        eventually(cluster.is_ready)
        assert cluster.tokens([5], 3) == mesh.tokens([5], 3)
        assert stranger.wait() == 2
        assert "the cluster token is missing or wrong" in stranger.output


def test_cli_commands_read_api_keys_from_the_environment(secured):
    environ = os.environ | {"PDMESH_URL": secured.url, "SSL_CERT_FILE": secured.authority}
    assert "API key is missing" in run_cli("status", env=environ).stderr
    environ |= {"PDMESH_API_KEY": f"{KEY},{SECOND_KEY}", "PDMESH_ADMIN_API_KEY": ADMIN_KEY}
    assert run_cli("status", env=environ).returncode == 0
    assert run_cli("chat", "hello", "--max-tokens=2", env=environ).returncode == 0


def test_no_secret_or_prompt_is_in_a_log_a_span_or_a_command_line(secured, collector):
    chat = {"messages": [{"role": "user", "content": PRIVATE}], "max_tokens": 4, "stop": PRIVATE}
    schema = {"type": "json_schema", "json_schema": {"schema": {"$ref": PRIVATE}}}
    traces = {
        ask(secured, "POST", "/v1/chat/completions", KEY, **chat | change).headers["x-trace-id"]
        for change in ({}, {"model": PRIVATE}, {"response_format": schema})
    }
    eventually(lambda: traces <= {span.trace for span in collector.spans})
    lines = [json.loads(line) for line in secured.output.splitlines() if line.startswith('{"time"')]
    assert traces & {line.get("trace_id") for line in lines}
    assert {line["process"] for line in lines} >= {"gateway", "prefill-0", "decode-0"}
    commands = [process.cmdline() for process in secured.children()]
    recent = ask(secured, "GET", "/requests", ADMIN_KEY).text
    everything = f"{secured.output} {collector.spans} {commands} {recent}"
    for secret in (KEY, SECOND_KEY, ADMIN_KEY, secured.credentials.token, PRIVATE):
        assert secret not in everything


def test_an_error_reveals_no_internal_address_to_a_client(secured):
    stream = ask(secured, "POST", "/v1/completions", KEY, prompt="a", max_tokens=1)
    assert stream.status_code == 200
    os.kill(secured.view["workers"][1]["pid"], signal.SIGKILL)
    responses = (
        ask(secured, "POST", "/v1/completions", KEY, prompt="a"),
        ask(secured, "GET", "/ready", None),
    )
    assert [response.status_code for response in responses] == [503, 503]
    assert not re.search(r"\d+\.\d+\.\d+|:\d{4}", responses[0].text + responses[1].text)
