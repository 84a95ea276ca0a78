"""The stages of a run, in order, with their budgets and the environment that they run in."""

import importlib.util
import os
import shutil
import sys
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from gpu_host.bundle import PACKAGE_PATHS, ROOT, RUN_PATHS, WHEELS
from gpu_host.stages import Stage
from gpu_host.workload import ON_GPU

TIME_LIMIT_S = 570
"""The budgets are parts of this limit, and leave some of it spare for whichever stage needs it."""
HOST_PACKAGES = ("pip", "numpy", "torch", "transformers", "triton")
MAX_TEST_PROCESSES = 12
OTHER_MESHES = "each_family_serves and not qwen3_5_moe"
"""Meshes take turns on the GPU, and the time limit has room for only one family's."""
PYTEST_PLUGINS = ("pytest_asyncio.plugin", "pytest_timeout", "xdist.plugin")
INSTALL = "install"
ON_REQUEST = "other-meshes"
"""This stage runs only if it is named."""


def _copy(paths: list[str], folder: Path) -> None:
    for path in paths:
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        copy = shutil.copytree if (ROOT / path).is_dir() else shutil.copy
        copy(ROOT / path, folder / path)


def lay_out(folder: Path) -> None:
    """The tests lie apart from the source, whose pdmesh/ would hide the installed package."""
    _copy(PACKAGE_PATHS, folder / "source")
    _copy(RUN_PATHS, folder)
    (folder / "tests/__init__.py").touch()  # A host's own package of that name would win otherwise.


def environment(folder: Path, interpret: bool) -> dict[str, str]:
    """Nothing is installed on the host: the bundle's packages only come first on the path."""
    left_out = ("PDMESH_", "OTEL_", "PYTEST_", "TRITON_INTERPRET", "TEST_ON_GPU")
    environ = {name: value for name, value in os.environ.items() if not name.startswith(left_out)}
    environ.pop("CI", None)  # With it, the tests of Mooncake and NIXL would fail and not skip.
    environ.pop("PYTHONDONTWRITEBYTECODE", None)
    paths = [folder, folder / "packages", folder / "benchmarks", environ.get("PYTHONPATH")]
    return environ | {
        "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
        "PYTHONUNBUFFERED": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "USE_HUB_KERNELS": "NO",
        "TRITON_INTERPRET" if interpret else "TEST_ON_GPU": "1",
    }


def _release(package: str) -> tuple[int, ...]:
    return tuple(map(int, version(package).split(".")[:2]))


def check_host(interpret: bool) -> None:
    """Raises ValueError if the host lacks what no wheel of the bundle supplies."""
    if missing := [name for name in HOST_PACKAGES if not importlib.util.find_spec(name)]:
        raise ValueError(f"{sys.executable} lacks {', '.join(missing)}, which the host must supply")
    if interpret and _release("triton") < (3, 7) and _release("numpy") >= (2, 4):
        raise ValueError(
            f"the interpreter of Triton {version('triton')} can't run a loop with numpy "
            f"{version('numpy')}; for --interpret, install 'numpy<2.4' or 'triton>=3.7'"
        )


def _install_command(folder: Path) -> list[str]:
    """Without a compiler, pip skips the CPU kernels, which are slow to build and unused here."""
    pip = ["env", "CC=false", "CXX=false", sys.executable, "-m", "pip", "install", "--quiet"]
    options = ["--no-index", "--no-deps", "--no-compile", "--no-cache-dir"]
    options += [f"--find-links={ROOT / WHEELS}", f"--target={folder / 'packages'}"]
    return [*pip, *options, *map(str, (ROOT / WHEELS).glob("*.whl")), str(folder / "source")]


def _pytest(*options: str) -> list[str]:
    plugins = [f"-p{plugin}" for plugin in PYTEST_PLUGINS]
    terse = ["-q", "--tb=short", "--durations=10"]
    return [sys.executable, "-m", "pytest", "tests/gpu", *plugins, *terse, *options]


def _test_command(interpret: bool) -> list[str]:
    # Most of a test's time goes into compiling. Some cores are left for a mesh's processes.
    num_processes = min(MAX_TEST_PROCESSES, max(2, len(os.sched_getaffinity(0)) * 3 // 4))
    command = _pytest(f"-n{num_processes}", "--dist=loadgroup")
    if interpret:
        return command
    # A real launch compiles for the real card, so compiling ahead of time adds nothing.
    return [*command, "-m", "", "-k", f"not ahead_of_time and not ({OTHER_MESHES})"]


def all_stages(folder: Path, interpret: bool) -> list[Stage]:
    """The tests come last, and so get all the time that the measurements haven't used."""

    def measuring(module: str, *options: str) -> list[str]:
        mode = ["--interpret"] if interpret else []
        return [sys.executable, "-m", f"gpu_host.{module}", str(folder), *options, *mode]

    stages = [
        Stage("doctor", [sys.executable, "-m", "pdmesh", "doctor"], budget_s=25),
        Stage("card", measuring("card"), budget_s=10),
    ]
    for model in ON_GPU.models:
        option = f"--model={model}"
        checkpoint = f"{model}-checkpoint"
        stages += [
            Stage(checkpoint, measuring("checkpoint", option), budget_s=30),
            Stage(f"{model}-pdmesh", measuring("served", option), 60, needs=(checkpoint,)),
            Stage(f"{model}-transformers", measuring("baseline", option), 40, needs=(checkpoint,)),
        ]
    stages += [
        Stage("handoff", measuring("handoff"), budget_s=30),
        Stage("tests", _test_command(interpret), budget_s=150),
        Stage(ON_REQUEST, _pytest("-m", "", "-k", OTHER_MESHES), budget_s=60),
    ]
    install = Stage(INSTALL, _install_command(folder), budget_s=15)
    return [install, *(replace(stage, needs=(INSTALL, *stage.needs)) for stage in stages)]


def choose(stages: list[Stage], names: list[str], time_limit_s: float) -> list[Stage]:
    """Returns the named stages with those that they need, and scales the budgets to the limit."""
    by_name = {stage.name: stage for stage in stages}
    if unknown := [name for name in names if name not in by_name]:
        raise ValueError(f"there is no stage {unknown[0]}; the stages are {', '.join(by_name)}")
    names = names or [name for name in by_name if name != ON_REQUEST]
    wanted = {each for name in names for each in (name, *by_name[name].needs)}
    scale = time_limit_s / TIME_LIMIT_S
    return [replace(each, budget_s=each.budget_s * scale) for each in stages if each.name in wanted]
