"""Models on the hub: their revisions, and caches that are whole, partial or offline."""

import shutil

import huggingface_hub
import pytest
from huggingface_hub import constants

from pdmesh.checkpoint.files import locate, locate_copy
from pdmesh.errors import StartupError
from pdmesh.launch import launchers
from pdmesh.launch.plan import UpOptions, default_recipe, expand
from pdmesh.recipes.sections import Resources
from tests.support.hub import MODEL, Hub, commit_of

EXTRAS = {
    "generation_config.json": '{"top_k": 1}',
    "chat_template.jinja": "{{ messages }}",
    "chat_template.json": '{"chat_template": "{{ messages }}"}',
    "additional_chat_templates/tool_use.jinja": "{{ tools }}",
}
BASICS = ["config.json", "tokenizer.json", "tokenizer_config.json"]


@pytest.fixture
def hub(model, tmp_path, monkeypatch):
    """Only the branch v2 has the extras."""
    branches = {name: shutil.copytree(model, tmp_path / name) for name in ("main", "v2")}
    for folder in branches.values():
        (folder / "tokenizer_config.json").write_text("{}")
    for name, text in EXTRAS.items():
        (branches["main"] / name).unlink(missing_ok=True)
        (branches["v2"] / name).parent.mkdir(exist_ok=True)
        (branches["v2"] / name).write_text(text)
    hub = Hub(branches)
    template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    yield hub
    hub.stop()


def cache_singly(names):
    """Fills the cache as transformers does, which leaves no list of the model's files."""
    for name in names:
        huggingface_hub.hf_hub_download(MODEL, name, revision="v2")


def extras_in(folder):
    return {name: (folder / name).read_text() for name in EXTRAS if (folder / name).exists()}


@pytest.mark.parametrize("revision", ["v2", commit_of("v2")])
def test_a_revision_is_downloaded_even_if_main_is_cached(hub, revision):
    assert locate(MODEL, weights=True).name == commit_of("main")
    folder = locate(MODEL, weights=True, revision=revision)
    assert folder.name == commit_of("v2")
    assert extras_in(folder) == EXTRAS
    assert (folder / "model.safetensors").is_file()


@pytest.mark.parametrize("revision", ["no-such-branch", "f" * 40])
def test_a_revision_that_does_not_exist_is_refused(hub, revision):
    locate(MODEL, weights=False)
    with pytest.raises(StartupError, match=f"{revision}: the hub has no such branch.*revision$"):
        locate(MODEL, weights=False, revision=revision)


def test_a_folder_has_no_revisions(model):
    with pytest.raises(StartupError, match=r"it is a folder.*remove --model-revision"):
        locate(str(model), weights=False, revision="v2")


@pytest.mark.parametrize("revision", [None, "v2"])
def test_a_whole_cache_does_not_ask_the_hub(hub, revision):
    folder = locate(MODEL, weights=True, revision=revision)
    hub.requests.clear()
    assert locate(MODEL, weights=True, revision=revision) == folder
    assert hub.requests == []


def test_a_whole_cache_without_a_list_of_files_does_not_ask_the_hub(hub):
    cache_singly([*BASICS, "generation_config.json", "chat_template.jinja"])
    hub.requests.clear()
    locate(MODEL, weights=False, revision="v2")
    assert hub.requests == []


def test_a_cache_that_another_program_began_is_completed(hub):
    cache_singly(BASICS)
    assert extras_in(locate(MODEL, weights=False, revision="v2")) == EXTRAS


@pytest.mark.parametrize("name", EXTRAS)
def test_a_download_that_was_cut_short_is_completed(hub, name):
    (locate(MODEL, weights=False, revision="v2") / name).unlink()
    assert extras_in(locate(MODEL, weights=False, revision="v2")) == EXTRAS


@pytest.mark.parametrize("is_offline", [True, False], ids=["offline", "hub is down"])
def test_a_partial_cache_is_served_without_the_hub_with_a_warning(
    hub, monkeypatch, caplog, is_offline
):
    cache_singly(BASICS)
    hub.stop()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
    assert locate(MODEL, weights=False, revision="v2").name == commit_of("v2")
    assert "without generation_config.json or chat_template.jinja" in caplog.text


def test_another_node_takes_the_same_commit_whatever_its_main_is(hub, model, tmp_path):
    locate(MODEL, weights=True)
    assert locate_copy(MODEL, tmp_path / "snapshots" / commit_of("v2")).name == commit_of("v2")
    assert locate_copy(str(model), model) == model


def test_a_launcher_downloads_only_the_revision(hub, tmp_path):
    options = UpOptions(MODEL, port=0, overrides=["model_revision=v2"])
    launchers.choose("local", expand(default_recipe(options, {})), Resources())
    (snapshot,) = (tmp_path / "cache").glob("*/snapshots/*")
    assert snapshot.name == commit_of("v2")
    assert (snapshot / "model.safetensors").is_file()
