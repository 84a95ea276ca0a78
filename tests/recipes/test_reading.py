"""A recipe means the same however it was saved, and its variants are spelled out."""

import json
from dataclasses import replace

import jsonschema
import pytest
import yaml

from pdmesh.launch.plan import expand, place
from pdmesh.recipes import schema
from pdmesh.runtime.cores import Machine
from tests.support.shared import ROOT

TEXT = """\
version: 1
name: example
model: some/model
x-wide: &wide
  tensor_parallel_size: 2
  page_size: 64
environment:
  UCX_TLS: tcp
workers:
  revision: 1.10
  page_size: 32
prefill:
  - name: long
    <<: *wide
    page_size: 128
    environment: {UCX_TLS: rc, Mixed_Case: no}
  - count: 2
decode:
  <<: *wide
  prefix_cache: false
resources:
  time_limit: 4:00:00
benchmark:
  concurrency: [1, 2, 4]
"""


def only(loaded):
    assert not loaded.findings.found
    (recipe,) = loaded.recipes.values()
    return replace(recipe, lines={})


def test_groups_take_settings_from_anchors_and_from_workers(read):
    recipe = only(read(TEXT))
    plan = expand(recipe)
    assert [(w.worker_id, w.page_size, w.num_ranks) for w in plan.workers] == [
        ("long-0", 128, 2),
        ("prefill-0", 32, 1),
        ("prefill-1", 32, 1),
        ("decode-0", 64, 2),
    ]
    assert {(w.revision, w.model_name) for w in plan.workers} == {("1.10", "some/model")}
    assert plan.environments["long-0"] == {"UCX_TLS": "rc", "Mixed_Case": "no"}
    assert plan.environments["decode-0"] == plan.environments[None] == {"UCX_TLS": "tcp"}
    assert (plan.gateway.expect_prefill, recipe.resources.time_limit) == (3, "4:00:00")


@pytest.mark.parametrize(
    "saved",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "\r\n"),
        f"---\n{TEXT}...\n",
        TEXT.replace("page_size", "page-size").replace("tensor_parallel_size", "tp-size"),
        TEXT.replace(": 64", ': "64"')
        .replace("version: 1", "version: '1'")
        .replace("false", "False"),
        TEXT.replace("[1, 2, 4]", '"1x2x4"'),
        TEXT.replace("[1, 2, 4]", "1, 2, 4"),
        TEXT.replace("[1, 2, 4]", '\n    - "1"\n    - 2\n    - 4.0'),
    ],
    ids=range(9),
)
def test_files_as_people_save_them_read_the_same(read, saved):
    assert only(read(saved)) == only(read(TEXT))


@pytest.mark.parametrize(
    ("text", "rule", "line", "expected"),
    [
        (TEXT + "name: again\n", "duplicate-key", 25, "line 2"),
        (TEXT.replace("  revision", "  page-size: 8\n  revision"), "duplicate-key", 12, "line 10"),
        (TEXT.replace("  page_size: 64", "  tp_size: 2"), "duplicate-key", 6, "tp_size"),
        (TEXT.replace("  revision", "  block-size: 8\n  revision"), "duplicate-key", 10, "line 12"),
        (TEXT.replace("prefix_cache", "prefix_cash"), "unknown-key", 20, "mean prefix_cache?"),
        (TEXT.replace("benchmark", "benchmarks"), "unknown-key", 23, "mean benchmark?"),
        (TEXT.replace("  page_size: 32", "\tpage_size: 32"), "syntax", 11, "spaces"),
        (TEXT.replace("128", "many"), "bad-value", 15, "long.page_size is 'many'"),
        (TEXT.replace("version: 1", "version: 2"), "version", 1, "upgrade"),
        (TEXT.replace("some/model", "${NOWHERE}"), "unset-variable", 3, "NOWHERE"),
        ("version: 1\nx: &a [*a]\n", "syntax", 2, "anchors"),
        ("version: 1\ndecode: 2\n", "bad-value", 2, "no group"),
        ("", "syntax", 1, "not a mapping"),
        (b"name: caf\xe9\n", "syntax", 1, "UTF-8"),
    ],
    ids=range(14),
)
def test_a_mistake_has_its_line_and_remedy(read, text, rule, line, expected):
    finding = read(text).findings.errors[-1]
    assert (finding.rule, finding.line) == (rule, line)
    assert expected in finding.describe("file")


