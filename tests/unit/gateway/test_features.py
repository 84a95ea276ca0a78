"""Requests go through the whole pipeline to scripted decode workers that lack some features."""

import asyncio
import json
from types import SimpleNamespace

import grpc
import pytest
from opentelemetry.trace import INVALID_SPAN
from pdmesh.gateway.admission import Admission
from pdmesh.gateway.openai.requests import ChatBody, CompletionBody
from pdmesh.gateway.pipeline import ServingPipeline
from pdmesh.gateway.rpc.requests import read_request
from pdmesh.gateway.sampling_defaults import OPENAI_DEFAULTS, SamplingDefaults
from pdmesh.gateway.served_model import ServedModel
from pdmesh.gateway.streaming import failover, token_stream
from pdmesh.gateway.telemetry.metrics import Metrics, ModelMetrics
from pdmesh.gateway.telemetry.timelines import Timelines

from pdmesh.config.settings import GatewaySettings
from pdmesh.errors import Code, RequestError
from pdmesh.membership.registry import RemoteWorker
from pdmesh.rpc.credentials import ClusterCredentials
from pdmesh.sampling.features import LAST_KNOWN_FEATURE
from pdmesh.v1 import worker_pb2 as pb
from pdmesh.v1.decode_pb2 import DecodeGenerateResponse, FollowResponse
from pdmesh.v1.inference_pb2 import GenerateRequest
from pdmesh.v1.sampling_pb2 import FINISH_REASON_LENGTH

ALL_FEATURES = pb.Feature.values()[1:]
FUNCTION = {"type": "function", "function": {"name": "f"}}


DEFAULTS = SamplingDefaults(OPENAI_DEFAULTS)


class ScriptedWorker:
    """Stands in for a decode worker's stub. Every token that it sends is `token_id`."""

    def __init__(self, token_id):
        self._token_id = token_id
        self.requests = []

    async def Follow(self, request):
        await asyncio.Event().wait()
        yield FollowResponse()

    def Generate(self, request, metadata):
        self.requests.append(request)
        num_left = request.max_tokens - len(request.answer_token_ids)
        replies = [DecodeGenerateResponse(token={"id": self._token_id}) for _ in range(num_left)]
        replies[-1].finish_reason = FINISH_REASON_LENGTH

        async def read():
            if not replies:
                raise asyncio.CancelledError
            return replies.pop(0) if self._token_id else grpc.aio.EOF

        def cancel():
            replies.clear()
            return True

        return SimpleNamespace(read=read, cancel=cancel)

    def die(self):
        self._token_id = None


class Mesh:
    """Its workers are numbered from 1, and each answers with its own number."""

    def __init__(self, folder):
        settings = GatewaySettings(model="m")
        model = ServedModel(settings, folder)
        self.model = model
        self.router = model.router
        self.admission = Admission([self.router])
        timelines = Timelines(ModelMetrics(Metrics(), "m"))
        self.pipeline = ServingPipeline(settings, model, self.admission, timelines)

    def join(self, missing_features=(), load=0, context_length=999, is_released=False):
        number = len(self.router.workers) + 1
        info = {
            "id": f"d{number}",
            "incarnation": f"d{number}",
            "address": "127.0.0.1:1",
            "role": pb.ROLE_DECODE,
            "served_model_name": "m",
            "context_length": context_length,
            "max_running_requests": 99,
            "engine": "vllm",
            "missing_features": missing_features,
            "last_known_feature": None if is_released else LAST_KNOWN_FEATURE,
        }
        status = {"state": pb.WORKER_STATE_READY, "replicas": [{"requests_active": load}]}
        remote = RemoteWorker(pb.WorkerRecord(info=info, status=status), ClusterCredentials())
        remote.channel = ScriptedWorker(number)
        remote.is_reachable = True
        self.router.on_worker(info["id"], remote)
        return remote

    async def outputs(self, request):
        admission = self.admission
        with admission.reserving(request.tenant) as reservation, admission.admitted(reservation):
            prepared = self.model.preprocessor().prepare(request)
            async for output in self.pipeline.generate(prepared, reservation, INVALID_SPAN, None):
                yield output

    async def answer(self, request):
        return [output.token.id async for output in self.outputs(request)]

    async def refusal(self, request):
        with pytest.raises(RequestError) as raised:
            await self.answer(request)
        return raised.value


@pytest.fixture
def scripted(monkeypatch, model):
    monkeypatch.setattr(failover, "DecodeStub", lambda worker: worker)
    monkeypatch.setattr(token_stream, "DecodeStub", lambda worker: worker)
    return Mesh(model)


def completion(**fields):
    body = {"prompt": [5, 6], "max_tokens": 2} | fields
    return CompletionBody.parse(json.dumps(body).encode()).to_request(DEFAULTS)


