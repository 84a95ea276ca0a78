"""A group may have no workers, and a mesh with no prefill workers is aggregated."""

import pytest

from pdmesh.launch.plan import expand, with_profiling

PAIR = "version: 1\nmodel: m\nprefill: {count: 1}\ndecode: {count: 1}\n"


def worker_ids(loaded):
    assert not loaded.findings.found
    plans = {label: expand(recipe) for label, recipe in loaded.recipes.items()}
    return {label: [worker.worker_id for worker in plan.workers] for label, plan in plans.items()}


@pytest.mark.parametrize(
    ("text", "overrides"),
    [
        (PAIR.replace("1}", "0}", 1), []),
        (PAIR.replace("1}", '"0.0"}', 1), []),
        (PAIR, ["prefill.count=0"]),
        (PAIR, ["prefill.count=0", "workers.transport=fake"]),
        (PAIR.replace("{count: 1}", "[{name: a}, {name: b}]", 1), ["prefill.count=0"]),
        (PAIR + "overrides: {alone: {prefill: {count: 0}}}", []),
    ],
)
def test_no_prefill_workers_make_an_aggregated_mesh(read, text, overrides):
    loaded = read(text, *overrides)
    assert list(worker_ids(loaded).values()) == [["decode-0"]]
    (recipe,) = loaded.recipes.values()
    assert expand(recipe).gateway.expect_prefill == 0


def test_an_aggregated_recipe_takes_a_prefill_count_of_zero(read):
    loaded = read("version: 1\naggregated: {count: 1}", "prefill.count=0")
    assert worker_ids(loaded) == {"": ["aggregated-0"]}


@pytest.mark.parametrize("values", ["[0, 1, 2]", "0x1x2"])
def test_a_sweep_of_the_prefill_count_has_an_aggregated_variant(read, values):
    assert worker_ids(read(f"{PAIR}sweep: {{prefill.count: {values}}}")) == {
        "prefill.count=0": ["decode-0"],
        "prefill.count=1": ["prefill-0", "decode-0"],
        "prefill.count=2": ["prefill-0", "prefill-1", "decode-0"],
    }


def test_one_of_a_roles_groups_may_be_empty(read):
    text = "version: 1\nprefill: [{name: a}, {name: b}]\ndecode: [{name: c}, {name: d}]"
    assert worker_ids(read(text, "a.count=0", "d.count=0")) == {"": ["b-0", "c-0"]}


def test_a_model_that_only_the_empty_group_names_is_still_served(read):
    recipe = read("version: 1\nprefill: {count: 0, model: own}\ndecode: {}").recipes[""]
    assert (recipe.gateway.model, recipe.groups[0].settings.model) == ("own", "own")


def test_prefill_workers_are_profiled_in_the_variants_that_have_them(read):
    profiling = "profiling: {prefill: {start_step: 1, stop_step: 2}}\n"
    loaded = read(PAIR + profiling + "sweep: {prefill.count: [0, 1]}")
    assert [(each.severity, each.rule) for each in loaded.findings.found] == [
        ("warning", "no-effect")
    ]
    plans = [expand(with_profiling(recipe, "folder")) for recipe in loaded.recipes.values()]
    profiled = [[worker.is_profiled for worker in plan.workers] for plan in plans]
    assert profiled == [[False], [True, False]]


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["decode.count=0"], "decode.count is 0, so no worker would generate tokens"),
        (["decode.count=0", "prefill.count=0"], "decode.count is 0"),
        (["prefill.count=-1"], "prefill.count is '-1'"),
        (["prefill.count=0", "prefill.pages=1"], "prefill has no key pages"),
        (["prefill.count=0", "gateway.local_prefill=never"], "set it to fallback"),
    ],
)
def test_a_count_that_cannot_serve_is_an_error(read, overrides, expected):
    (error,) = read(PAIR, *overrides).findings.errors
    assert expected in error.describe("")
