"""A file has one warning for each cause."""

TEXT = """\
version: 1
model: m
prefill:
  transport: nixl
  watchdog_timeout: 9999
  hold_timeout_s: 8888
  environment: {MC_A: 1}
decode:
  transport: nixl
  watchdog_timeout: 9999
  environment: {MC_A: 1}
overrides:
  as-is:
  longer: {decode: {watchdog_timeout: 99999}}
"""
BENCHMARK = "version: 1\ndecode: {}\nbenchmark: {concurrency: 128}\n"


def test_a_cause_in_several_keys_roles_and_variants_is_one_warning_that_names_them_all(read):
    assert [warning.describe("f") for warning in read(TEXT).findings.warnings] == [
        "f:5: warning: these timeouts would leave a failure unseen for as long: "
        "watchdog_timeout_s of 9999 s, hold_timeout_s of 8888 s, watchdog_timeout_s of 99999 s "
        "(also on lines 6, 10, 14); for each, leave it at its default [long-timeout]",
        "f:7: warning: MC_A is Mooncake's, and the transport is NIXL (also on line 11); "
        "remove it [mooncake-variable]",
    ]


def test_warnings_of_one_rule_with_different_causes_stay_apart(read):
    unused = "prefill.heartbeat_s=2", "prefill.heartbeat_timeout_s=2", "decode.engine_args=--seed"
    warnings = read(BENCHMARK, *unused).findings.warnings
    assert sorted(warning.message.rpartition(": ")[2] for warning in warnings) == [
        "pdmesh's own engine takes no flags",
        "prefill.heartbeat_s, prefill.heartbeat_timeout_s",
    ]


def test_a_worker_that_makes_no_checkpoints_is_not_said_to_waste_them(read):
    settings = "decode.mamba_track_interval=16", "decode.prefix_cache=false"
    assert [each.rule for each in read(BENCHMARK, *settings).findings.warnings] == ["no-effect"]


def test_a_name_is_right_if_some_variant_runs_it_or_its_label_corrects_it(read):
    named = BENCHMARK + "name: tp4-conc128\n"
    assert not read(named + "sweep: {benchmark.concurrency: [64, 128]}").findings.found
    assert not read(named + "overrides: {conc64: {benchmark: {concurrency: 64}}}").findings.found
    (warning,) = read(named + "sweep: {benchmark.concurrency: [32, 64]}").findings.found
    assert warning.message == "its name says a concurrency of 128, and it runs 32, 64"


def test_an_evaluation_of_a_deployment_that_is_named_for_its_load_is_no_mistake(read):
    assert not read("version: 1\nname: cc4096\ndecode: {}\nevaluation: {task: gpqa}").findings.found
