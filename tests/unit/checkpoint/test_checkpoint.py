"""Finding a checkpoint's files, and its fingerprint."""

import os
import shutil
import threading
import time

import pytest
import torch
from safetensors.torch import load_file, save_file

from pdmesh.checkpoint.files import locate
from pdmesh.checkpoint.fingerprint import SERIAL_WAIT_S, fingerprint
from pdmesh.errors import StartupError
from tests.support import tiny


@pytest.fixture
def copy(model, tmp_path):
    return shutil.copytree(model, tmp_path / "copy")


def differing(folder, other_folder):
    """Returns the fields in which the two checkpoints' fingerprints differ."""
    ours = fingerprint(folder)
    theirs = fingerprint(other_folder)
    fields = ("config", "tokenizer", "weights")
    return [field for field in fields if getattr(ours, field) != getattr(theirs, field)]


def test_the_fingerprint_ignores_the_path_and_the_sharding(model, tmp_path):
    sharded = tiny.save_model(tmp_path, shard_size="40KB")
    assert len(list(sharded.glob("*.safetensors"))) > 2
    assert differing(model, sharded) == []


def test_the_fingerprint_sees_a_change_to_any_one_tensor(model, copy):
    tensors = load_file(model / "model.safetensors")
    for name, tensor in tensors.items():
        save_file(tensors | {name: tensor * 1.01}, copy / "model.safetensors")
        assert differing(model, copy) == ["weights"], name


def test_the_fingerprint_sees_the_config_and_the_tokenizer(model, copy):
    config = copy / "config.json"
    config.write_text(config.read_text().replace("10000.0", "20000.0"))
    assert differing(model, copy) == ["config"]
    tiny.save_tokenizer(copy, "some other words entirely")
    assert differing(model, copy) == ["config", "tokenizer"]


def save_counting_tensors(folder, sizes):
    tensors = {
        f"tensor.{index}": (torch.arange(size) * (index + 1) % 251).byte()
        for index, size in enumerate(sizes)
    }
    save_file(tensors, folder / "model.safetensors")


def test_the_digest_of_the_weights_is_the_one_that_released_workers_compute(copy):
    save_counting_tensors(copy, [0, 1, 1023, 1024, 1025, 9000, 130_000, 1_000_000, 0] * 20)
    assert fingerprint(copy).weights == "96d5c10a877f06c4"


def test_the_fingerprint_reads_neighbouring_samples_together_and_slow_batches_at_once(
    copy, monkeypatch
):
    save_counting_tensors(copy, [2000] * 192)
    both_are_reading = threading.Barrier(2, timeout=60)
    real_pread = os.pread
    sizes = []

    def pread(descriptor, size, offset):
        if sizes:
            both_are_reading.wait()
        else:
            time.sleep(2 * SERIAL_WAIT_S)
        sizes.append(size)
        return real_pread(descriptor, size, offset)

    monkeypatch.setattr(os, "pread", pread)
    fingerprint(copy)
    assert sizes == [64 * 2000] * 3


@pytest.mark.parametrize("kept_bytes", [0, 5, 100, -100])
def test_a_truncated_weights_file_is_named_in_the_error(copy, kept_bytes):
    weights = copy / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:kept_bytes])
    with pytest.raises(StartupError, match=r"model\.safetensors is not a whole safetensors file"):
        fingerprint(copy)


def test_a_missing_file_is_named_in_the_error(copy):
    (copy / "model.safetensors").unlink()
    assert locate(str(copy), weights=False) == copy
    with pytest.raises(StartupError, match=r"it has no model\.safetensors"):
        locate(str(copy), weights=True)
    with pytest.raises(StartupError, match="no such folder"):
        locate(str(copy / "nowhere"), weights=False)
