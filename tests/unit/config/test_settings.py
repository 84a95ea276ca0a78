"""Settings: how they are given, documented, and turned into a plan."""

import re
from pathlib import Path

import pytest

from pdmesh.config import reference
from pdmesh.config.names import spellings
from pdmesh.config.settings import ROLES, DecodeSettings, flag
from pdmesh.config.sources import from_flags, to_flags
from pdmesh.config.topics import topic_of
from pdmesh.errors import StartupError
from pdmesh.launch.plan import UpOptions, make_plan
from pdmesh.rpc.addresses import advertised_host, check_reachable
from pdmesh.runtime.cores import CoreShare, Machine, divide_cores
from pdmesh.telemetry.tracing import exporter_names

DOCS = Path(__file__).parents[3] / "docs"
EIGHT_CORES = Machine(tuple((core, core + 8) for core in range(8)))
ELSEWHERE = "192.0.2.1:8998"  # Reserved for documentation. Nothing is sent to it.


def parse(*argv, **environ):
    return from_flags(DecodeSettings, "decode", argv, environ)


def plan(*overrides, environ=None, **options):
    return make_plan(UpOptions(**options, overrides=overrides), EIGHT_CORES, environ or {})


def test_a_flag_wins_over_a_variable_and_sglang_names_work():
    assert parse(PDMESH_PAGE_SIZE="8").page_size == 8
    assert parse("--page-size", "32", PDMESH_PAGE_SIZE="8").page_size == 32
    assert parse("--model-path", "m").model == parse(PDMESH_MODEL_PATH="m").model == "m"


def test_settings_survive_the_trip_to_a_child_process():
    settings = parse("--revision=-a b", "--cpus=0-2,5", "--transfer-timeout-s=0.5", "--kv-checksum")
    assert settings.kv_checksum
    assert parse(*to_flags(settings)) == settings


@pytest.mark.parametrize(
    ("argv", "environ", "message"),
    [
        (["--page-size=0"], {}, "--page-size is '0': input should be greater than 0"),
        ([], {"PDMESH_PAGE_SIZE": "big"}, "PDMESH_PAGE_SIZE is 'big'"),
        (["--kv-layout=x"], {}, "'nhd', 'hnd' or 'vectorized_5d'"),
        (["--bootstrap=host"], {}, "--bootstrap is 'host': expected HOST:PORT"),
        (["--transport-ports=9-2"], {}, "expected FIRST-LAST"),
        (["--tp-size=4", "--dp-size=3", "--enable-dp-attention"], {}, "3 must then divide"),
        (["--decode-attention-backend=fa3"], {}, "'torch', 'native' or 'triton'"),
        (["--overlap-scheduling=true", "--speculative-algorithm=ngram"], {}, "a step depends on"),
        (["--activation-dtype=int8"], {}, "it needs --weight-dtype int8 or int4"),
        (
            ["--weight-dtype=int4", "--activation-dtype=int8", "--attention-backend=torch"],
            {},
            "--activation-dtype int8 needs the native kernels",
        ),
        (["--cpus=3-1"], {}, "a list of CPUs"),
        (["--pagesize=4"], {}, r"unknown flag --pagesize; did you mean --page-size\?"),
    ],
)
def test_a_bad_value_is_named_with_its_source(argv, environ, message):
    with pytest.raises(StartupError, match=message):
        parse(*argv, **environ)


def test_the_settings_page_is_up_to_date():
    assert (DOCS / "settings.md").read_text() == reference.render(), "run `make docs`"


@pytest.mark.parametrize("role", ROLES)
def test_every_setting_has_a_topic_and_a_description(role):
    for name, field in ROLES[role].model_fields.items():
        assert topic_of(field), name
        assert field.description.endswith("."), name


def test_help_lists_flags_under_their_topics(capsys):
    with pytest.raises(SystemExit):
        parse("--help")
    _, parallelism = capsys.readouterr().out.split("\nParallelism:\n")
    assert parallelism.split()[0] == "--tensor-parallel-size"