def test_every_mistake_is_found_in_one_pass(read):
    text = TEXT.replace("128", "0").replace("prefix_cache", "cash").replace("[1, 2, 4]", "1xx")
    assert [finding.line for finding in read(text).findings.errors] == [15, 20, 24]


def test_a_recipes_variables_are_filled_in_or_take_their_defaults(read):
    text = TEXT.replace("some/model", "${A}/${B:-b}/$${C}$D").replace("1.10", "${E:-}")
    recipe = only(read(text, environ={"A": "a", "C": "c"}))
    assert (recipe.gateway.model, recipe.groups[0].settings.revision) == ("a/b/${C}$D", "")


def test_each_override_is_run_at_each_point_of_the_sweep(read):
    text = TEXT + "sweep: {long.page_size: 16x32}\n"
    text += (
        "overrides:\n  as-is:\n  alone: {prefill: null, sweep: null, decode: {page_size: null}}\n"
    )
    found = {k: [g.settings.page_size for g in r.groups] for k, r in read(text).recipes.items()}
    assert found == {
        "as-is,long.page_size=16": [16, 32, 64],
        "as-is,long.page_size=32": [32, 32, 64],
        "alone": [32],
    }
    for fixing in ("long.page-size=8", "sweep="):
        assert list(read(text, fixing, variant="as-is").recipes) == ["as-is"]
    assert len(read(text, variant="as-is").recipes) == 2
    assert "it has as-is" in read(text, variant="other").findings.errors[0].remedy


def test_the_command_line_wins_over_the_file_and_the_file_over_variables(read):
    environ = {"PDMESH_PAGE_SIZE": "4", "PDMESH_MAX_RUNNING_REQUESTS": "5"}
    overrides = "decode.page-size=8", "workers.tp_size=1", "benchmark.concurrency=7"
    recipe = only(read(TEXT, *overrides, model="other", environ=environ))
    found = [
        (s.page_size, s.num_ranks, s.max_running_requests, s.model)
        for s in (g.settings for g in recipe.groups)
    ]
    assert found == [(size, 1, 5, "other") for size in (128, 32, 8)]
    assert recipe.benchmark.concurrency == [7]


@pytest.mark.parametrize(
    ("gpus", "devices"), [(0, ["cpu"] * 4), (8, ["cuda:0", "cuda:2", "cuda:3", "cuda:4"])]
)
def test_a_recipe_for_gpus_takes_those_that_the_machine_has(read, gpus, devices):
    recipe = only(read(TEXT, "resources.gpus_per_node=8", "workers.mem_fraction_static=0.8"))
    workers = place(expand(recipe), Machine(((0,),), num_gpus=gpus)).workers
    assert [worker.device for worker in workers] == devices
    assert {worker.mem_fraction_static for worker in workers} == {0.8 if gpus else None}


def test_a_choice_may_be_written_in_any_case_and_other_text_keeps_its_own(read):
    recipe = only(read("version: 1\naggregated: {kv_layout: HND, revision: ABC}"))
    settings = recipe.groups[0].settings
    assert (settings.kv_layout, settings.revision) == ("hnd", "ABC")


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("version:\xa01\ndecode: {count: 1}\n", 1, "no-break space"),
        ("version: 1\ndecode:\n\tcount: 1\n", 3, "indented with a tab"),
    ],
)
def test_a_syntax_error_names_a_character_that_editors_do_not_show(read, text, line, cause):
    (finding,) = read(text).findings.errors
    assert finding.line == line
    assert cause in finding.message


def test_the_projects_recipes_have_no_finding_and_follow_the_published_schema(read):
    published = (ROOT / "docs" / "recipe.schema.json").read_text()
    assert published == schema.render(), "run `make docs`"
    validator = jsonschema.Draft202012Validator(json.loads(published))
    files = list((ROOT / "recipes").rglob("*.yaml"))
    assert len(files) == 12
    for text in [TEXT, *(file.read_text() for file in files)]:
        assert not read(text).findings.found
        validator.validate(yaml.safe_load(text))
    for right, wrong in (
        ("prefix_cache", "prefix_cash"),
        ("128", "many"),
        ("version", "x-version"),
    ):
        assert not validator.is_valid(yaml.safe_load(TEXT.replace(right, wrong)))
