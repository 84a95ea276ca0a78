"""Several models behind one gateway, in memory: each keeps its workers, places and metrics."""

import asyncio
import contextlib
import json
import pickle
from types import SimpleNamespace

import httpx2
import pytest
from pdmesh.gateway.auth import GatewayAuth
from pdmesh.gateway.http.admin import AdminRoutes
from pdmesh.gateway.http.endpoints import Endpoints
from pdmesh.gateway.http.routes import http_app
from pdmesh.gateway.intake import Intake
from pdmesh.gateway.limits import SMALL_BODY_BYTES
from pdmesh.gateway.openai.routes import OpenAiApi
from pdmesh.gateway.preprocessor import Preprocessor
from pdmesh.gateway.served_model import ServedModel
from pdmesh.gateway.serving import Serving
from pdmesh.gateway.text.tokenizer import load_tokenizer
from prometheus_client.parser import text_string_to_metric_families
from rich.console import Console

from pdmesh.cli.status_view import mesh_view
from pdmesh.config.settings import GatewaySettings
from pdmesh.config.sources import from_flags, to_flags
from pdmesh.errors import Code, RequestError, StartupError
from pdmesh.membership.registry import RemoteWorker
from pdmesh.rpc.credentials import ClusterCredentials
from pdmesh.sampling.features import LAST_KNOWN_FEATURE
from pdmesh.tasks import until
from pdmesh.v1 import worker_pb2 as pb
from tests.support import tiny


@pytest.fixture(scope="module")
def other_model(tmp_path_factory):
    folder = tiny.save_model(tmp_path_factory.mktemp("other"))
    tiny.save_tokenizer(folder, corpus="pack my box with five dozen liquor jugs")
    return folder


class Gateway:
    """It serves the models a and b, each with two places beyond what its workers can run."""

    def __init__(self, folders, **given):
        models = [{"model": name} for name in folders]
        settings = GatewaySettings(models=models, max_queued_requests=2, **given)
        served = [ServedModel(each, folders[each.model]) for each in settings.for_each_model()]
        self.serving = Serving(served)
        self.admission = self.serving.admission
        self.intake = Intake(served, self.admission)
        auth = GatewayAuth(settings)
        metrics = self.serving.metrics
        api = OpenAiApi(Endpoints(auth, self.intake, self.serving.generate, metrics))
        admin_routes = AdminRoutes("", "", auth, self.serving).routes()
        app = http_app([api], admin_routes, metrics, self.serving.access_log)
        self.http = httpx2.AsyncClient(transport=httpx2.ASGITransport(app), base_url="http://g")

    def join(self, worker_id, model_name, state=pb.WORKER_STATE_READY):
        info = {
            "id": worker_id,
            "incarnation": worker_id,
            "role": pb.ROLE_DECODE,
            "served_model_name": model_name,
            "context_length": 99,
            "last_known_feature": LAST_KNOWN_FEATURE,
        }
        record = pb.WorkerRecord(info=info, status={"state": state})
        remote = RemoteWorker(record, ClusterCredentials())
        remote.is_reachable = True
        self.serving.dispatch.on_worker(worker_id, remote)

    def leave(self, worker_id):
        self.serving.dispatch.on_worker(worker_id, None)

    def take_place(self, stack, model_name):
        reservation = stack.enter_context(self.admission.reserving(""))
        stack.enter_context(self.admission.admitted(reservation))
        self.admission.assign(reservation, model_name)
        return reservation

    async def post(self, path, **body):
        return await self.http.post(path, json={"prompt": "the fox"} | body)

    async def readiness(self):
        paths = ["/ready", "/ready?model=a", "/ready?model=b"]
        return [(await self.http.get(path)).status_code for path in paths]

    async def series(self, name, *labels):
        families = text_string_to_metric_families((await self.http.get("/metrics")).text)
        samples = [each for family in families for each in family.samples if each.name == name]
        return {" ".join(map(each.labels.get, labels)): each.value for each in samples}