def test_every_pdmesh_flag_in_the_table_of_other_servers_flags_exists():
    """The pdmesh column is the third. A cell starts with the roles that take its flags."""
    targets = {role: [role] for role in ROLES}
    targets |= {"workers": ["prefill", "decode"], "all": ["gateway", "prefill", "decode"]}
    checked = 0
    for line in (DOCS / "flags.md").read_text().splitlines():
        cells = line.split("|")[1:-1]
        if len(cells) != 4 or "`--" not in cells[2]:
            continue
        for role in targets[cells[2].partition(":")[0].strip()]:
            known = {flag(each) for name in ROLES[role].model_fields for each in spellings(name)}
            flags = set(re.findall(r"`(--[a-z0-9-]+)", cells[2]))
            assert flags <= known, line
        checked += 1
    assert checked > 30


def test_a_role_wins_over_workers_in_either_order():
    prefill, decode = plan(
        "decode.page-size=8", "workers.page_size=32", "workers.hold_timeout_s=5"
    ).workers
    assert (prefill.page_size, decode.page_size, prefill.hold_timeout_s) == (32, 8, 5)


def test_every_process_of_a_mesh_has_one_served_name():
    named = plan("workers.served_model_name=x", "workers.model=m")
    assert {(s.model, s.model_name) for s in [named.gateway, *named.workers]} == {("m", "x")}
    mixed = plan("decode.model=other", model="m")
    assert [(s.model, s.model_name) for s in mixed.workers] == [("m", "m"), ("other", "m")]


def test_the_port_variable_is_for_the_gateway_alone():
    made = plan(environ={"PDMESH_PORT": "9000"})
    assert [s.port for s in [made.gateway, made.bootstrap, *made.workers]] == [9000, 0, 0, 0]


@pytest.mark.parametrize(
    ("override", "options", "message"),
    [
        ("page_size", {}, "expected KEY=VALUE"),
        ("router.port=4", {}, "ROLE must be one of"),
        ("decode.page_sise=4", {}, "did you mean page_size"),
        ("gateway.local_prefill=never", {"prefill": 0}, "could serve nothing"),
        ("decode.transport=fake", {}, "add --prefill 0"),
        ("decode.port=9000", {"decode": 2}, "more than one worker"),
        ("decode.bootstrap=a:1", {}, "starts its own"),
    ],
)
def test_up_refuses_what_cannot_work(override, options, message):
    with pytest.raises(StartupError, match=message):
        plan(override, **options)


@pytest.mark.parametrize("num_workers", range(1, 9))
def test_workers_share_the_cores_without_overlap(num_workers):
    shares = divide_cores(EIGHT_CORES, [1] * num_workers)
    assert sum(share.num_threads for share in shares) == 8
    assert sorted(int(cpu) for s in shares for cpu in s.cpus.split(",")) == list(range(16))


def test_threads_stay_within_a_quota_and_at_one_when_cores_are_short():
    assert divide_cores(Machine(EIGHT_CORES.cores, quota=4), [1, 1]) == [CoreShare(2, None)] * 2
    assert divide_cores(EIGHT_CORES, [8, 1]) == [CoreShare(8, None), CoreShare(1, None)]


def test_up_shares_cores_in_proportion_to_ranks():
    workers = plan("prefill.tp_size=3").workers
    assert [worker.num_threads for worker in workers] == [6, 2]


@pytest.mark.parametrize(
    "hosts",
    [{}, {"host": "0.0.0.0", "advertise_host": "0.0.0.0"}, {"advertise_host": "192.0.2.2"}],
)
def test_an_address_that_another_host_could_not_dial_is_refused(hosts):
    settings = DecodeSettings(bootstrap=ELSEWHERE, **hosts)
    with pytest.raises(StartupError, match="set --host"):
        check_reachable(advertised_host(settings), settings)


def test_a_wildcard_advertises_the_address_that_faces_the_bootstrap():
    assert advertised_host(DecodeSettings(host="0.0.0.0")) == "127.0.0.1"


@pytest.mark.parametrize(
    ("environ", "names"),
    [
        ({}, []),
        ({"OTEL_EXPORTER_OTLP_ENDPOINT": "x"}, ["otlp_proto_grpc"]),
        ({"OTEL_EXPORTER_OTLP_ENDPOINT": "x", "OTEL_TRACES_EXPORTER": "none"}, []),
        (
            {
                "OTEL_TRACES_EXPORTER": "console,otlp",
                "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf",
            },
            ["console", "otlp_proto_http"],
        ),
    ],
)
def test_the_standard_variables_choose_the_exporters(environ, names):
    assert exporter_names(environ) == names
