"""A checkpoint is data: it can't run code or name files outside its folder."""

import json
import shutil

import pytest
from pdmesh.gateway.text.tokenizer import Tokenizer

from pdmesh.checkpoint.files import WEIGHTS_INDEX, locate
from pdmesh.errors import StartupError
from tests.support.loaded import fetch


@pytest.fixture
def folder(model, tmp_path):
    return shutil.copytree(model, tmp_path / "model")


def test_a_checkpoints_own_code_and_pickles_are_never_run(folder):
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    for name in ("config.json", "tokenizer_config.json"):
        keys = json.loads((folder / name).read_text())
        keys["auto_map"] = dict.fromkeys(["AutoConfig", "AutoTokenizer"], "own.Own")
        (folder / name).write_text(json.dumps(keys))
    fetch(folder)
    assert Tokenizer(folder).encode("the fox")
    assert not (folder / "ran").exists()
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(StartupError, match=r"it has no model\.safetensors"):
        fetch(folder)


def test_a_checkpoint_cannot_name_a_file_outside_its_folder(folder):
    (folder / WEIGHTS_INDEX).write_text('{"weight_map": {"a": "../other.safetensors"}}')
    with pytest.raises(StartupError, match="outside its folder"):
        locate(str(folder), weights=True)
