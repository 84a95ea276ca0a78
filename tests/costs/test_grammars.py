"""Costly schemas are refused cheaply, or delay only their own answers, however they arrive."""

import itertools
import json
import os
import random
from concurrent.futures import ThreadPoolExecutor

import grpc
import psutil
import pytest

from pdmesh import client as sdk
from pdmesh.v1.decode_pb2 import DecodeGenerateRequest
from pdmesh.v1.decode_pb2_grpc import DecodeStub
from tests.costs.random_schemas import KINDS, random_schema
from tests.support import costly_grammars as costly
from tests.support.costs import MAX_REFUSAL_CPU_S, MB
from tests.support.processes import eventually

FUZZ_ROUNDS = int(os.environ.get("FUZZ_ROUNDS", len(KINDS)))
FUZZ_SEED = os.environ.get("FUZZ_SEED", "0")
FUZZ_TOKENS = 6
MAX_ANSWER_CPU_S = 3 * MAX_REFUSAL_CPU_S + FUZZ_TOKENS
"""Each of three services compiles the schema, and a mask may take a second."""
MAX_HELPER_BYTES = 256 * MB
COUNTS = itertools.count(10000)
FIELDS = {
    ("http", False): "response_format",
    ("http", True): "tools",
    ("grpc", False): "json_schema",
    ("grpc", True): "tools",
}
every_way = pytest.mark.parametrize(("api", "as_tool"), FIELDS)


@pytest.fixture(scope="module", autouse=True)
def _memory_comes_back(mesh):
    """The mesh must end this module as large as ordinary schemas have made it."""
    assert send(mesh, costly.ORDINARY_SCHEMA, "grpc", as_tool=True, n=48) is None
    # A large body starts the gateway's processes for those.
    assert send(mesh, costly.ORDINARY_SCHEMA | {"description": "word " * 20000}) is None
    num_bytes = sum(process.memory_info().rss for process in lasting_processes(mesh))
    yield
    mesh.meter.await_memory_back(num_bytes)


def helpers(mesh):
    services = mesh.meter.processes()[0].children()
    children = [child for service in services for child in service.children()]
    servers = [child for child in children if costly.GRAMMAR_HELPER in child.cmdline()]
    return [helper for server in servers for helper in server.children()]


def lasting_processes(mesh):
    return set(mesh.meter.processes()) - set(helpers(mesh))


def own_cpu_s(mesh):
    """Returns the CPU time of the services themselves, without their helpers."""
    return sum(sum(service.cpu_times()[:2]) for service in mesh.meter.processes()[0].children())


def send(mesh, schema, api="http", as_tool=False, n=1, max_tokens=24):
    """Returns the field and the message of a refusal, or None if every choice is answered."""
    if api == "http":
        body = costly.chat_body(schema, as_tool, n=n, max_tokens=max_tokens)
        response = mesh.post(costly.CHAT_PATH, **body)
        if response.status_code == 400:
            return response.json()["error"]["param"], response.json()["error"]["message"]
        assert len(response.json()["choices"]) == n
        return None
    tools = {"tools": [{"name": "f", "parameters": costly.as_arguments(schema)}]}
    options = tools | {"tool_choice": "required"} if as_tool else {"json_schema": schema}
    with sdk.Client(mesh.get("/mesh").json()["grpc"]) as client:
        try:
            answers = client.generate_all([costly.MESSAGES], n=n, max_tokens=max_tokens, **options)
        except sdk.InvalidRequestError as error:
            return error.field, str(error)
    assert len(answers) == n
    return None


@every_way
@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        (costly.ref_chain_schema, "it nests too deeply"),
        (lambda: costly.nested_repeat_schema(next(COUNTS)), "it needs more than"),
    ],
    ids=["ref_chain", "nested_repeat"],
)
def test_a_schema_past_a_limit_is_refused_cheaply_by_its_field_and_not_kept(
    mesh, api, as_tool, schema, reason
):
    bytes_before = mesh.meter.memory_bytes()
    with mesh.meter.measuring() as cost:
        field, message = send(mesh, schema(), api, as_tool)
        mesh.meter.await_memory_back(bytes_before, timeout_s=5)
    assert field == FIELDS[api, as_tool]
    assert message.startswith(f"{field}: the schema can't be enforced: {reason}")
    assert cost.cpu_s < MAX_REFUSAL_CPU_S


@pytest.mark.parametrize(("api", "as_tool"), [("http", False), ("grpc", True)])
def test_a_schema_that_passes_a_limit_mid_answer_is_refused_by_its_field(mesh, api, as_tool):
    schema = costly.late_nested_repeat_schema(next(COUNTS))
    with mesh.meter.measuring() as cost:
        field, message = send(mesh, schema, api, as_tool)
    assert field == FIELDS[api, as_tool]
    assert message.startswith(f"{field}: the schema can't be enforced: ")
    assert cost.cpu_s < MAX_REFUSAL_CPU_S