@pytest.fixture
def folders(model, other_model):
    return {"a": model, "b": other_model}


@pytest.fixture
def gateway(folders):
    return Gateway(folders)


@pytest.mark.parametrize("padding", [0, SMALL_BODY_BYTES], ids=["inline", "in another process"])
async def test_a_request_is_read_with_its_models_tokenizer_or_else_the_first(
    gateway, folders, padding
):
    expected = {name: load_tokenizer(folder).encode("the fox") for name, folder in folders.items()}
    assert expected["a"] != expected["b"]
    for name, tokens in (expected | {None: expected["a"]}).items():
        body = json.dumps({"model": name, "prompt": "the fox"}) + " " * padding
        assert (await gateway.http.post("/tokenize", content=body)).json()["tokens"] == tokens


def test_a_job_in_another_process_loads_only_the_tokenizer_that_it_needs(gateway):
    pickled = pickle.dumps(gateway.intake.catalog())
    load_tokenizer.cache_clear()
    assert pickle.loads(pickled).select("b").model_name == "b"
    assert load_tokenizer.cache_info().currsize == 1


async def test_a_full_model_refuses_before_tokenizing_and_leaves_the_other_its_places(
    gateway, monkeypatch
):
    with contextlib.ExitStack() as stack:
        gateway.take_place(stack, "a")
        gateway.take_place(stack, "a")
        assert (await gateway.post("/tokenize", model="b")).status_code == 200
        monkeypatch.setattr(Preprocessor, "prepare", lambda *_: pytest.fail("it was tokenized"))
        assert (await gateway.post("/v1/completions", model="a")).status_code == 429
        assert await gateway.series("pdmesh_answers_active", "model") == {"a": 2, "b": 0}
        errors = await gateway.series("pdmesh_request_errors_total", "model", "code")
        assert errors == {"a overloaded": 1}
    assert gateway.admission.num_answers == 0


async def test_a_model_that_fills_up_while_a_body_is_parsed_still_refuses_it(gateway):
    with contextlib.ExitStack() as stack:
        gateway.take_place(stack, "b").hold_answers(2, 0)
        with pytest.raises(RequestError) as raised, contextlib.ExitStack() as late:
            gateway.take_place(late, "b")
        assert raised.value.code is Code.OVERLOADED
        assert gateway.admission.num_answers == 2


async def test_the_gateway_is_ready_once_all_models_have_started_and_while_any_serves(folders):
    gateway = Gateway(folders, expect_decode=1)
    gateway.join("a-0", "a")
    assert await gateway.readiness() == [503, 200, 503]
    assert gateway.admission.why_not_ready().startswith("b: 0 of 0 prefill and 0 of 1 decode")
    gateway.join("b-0", "b")
    assert await gateway.readiness() == [200, 200, 200]
    gateway.leave("a-0")
    assert await gateway.readiness() == [200, 503, 200]
    gateway.leave("b-0")
    assert await gateway.readiness() == [503, 503, 503]
    assert (await gateway.http.get("/ready?model=c")).status_code == 404


async def test_a_worker_of_no_served_model_is_listed_once_and_named_in_refusals(gateway):
    gateway.join("stray", "bb", pb.WORKER_STATE_STARTING)
    mesh = (await gateway.http.get("/mesh")).json()
    assert [(worker["id"], worker["model"]) for worker in mesh["workers"]] == [("stray", "bb")]
    refusal = await gateway.post("/v1/completions", model="b")
    assert refusal.status_code == 503
    assert "stray serves bb, not b" in refusal.text
    assert await gateway.series("pdmesh_worker_ready", "model") == {"": 0}
    gateway.leave("stray")
    assert [model.router.workers for model in gateway.serving.models] == [{}, {}]


