"""A recipe's revision of the model, and what srt-slurm's recipes say of parsers and templates."""

import pytest

from pdmesh.launch import kubernetes, slurm

PINNED = {"version": 1, "model": "org/model", "model_revision": "v2", "prefill": {}, "decode": {}}


def srt(engine, options, path="org/model"):
    config = {"aggregated": options}
    return {"model": {"path": path}, "backend": {"type": engine, f"{engine}_config": config}}


def revisions(loaded):
    recipe = loaded.recipes[""]
    return {recipe.gateway.model_revision, *(g.settings.model_revision for g in recipe.groups)}


def rules(loaded):
    return [finding.rule for finding in loaded.findings.found]


def test_a_revision_reaches_the_gateway_and_every_worker_on_a_cluster(read):
    loaded = read(PINNED)
    assert revisions(loaded) == {"v2"}
    for target in (kubernetes, slurm):
        assert target.render(loaded.recipes[""]).count("--model-revision=v2") == 3


def test_groups_with_different_revisions_are_refused(read):
    assert rules(read(PINNED, "decode.model_revision=v3")) == ["different-models"]


@pytest.mark.parametrize("recipe", [PINNED, srt("vllm", {"revision": "v2"})])
def test_the_files_revision_holds_only_for_the_files_model(read, recipe):
    assert revisions(read(recipe, model="org/model")) == {"v2"}
    assert revisions(read(recipe, "model_revision=v3")) == {"v3"}
    assert revisions(read(recipe, "model_revision=v3", model="org/other")) == {"v3"}
    replaced = read(recipe, model="/models/small")
    assert (revisions(replaced), rules(replaced)) == ({None}, ["no-effect"])


@pytest.mark.parametrize("engine", ["sglang", "vllm"])
def test_srt_slurms_revision_pins_a_model_unless_that_is_a_folder(read, engine):
    assert revisions(read(srt(engine, {"revision": "v2"}))) == {"v2"}
    assert revisions(read(srt(engine, {"revision": "v2"}, "/models/big"))) == {None}


@pytest.mark.parametrize(
    ("engine", "option", "given", "setting", "value"),
    [
        ("sglang", "tool-call-parser", "qwen25", "tool_call_parser", "hermes"),
        ("sglang", "reasoning-parser", "deepseek-r1", "reasoning_parser", "qwen3"),
        ("sglang", "chat-template", "/t/a.jinja", "chat_template", "/t/a.jinja"),
        ("sglang", "sampling-defaults", "openai", "sampling_defaults", "openai"),
        ("vllm", "tool-call-parser", "qwen3_coder", "tool_call_parser", "qwen3_xml"),
        ("vllm", "dyn-tool-call-parser", "mistral", "tool_call_parser", "mistral"),
        ("vllm", "dyn-reasoning-parser", "granite", "reasoning_parser", "granite"),
        ("vllm", "chat-template", "/t/a.txt", "chat_template", "/t/a.txt"),
        ("vllm", "generation-config", "vllm", "sampling_defaults", "openai"),
    ],
)
def test_srt_slurms_options_for_answers_go_to_the_gateway(
    read, engine, option, given, setting, value
):
    loaded = read(srt(engine, {option: given}))
    assert rules(loaded) == []
    assert getattr(loaded.recipes[""].gateway, setting) == value
    assert loaded.recipes[""].groups[0].settings.engine_args is None


@pytest.mark.parametrize(
    ("engine", "option", "given"),
    [
        ("sglang", "tool-call-parser", "glm47"),
        ("sglang", "chat-template", "chatml"),
        ("sglang", "mamba-radix-cache-strategy", "extra_buffer_lazy"),
        ("vllm", "reasoning-parser", "openai_gptoss"),
        ("vllm", "generation-config", "/configs"),
        ("vllm", "ssl-certfile", "cert.pem"),
    ],
)
def test_what_pdmesh_lacks_is_a_warning_and_is_not_passed_on(read, engine, option, given):
    loaded = read(srt(engine, {option: given}))
    assert rules(loaded) == ["unsupported-key"]
    assert loaded.recipes[""].groups[0].settings.engine_args is None


@pytest.mark.parametrize("override", ["page_size=32", "workers.block_size=32"])
def test_a_setting_that_the_command_line_gives_all_workers_is_not_swept(read, override):
    loaded = read(PINNED | {"sweep": {"decode.page_size": [16, 64]}}, override)
    assert list(loaded.recipes) == [""]
    assert loaded.recipes[""].groups[1].settings.page_size == 32