@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        (costly.ref_chain_schema(), "it nests too deeply"),
        (costly.nested_repeat_schema(), "it needs more than"),
        (KINDS["all_of_patterns"](6000), "it needs more than 128 MiB of memory"),
    ],
    ids=["ref_chain", "nested_repeat", "all_of_patterns"],
)
def test_a_worker_survives_a_grammar_that_no_gateway_has_checked(mesh, schema, reason):
    request = DecodeGenerateRequest(
        token_ids=[5], max_tokens=2, sampling={"grammar": f"start: %json {json.dumps(schema)}"}
    )
    channel = mesh.credentials.blocking_channel(mesh.workers()["decode-0"]["address"])
    with channel, pytest.raises(grpc.RpcError, match=reason):
        list(DecodeStub(channel).Generate(request))
    assert send(mesh, costly.ORDINARY_SCHEMA) is None


@every_way
def test_slow_masks_for_many_choices_are_computed_outside_the_workers_steps(mesh, api, as_tool):
    schema = costly.long_repeat_schema(90000 + next(COUNTS))
    before_s = own_cpu_s(mesh)
    with mesh.meter.measuring() as cost:
        assert send(mesh, schema, api, as_tool, n=48, max_tokens=6) is None
    # One after another in the steps, these masks take 10 s.
    assert own_cpu_s(mesh) - before_s < 5
    assert cost.cpu_s < 8


def test_an_ordinary_schema_is_answered_before_the_costly_ones_ahead_of_it(mesh):
    schemas = [costly.nested_repeat_schema(next(COUNTS)) for _ in range(4)]
    with ThreadPoolExecutor(len(schemas)) as pool:
        refusals = [pool.submit(send, mesh, schema) for schema in schemas]
        eventually(lambda: any(each.status() == psutil.STATUS_STOPPED for each in helpers(mesh)))
        assert send(mesh, {"enum": ["never", "seen", "before"]}, max_tokens=2) is None
        assert not all(refusal.done() for refusal in refusals)
    assert all(refusal.result() for refusal in refusals)


@pytest.mark.parametrize(
    ("build", "size"), [(costly.ref_chain_schema, 100), (costly.long_repeat_schema, 9000)]
)
def test_ten_times_the_size_costs_at_most_about_ten_times_as_much(mesh, build, size):
    costs = []
    for factor in (1, 10):
        with mesh.meter.measuring() as cost:
            assert send(mesh, build(size * factor), max_tokens=6) is None
        costs.append(cost.cpu_s)
    assert costs[1] < 15 * max(costs[0], 0.05)


@pytest.mark.parametrize(
    "constraint",
    [
        {"choice": [""] * 2**20},
        {"regex": "(" * 100000 + ")" * 100000},
        {"grammar": "root ::= " + "." * 250000},
        {
            "grammar": 'root ::= a0\na14000 ::= "b"\n'
            + "".join(f"a{i} ::= a{i + 1}?\n" for i in range(14000))
        },
        {"grammar": "start: " + "(" * 100000 + '"a"' + ")" * 100000},
    ],
    ids=["choices", "groups", "dots", "chain", "nesting"],
)
def test_choices_a_regex_or_a_grammar_past_a_limit_is_refused_cheaply(mesh, constraint):
    with mesh.meter.measuring() as cost:
        response = mesh.post(
            costly.CHAT_PATH, messages=costly.MESSAGES, max_tokens=6, structured_outputs=constraint
        )
    assert response.json()["error"]["param"] == "structured_outputs"
    assert cost.cpu_s < MAX_REFUSAL_CPU_S


def test_a_schema_with_thousands_of_properties_is_still_enforced(mesh):
    assert send(mesh, KINDS["required"](3000)) is None


def test_forced_text_that_cannot_be_enforced_is_refused_before_any_worker_compiles_it(mesh):
    """Its first mask is valid, and only the second shows the error."""
    with mesh.meter.measuring() as cost:
        assert send(mesh, KINDS["nested_repeat"](144166))
    assert cost.cpu_s < MAX_REFUSAL_CPU_S


@pytest.mark.timeout(180 + 10 * FUZZ_ROUNDS)
def test_fuzzed_schemas_near_each_limit_are_answered_or_refused_within_bounds(mesh):
    """FUZZ_ROUNDS lengthens the run, and FUZZ_SEED varies it."""
    rng = random.Random(FUZZ_SEED)
    kinds = rng.sample(list(KINDS), len(KINDS))
    for kind in itertools.islice(itertools.cycle(kinds), FUZZ_ROUNDS):
        size, schema = random_schema(rng, kind)
        api = rng.choice(["http", "grpc"])
        with mesh.meter.measuring() as cost:
            refusal = send(mesh, schema, api, max_tokens=FUZZ_TOKENS)
        case = f"{kind}({size}) over {api}: {cost}, {refusal}"
        print(case)
        assert cost.peak_bytes < 3 * MAX_HELPER_BYTES, case
        assert cost.cpu_s < (MAX_REFUSAL_CPU_S if refusal else MAX_ANSWER_CPU_S), case
        assert not refusal or refusal[0] == FIELDS[api, False], case
    assert send(mesh, costly.ORDINARY_SCHEMA) is None