def chat(**fields):
    body = {"messages": [{"role": "user", "content": "hello"}]} | fields
    return ChatBody.parse(json.dumps(body).encode()).to_request(DEFAULTS)


def over_grpc(**fields):
    return read_request(GenerateRequest(token_ids=[5, 6], max_tokens=2, **fields), "", DEFAULTS)


@pytest.mark.parametrize(
    ("parameter", "request_"),
    [
        ("seed", completion(seed=0)),
        ("seed", over_grpc(seed=0)),
        ("presence_penalty", completion(presence_penalty=1)),
        ("frequency_penalty", completion(frequency_penalty=1)),
        ("logit_bias", completion(logit_bias={"5": 1})),
        ("min_p", completion(min_p=0.1, n=2)),
        ("logprobs", completion(logprobs=0)),
        ("response_format", completion(response_format={"type": "json_object"})),
        ("json_schema", over_grpc(json_schema="{}")),
        ("tools", chat(tools=[FUNCTION], tool_choice="required")),
    ],
)
async def test_a_parameter_that_no_worker_supports_is_refused_by_name(
    scripted, parameter, request_
):
    scripted.join(ALL_FEATURES)
    error = await scripted.refusal(request_)
    assert (error.code, error.field) == (Code.INVALID, parameter)
    assert str(error) == f"{parameter}: no decode worker of this mesh supports it (engine: vllm)"


@pytest.mark.parametrize("request_", [completion(), over_grpc(), completion(seed=1, temperature=0)])
async def test_a_request_without_a_seed_that_matters_needs_no_feature(scripted, request_):
    scripted.join(ALL_FEATURES)
    assert await scripted.answer(request_) == [1, 1]


async def test_parameters_that_no_one_worker_supports_together_are_all_named(scripted):
    scripted.join([pb.FEATURE_SEED])
    scripted.join([pb.FEATURE_MIN_P])
    assert await scripted.answer(completion(seed=1, logit_bias={"5": 1})) == [2, 2]
    error = await scripted.refusal(completion(seed=1, min_p=0.1, logit_bias={"5": 1}))
    assert error.field == "seed"
    assert "supports it together with min_p (" in str(error)


async def test_a_request_is_held_to_the_context_of_the_workers_that_have_its_features(scripted):
    scripted.join([pb.FEATURE_SEED])
    scripted.join(context_length=10)
    error = await scripted.refusal(completion(seed=1, max_tokens=20))
    assert error.field == "max_tokens"
    assert "support seed). This model's maximum context length is 10 tokens" in str(error)


async def test_min_tokens_never_goes_to_a_worker_that_is_too_old_to_know_it(scripted):
    scripted.join(is_released=True)
    assert (await scripted.refusal(completion(min_tokens=1))).field == "min_tokens"
    scripted.join(load=50)
    assert await scripted.answer(completion(min_tokens=1)) == [2, 2]
    assert await scripted.answer(completion(min_tokens=0)) == [1, 1]


async def test_a_failover_passes_over_a_worker_that_lacks_a_feature(scripted):
    first = scripted.join()
    scripted.join([pb.FEATURE_SEED])
    scripted.join(load=50)
    outputs = scripted.outputs(completion(seed=1, max_tokens=3))
    assert (await anext(outputs)).token.id == 1
    first.channel.die()
    assert [output.token.id async for output in outputs] == [3, 3]


async def test_an_answer_leaves_a_draining_worker_only_for_one_that_has_its_features(scripted):
    first = scripted.join()
    scripted.join([pb.FEATURE_SEED])
    outputs = scripted.outputs(completion(seed=1, max_tokens=3))
    assert (await anext(outputs)).token.id == 1
    first.record.status.state = pb.WORKER_STATE_DRAINING
    scripted.router.on_worker("d1", first)
    (stream,) = scripted.admission._streams
    assert not stream.hand_over()
    assert (await anext(outputs)).token.id == 1
    scripted.join(load=50)
    assert stream.hand_over()
    assert [output.token.id async for output in outputs] == [3]


async def test_a_requests_priority_and_tenant_reach_the_decode_worker(scripted):
    worker = scripted.join().channel
    await scripted.answer(
        CompletionBody.parse(b'{"prompt": "a", "priority": -3}').to_request(DEFAULTS)
    )
    await scripted.answer(
        read_request(GenerateRequest(prompt="a", max_tokens=1, priority=7), "1", DEFAULTS)
    )
    assert [(sent.priority, sent.tenant) for sent in worker.requests] == [(-3, ""), (7, "1")]


def test_a_priority_that_does_not_fit_in_64_bits_is_refused_by_name():
    with pytest.raises(RequestError, match="priority: must fit"):
        CompletionBody.parse(b'{"prompt": "a", "priority": %d}' % 2**63).to_request(DEFAULTS)
