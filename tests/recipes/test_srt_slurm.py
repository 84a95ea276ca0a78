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
        trees = variants.of_srt_slurm(parse(file.read_bytes()))
        lines = {node.line for _, tree in trees for _, node in tree.leaves()}
        assert {report.line for report in findings.keys} == lines, file
