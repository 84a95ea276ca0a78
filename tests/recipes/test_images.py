"""What the image and the GPU recipes must hold for a GPU. No test builds the image."""

import re
import tomllib

from pdmesh.config.worker import DEFAULT_MEM_FRACTION
from pdmesh.recipes.load import RecipeOptions, load
from tests.support.shared import ROOT

QWEN_FP8_BYTES = 397e9


def stages():
    """Returns the text of each stage by its name. The last stage has none."""
    parts = re.split(
        r"^FROM \S+(?: AS (\w+))?$", (ROOT / "deploy/Dockerfile").read_text(), flags=re.M
    )
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def test_the_image_that_runs_has_a_c_compiler_for_triton():
    packages = re.search(r"apt-get install (.*)", stages()[None])[1].split()
    assert {"gcc", "libc6-dev"} <= set(packages)


def test_the_image_takes_the_build_of_mooncake_for_its_device():
    known = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    for device, wanted in {"cpu": "mooncake", "cuda": "mooncake-cuda"}.items():
        extras = set(re.search(r"DEVICE_EXTRAS=(\S+)", stages()[device])[1].split(","))
        assert extras <= known.keys()
        assert extras & {"mooncake", "mooncake-cuda"} == {wanted}


def test_each_qwen_recipe_names_a_gpu_that_holds_a_ranks_weights():
    files = list((ROOT / "recipes/qwen3.5-397b").rglob("*.yaml"))
    assert files
    for file in files:
        gpu_bytes = 1e9 * int(re.search(r"must be an \w+ \((\d+) GB\)", file.read_text())[1])
        for recipe in load(str(file), RecipeOptions(), {}).recipes.values():
            ranks = min(group.settings.tensor_parallel_size for group in recipe.groups)
            assert QWEN_FP8_BYTES / ranks < DEFAULT_MEM_FRACTION * gpu_bytes