async def test_status_lists_each_worker_under_its_model_with_that_models_state(gateway):
    gateway.join("b-0", "b", pb.WORKER_STATE_STARTING)
    gateway.join("stray", "c", pb.WORKER_STATE_STARTING)
    mesh = (await gateway.http.get("/mesh")).json()
    console = Console(width=200, color_system=None)
    with console.capture() as capture:
        console.print(mesh_view(mesh, None, console.width))
    first_words = [line.split()[0] for line in capture.get().splitlines() if line.strip()]
    order = [word for word in first_words if word in ("a:", "b:", "b-0", "Workers", "stray")]
    assert list(dict.fromkeys(order)) == ["a:", "b:", "b-0", "Workers", "stray"]
    assert "stray is unused: it serves c, and this gateway serves a, b" in capture.get()
    assert "a: not ready, no decode worker is available" in capture.get()


async def test_errors_count_for_their_model_and_no_client_can_add_a_label(gateway):
    await gateway.post("/v1/completions", model="b", prompt=[10**6])
    await gateway.post("/detokenize", model="made-up")
    await gateway.post("/v1/completions", model="made-up")
    await gateway.post("/v1/completions")
    errors = await gateway.series("pdmesh_request_errors_total", "model", "code")
    assert errors == {"b invalid": 1, " invalid": 1, " not_found": 1, "a unavailable": 1}


async def test_a_drain_waits_for_every_models_answers_and_refuses_new_ones(gateway):
    with contextlib.ExitStack() as stack:
        gateway.take_place(stack, "b")
        draining = asyncio.create_task(gateway.admission.drain(timeout_s=60))
        await asyncio.sleep(0)
        assert (await gateway.post("/tokenize", model="a")).status_code == 503
        assert not draining.done()
    await draining


async def test_answers_are_handed_over_from_a_draining_worker_of_any_model(gateway):
    gateway.join("b-0", "b", pb.WORKER_STATE_DRAINING)
    handed_over = asyncio.Event()

    class Stream:
        (worker,) = gateway.serving.dispatch.workers()
        decision = SimpleNamespace(decode_worker=worker)
        hand_over = handed_over.set

    with gateway.admission.tracking(Stream()):
        await until(asyncio.wait_for(handed_over.wait(), 60), gateway.admission.run_handovers(0))


def gateway_settings(*flags):
    return from_flags(GatewaySettings, "gateway", flags, {})


def test_a_listed_model_has_the_gateways_options_unless_it_has_its_own():
    own = {"model-path": "x", "served_model_name": "b", "tool_call_parser": "qwen3_coder"}
    own["json_model_override_args"] = {"rope_theta": 5}
    models = json.dumps(["x", own])
    given = gateway_settings(f"--models={models}", "--tool-call-parser=mistral", "--api-key=k")
    first, second = gateway_settings(*to_flags(given)).for_each_model()
    assert (first.model_name, first.tool_call_parser, first.model_overrides) == ("x", "mistral", {})
    assert (second.model, second.model_name, second.tool_call_parser) == ("x", "b", "qwen3_xml")
    assert second.model_overrides == {"rope_theta": 5}
    listed = gateway_settings("--models=org/a, org/b").for_each_model()
    assert [each.model for each in listed] == ["org/a", "org/b"]


@pytest.mark.parametrize(
    ("models", "reason"),
    [
        ("a,a", "has a twice"),
        ("a,", "model is ''"),
        ("[]", "a JSON list of models"),
        ('{"model": "a"}', "a JSON list of models"),
        ('["a"', "expecting ','"),
        ("[3]", "a name or an object"),
        ('[{"served_model_name": "a"}]', "needs the key `model`"),
        ('[{"model": "a", "port": 1}]', "no port of its own"),
        ('[{"model": "a", "sampling_defaults": "mine"}]', "sampling_defaults is 'mine'"),
    ],
)
def test_a_wrong_list_of_models_is_refused_with_its_cause(models, reason):
    with pytest.raises(StartupError, match=reason):
        gateway_settings(f"--models={models}")
