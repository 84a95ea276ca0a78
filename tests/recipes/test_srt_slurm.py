"""srt-slurm's recipes load as they are."""

import copy

import pytest

from pdmesh.recipes import variants
from pdmesh.recipes.load import RecipeOptions, load
from pdmesh.recipes.tree import parse
from tests.support.shared import shared_data

SIDE = {"served-model-name": "org/model", "tp-size": 4, "trust-remote-code": True}
RECIPE = {
    "name": "example",
    "model": {"path": "alias", "container": "image:1.0", "precision": "fp8"},
    "resources": {
        "gpus_per_node": 8,
        "prefill_nodes": 1,
        "decode_nodes": 0,
        "prefill_workers": 1,
        "decode_workers": 1,
    },
    "backend": {
        "prefill_environment": {
            "SGLANG_DISAGG_STAGING_BUFFER": "1",
            "SGLANG_DISAGG_STAGING_BUFFER_SIZE_MB": "32",
            "MC_FORCE_MNNVL": "1",
        },
        "decode_environment": {
            "SGLANG_DISAGG_STAGING_BUFFER": "1",
            "SGLANG_DISAGGREGATION_HEARTBEAT_MAX_FAILURE": "2",
            "UCX_TLS": "rc",
        },
        "sglang_config": {
            "prefill": SIDE
            | {
                "dp-size": 4,
                "enable-dp-attention": True,
                "quantization": "fp8",
                "disable-radix-cache": True,
            },
            "decode": SIDE
            | {
                "speculative-algorithm": "EAGLE",
                "attention-backend": "fa3",
                "stream-interval": 50,
                "disable-cuda-graph": True,
                "disable-overlap-schedule": True,
                "enable-multimodal": True,
            },
        },
    },
    "benchmark": {
        "type": "sa-bench",
        "isl": 100,
        "osl": 10,
        "concurrencies": "1x2",
        "req_rate": "inf",
    },
}


def with_options(role, **options):
    recipe = copy.deepcopy(RECIPE)
    recipe["backend"]["sglang_config"][role] |= options
    return recipe


def test_keys_aliases_and_variables_become_settings(read):
    loaded = read(RECIPE)
    assert not loaded.findings.found
    recipe = loaded.recipes[""]
    prefill, decode = (group.settings for group in recipe.groups)
    assert (prefill.num_ranks, prefill.ranks_per_replica, prefill.prefix_cache) == (4, 1, False)
    assert (prefill.kv_staging, prefill.staging_buffer_mb, prefill.transport) == (
        "always",
        32,
        "mooncake",
    )
    assert (decode.speculative_algorithm, decode.heartbeat_timeout_s) == ("nextn", 10)
    assert decode.cuda_graphs is decode.overlap_scheduling is False
    assert [group.environment for group in recipe.groups] == [{}, {"UCX_TLS": "rc"}]
    assert (recipe.gateway.model, recipe.gateway.stream_interval) == ("org/model", 50)
    assert (recipe.benchmark.input_len, recipe.benchmark.concurrency) == (100, [1, 2])
    assert read(RECIPE, model="small").recipes[""].groups[1].settings.model == "small"


@pytest.mark.parametrize("options", [{"tp": 2, "tp-size": 4}, {"tp-size": 4, "tp": 2}])
def test_a_weak_alias_beside_another_spelling_is_passed_over_with_a_warning(read, options):
    recipe = copy.deepcopy(RECIPE)
    recipe["backend"]["sglang_config"]["decode"] = options
    loaded = read(recipe)
    assert [each.rule for each in loaded.findings.found] == ["unsupported-key"]
    assert loaded.recipes[""].groups[1].settings.tensor_parallel_size == 4


