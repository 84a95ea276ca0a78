"""Released and current processes serve together, as they do during a rolling upgrade.

Fallback is off, so a right answer proves that its KV crossed from prefill to decode.
"""

from dataclasses import dataclass

import pytest

from tests.compat.versions import CURRENT, RELEASED, Probe, Version
from tests.support import pairs, tiny
from tests.support.needs import need_transport
from tests.support.non_finite import NAN_TOKEN, NOT_FINITE, with_nan_embedding
from tests.support.processes import Cluster, streamed_ids

NUM_TOKENS = 24
# The longest prompt is computed, and handed off, in several chunks.
PROMPT_LENGTHS = (23, 64, 300)
CHUNK_TOKENS = 128
# On a busy machine, a missed heartbeat would upset the count of prompts that each worker gets.
HEARTBEAT_TIMEOUT_S = 20


@dataclass(frozen=True)
class Prefill:
    """A prefill worker's settings, and the terms on which a default decode worker pairs with it."""

    transport: str
    terms: str
    settings: dict


DIRECT = {"prefill-direct": Prefill("nixl", "direct", {})}
HETEROGENEOUS = {
    "prefill-hnd": Prefill(
        "grpc",
        "converted, staged, checksummed",
        {"page_size": 64, "kv_layout": "hnd", "kv_checksum": True},
    ),
    "prefill-tp2": Prefill(
        "mooncake_tcp",
        "converted, staged",
        {"page_size": 24, "kv_layout": "vectorized_5d", "tensor_parallel_size": 2},
    ),
}


@dataclass(frozen=True)
class Topology:
    control: Version
    """The version of the gateway and of the bootstrap service."""
    prefill: Version
    decode: Version

    @property
    def prefills(self):
        """Conversion is between workers, so it is tried only where their versions differ."""
        return DIRECT if self.prefill is self.decode else DIRECT | HETEROGENEOUS

    def __str__(self):
        return f"{self.control.name}_gateway-{self.prefill.name}_prefill-{self.decode.name}_decode"


TOPOLOGIES = [
    Topology(control=CURRENT, prefill=RELEASED, decode=CURRENT),
    Topology(control=RELEASED, prefill=CURRENT, decode=RELEASED),
    Topology(control=RELEASED, prefill=CURRENT, decode=CURRENT),
    Topology(control=CURRENT, prefill=RELEASED, decode=RELEASED),
]


class MixedMesh(Cluster):
    def __init__(self, model, topology, probe):
        super().__init__(model)
        self.topology = topology
        self.probe = probe
        self.version_by_pid = {}

    def start(self, role, **settings):
        workers = {"prefill": self.topology.prefill, "decode": self.topology.decode}
        version = workers.get(role, self.topology.control)
        if role in workers:
            settings["attention_backend"] = version.attention_backend
        process = super().start(role, program=version.program, env=self.probe.env, **settings)
        self.version_by_pid[process.popen.pid] = version
        return process


@pytest.fixture(scope="module", params=TOPOLOGIES, ids=str)
def mesh(request, model, tmp_path_factory):
    topology = request.param
    for prefill in topology.prefills.values():
        need_transport(prefill.transport)
    with MixedMesh(model, topology, Probe(tmp_path_factory.mktemp("probe"))) as mesh:
        mesh.bootstrap()
        mesh.worker("decode-0", transport="auto", heartbeat_timeout_s=HEARTBEAT_TIMEOUT_S)
        for name, prefill in topology.prefills.items():
            settings = prefill.settings | {"chunked_prefill_size": CHUNK_TOKENS}
            mesh.worker(name, transport=prefill.transport, **settings)
        mesh.gateway(routing_policy="round_robin", heartbeat_timeout_s=HEARTBEAT_TIMEOUT_S)
        mesh.await_paired("decode-0", *topology.prefills)
        yield mesh


def test_each_process_runs_the_version_that_it_is_said_to(mesh):
    assert set(mesh.version_by_pid.values()) == {RELEASED, CURRENT}
    for pid, version in mesh.version_by_pid.items():
        mesh.probe.assert_runs(pid, version)


def test_workers_pair_with_the_expected_transport_and_terms(mesh):
    pairings = mesh.workers()["decode-0"]["pairings"]
    agreed = {pairing["prefill"]: (pairing["transport"], pairing["terms"]) for pairing in pairings}
    prefills = mesh.topology.prefills
    assert agreed == {name: (each.transport, each.terms) for name, each in prefills.items()}


def test_kv_from_every_prefill_worker_gives_the_reference_tokens(mesh, reference):
    prefills = mesh.topology.prefills
    before = mesh.workers()
    for length in PROMPT_LENGTHS:
        # Round-robin routing gives each prefill worker one prompt of each length.
        for seed in range(len(prefills)):
            prompt = tiny.prompt_of(length, seed)
            assert mesh.tokens(prompt, NUM_TOKENS) == reference.greedy(prompt, NUM_TOKENS)
    mesh.await_idle()

    after = mesh.workers()
    for name in prefills:
        computed = after[name]["prompt_tokens_computed"] - before[name]["prompt_tokens_computed"]
        assert computed == sum(PROMPT_LENGTHS), name
    decode = after["decode-0"]
    assert decode["kv_bytes_received"] > before["decode-0"]["kv_bytes_received"]
    assert decode["prompt_tokens_computed"] == 0
    assert decode["handoffs_failed"] == 0
    assert not any(decode["fallbacks"].values())
    assert mesh.metric("pdmesh_failovers_total") == 0


def test_min_tokens_is_refused_where_only_a_released_worker_could_take_it(mesh):
    response = mesh.request([5, 6], 2, min_tokens=2)
    assert (response.status_code, response.json()["error"]["param"]) == (400, "min_tokens")


def test_the_middle_of_an_answer_travels_on_the_shared_stream(mesh, reference):
    pid = mesh.workers()["decode-0"]["pid"]
    mesh.tokens(tiny.prompt_of(10), 2)  # A gateway's first request opens the shared stream.
    num_earlier = len(mesh.probe.shared_stream_tokens(pid))
    prompt = tiny.prompt_of(41)
    expected = reference.greedy(prompt, NUM_TOKENS)
    assert streamed_ids(mesh.request(prompt, NUM_TOKENS, stream=True)) == expected

    # The first two tokens and the last stay on the request's own call.
    assert mesh.probe.shared_stream_tokens(pid)[num_earlier:] == expected[2:-1]
    assert mesh.metric("pdmesh_failovers_total") == 0


def test_released_peers_do_not_retry_a_prompt_whose_logits_are_nan(model, reference, tmp_path):
    spoiled = with_nan_embedding(model, tmp_path / "model")
    topology = Topology(control=RELEASED, prefill=CURRENT, decode=RELEASED)
    with MixedMesh(spoiled, topology, Probe(tmp_path)) as mesh:
        pairs.start_workers(mesh, {0: {}}, {0: {}})
        assert mesh.request([5, NAN_TOKEN], 2).json()["error"]["message"] == NOT_FINITE
        assert mesh.metric("pdmesh_failovers_total") == 0
        assert mesh.workers()["decode-0"]["handoffs_failed"] == 0
        assert mesh.tokens([5, 6], 2) == reference.greedy([5, 6], 2)