@pytest.mark.parametrize(
    ("role", "options", "expected"),
    [
        ("decode", {"never-heard-of": 1}, {("warning", "unsupported-key")}),
        ("decode", {"speculative-draft-model-path": "other"}, {("warning", "unsupported-key")}),
        ("decode", {"speculative-eagle-topk": 4}, {("warning", "unsupported-key")}),
        ("decode", {"enable-hisparse": True}, {("error", "missing-feature")}),
        ("prefill", {"pp-size": 2}, {("error", "missing-feature")}),
        ("prefill", {"pipeline-parallel": 2}, {("error", "missing-feature")}),
        ("prefill", {"speculative-algorithm": "EAGLE", "speculative-num-steps": 2}, set()),
        ("decode", {"served-model-name": "org/other"}, {("error", "different-models")}),
        ("decode", {"model-path": "/other"}, {("error", "different-models")}),
        ("decode", {"json-model-override-args": '{"a": 1}'}, set()),
        ("decode", {"tp-size": 8}, {("error", "parallel-sizes")}),
        ("prefill", {"disaggregation-transfer-backend": "fake"}, {("error", "fake-prefill")}),
        (
            "prefill",
            {"disaggregation-transfer-backend": "nixl"},
            {("error", "transports"), ("warning", "mooncake-variable")},
        ),
    ],
)
def test_mistakes_in_an_srt_slurm_recipe_are_found_at_their_own_lines(
    read, role, options, expected
):
    found = read(with_options(role, **options)).findings.found
    assert {(finding.severity, finding.rule) for finding in found} == expected
    assert all(finding.line > 1 for finding in found)


def decode_with(read, options):
    recipe = copy.deepcopy(RECIPE)
    recipe["backend"]["sglang_config"]["decode"] = options
    loaded = read(recipe)
    return loaded.recipes[""].groups[1].settings, loaded.findings


@pytest.mark.parametrize(
    ("short", "whole"),
    [
        (
            {"speculative-algo": "EAGLE", "speculative_num_st": 2},
            {"speculative-algorithm": "EAGLE", "speculative-num-steps": 2},
        ),
        ({"tensor-parallel": 2, "mem-frac": 0.5}, {"tp-size": 2, "mem-fraction-static": 0.5}),
        ({"context-len": 512, "watchdog": 60}, {"context-length": 512, "watchdog-timeout": 60}),
        ({"disable-radix": True, "attention-back": "fa3"}, {"disable-radix-cache": True}),
        ({"tensor-parallel": 2, "tp-size": 2}, {"tp-size": 2}),
    ],
    ids=str,
)
def test_a_unique_prefix_means_what_the_whole_option_does(read, short, whole):
    settings, findings = decode_with(read, short)
    assert not findings.found
    assert settings == decode_with(read, whole)[0] != decode_with(read, {})[0]
    reported = {
        report.key.removeprefix("backend.sglang_config.decode.") for report in findings.keys
    }
    assert reported >= short.keys()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"speculative-a": "EAGLE"}, "speculative-a may be speculative-accept-threshold-acc or "),
        ({"page": 32, "page-size": 16}, "page-size overrides page"),
        (
            {"max-num-batched-tokens": 1, "chunked-prefill-size": 9},
            "chunked-prefill-size overrides",
        ),
        ({"speculative-algo": "EAGLE", "speculative-draft-model": "x"}, "these are not supported"),
    ],
    ids=str,
)
def test_a_prefix_that_is_ambiguous_or_overridden_is_left_out_with_a_warning(
    read, options, message
):
    settings, findings = decode_with(read, options)
    (warning,) = findings.warnings
    assert warning.message.startswith(message)
    assert (settings.speculative_algorithm, settings.page_size) == ("none", 16)


def test_a_whole_name_is_not_taken_for_a_prefix_of_another(read):
    settings, findings = decode_with(read, {"log-level": "debug", "quantization": "fp8"})
    assert (settings.log_level, findings.warnings) == ("debug", [])


def with_model(served, **model):
    recipe = copy.deepcopy(RECIPE)
    recipe["model"] |= model
    for options in recipe["backend"]["sglang_config"].values():
        options["served-model-name"] = served
    return recipe


@pytest.mark.parametrize(
    ("precision", "path", "served", "said"),
    [
        ("fp4", "dsr1", "deepseek-ai/DeepSeek-R1", "which is fp8"),
        ("NVFP4", "qwen", "org/model-FP8", "which is fp8"),
        ("bf16", "qwen", "org/model-FP8", "which is fp8"),
        ("fp4", "alias", "org/model", "whose name doesn't say so"),
        ("fp8", "model-fp8", "org/model", "whose name doesn't say so"),
        ("fp8", "alias", "org/model", None),
        ("fp8", "dsr1-fp8", "deepseek-ai/DeepSeek-R1", None),
        ("fp4", "alias", "org/model-NVFP4", None),
        ("mxfp4", "alias", "openai/gpt-oss-120b", None),
        ("bf16", "alias", "org/model", None),
        ("fp4", "/models/own", "deepseek-ai/DeepSeek-R1", None),
    ],
)
def test_a_checkpoint_of_another_precision_in_an_aliass_place_is_warned_of(
    read, precision, path, served, said
):
    warnings = read(with_model(served, precision=precision, path=path)).findings.warnings
    found = [(each.rule, each.line, each.message.rpartition(", ")[2]) for each in warnings]
    assert found == ([("precision", 5, said)] if said else [])


def test_naming_the_checkpoint_ends_the_warning_about_its_precision(read):
    recipe = with_model("org/model-FP8", precision="fp4")
    assert read(recipe).findings.warnings
    assert not read(recipe, model="org/quantised").findings.found
    assert not read(recipe | {"identity": {"model": {"repo": "org/quantised"}}}).findings.found


@pytest.mark.parametrize(
    ("container", "overrides", "is_mutable"),
    [("dev", [], False), ("org/image:dev", [], True), ("dev", ["container=pdmesh"], True)],
)
def test_a_clusters_alias_for_a_container_is_no_mutable_tag(read, container, overrides, is_mutable):
    found = read(with_model("org/model", container=container), *overrides).findings.found
    assert [each.rule for each in found] == (["mutable-tag"] if is_mutable else [])


def test_overrides_and_zip_overrides_of_a_base_become_variants(read):
    sizes = {
        "backend": {"sglang_config": {"decode": {"tensor-parallel-size": [1, 2], "page-size": 64}}}
    }
    file = {"base": RECIPE, "override_long": {"benchmark": {"isl": 900}}, "zip_override_tp": sizes}
    assert {
        label: (recipe.benchmark.input_len, recipe.groups[1].settings.num_ranks)
        for label, recipe in read(file).recipes.items()
    } == {"override_long": (900, 4), "zip_override_tp[0]": (100, 1), "zip_override_tp[1]": (100, 2)}


# The public recipes other than Qwen's, each with the error that it should get. Only their settings
# are judged: a model that pdmesh can't run is refused at start-up.
OTHERS = {
    "b200-fp4/1k1k.yaml": None,
    "b200-fp8/glm5.yaml": None,
    "dsv4-pro/sglang/gb300-fp4/1k1k/disagg/stp/disagg-1p2d-dep4-to-dep8-mega-moe.yaml": None,
    "dsv4-pro/sglang/gb300-fp4/8k1k/disagg/disagg-12p1d-dep4-dep12.yaml": None,
    "gb200-fp4/1k1k/max-tpt-mtp.yaml": None,
    "gb200-fp8/8k1k/low-latency.yaml": None,
    "gb300-fp4/128k8k_mtp/midcurve-ctx5_pp4_gen1_dep16_batch8_eplb0_mtp2.yaml": "needs pipeline",
    "h100/1k1k/stp/h100-fp8-1p2d-max-tp.yaml": None,
    "h200/1k1k/bs128-agg-tp.yaml": None,
    "h200/8k1k/bs64-2p3d-mtp.yaml": None,
    "sglang/nemotron-super-120b/b200-fp4/1k1k/agg-tp1.yaml": None,
}


def test_the_public_recipes_get_their_verdicts_and_no_key_is_dropped():
    folder = shared_data("recipes")
    files = list(folder.rglob("*.yaml"))
    qwen = [file for file in files if "qwen3" in str(file.relative_to(folder))]
    assert (len(qwen), {*files} - {*qwen}) == (52, {folder / "other" / name for name in OTHERS})
    for file in files:
        findings = load(str(file), RecipeOptions(), {}).findings
        reason = None if file in qwen else OTHERS[str(file.relative_to(folder / "other"))]
        assert len(findings.errors) == (1 if reason else 0), file
        assert all(reason in error.message for error in findings.errors), file
        rules = [warning.rule for warning in findings.warnings]
        assert len(rules) == len(set(rules)), file
        assert not {"mutable-tag", "name-concurrency", "track-interval"} & set(rules), file
        assert ("precision" in rules) == ("-fp4" in file.parts[len(folder.parts) + 1]), file
        trees = variants.of_srt_slurm(parse(file.read_bytes()))
        lines = {node.line for _, tree in trees for _, node in tree.leaves()}
        assert {report.line for report in findings.keys} == lines, file
