"""Which of Mooncake's builds suits this machine. It imports neither Mooncake nor torch.

Each build is linked against one GPU runtime or none, and all of them unpack into one folder.
"""

import re
from importlib.metadata import distributions

CPU_BUILD = "mooncake-transfer-engine-non-cuda"
DISTRIBUTIONS = {
    "mooncake": CPU_BUILD,
    "mooncake-cuda": "mooncake-transfer-engine-cuda13",
    "mooncake-cuda12": "mooncake-transfer-engine",
    "mooncake-rocm": "mooncake-transfer-engine-rocm",
}
"""The build that each of pdmesh's extras installs."""
DEBIAN_PACKAGES = "libibverbs1 ibverbs-providers libnuma1 libcurl4"
GPU_LIBRARY = re.compile(r"lib(cuda|cudart|amdhip64|hsa-runtime64)\.so")


def suitable_extra(has_gpu: bool, cuda_version: str | None) -> str:
    """`cuda_version` is torch's. A build of torch that sees a GPU and has none is for ROCm."""
    if not has_gpu:
        return "mooncake"
    if cuda_version is None:
        return "mooncake-rocm"
    return "mooncake-cuda12" if cuda_version.startswith("12.") else "mooncake-cuda"


def installed_builds() -> list[str]:
    return [name for name in DISTRIBUTIONS.values() if any(distributions(name=name))]


def replacement_advice(extra: str) -> str:
    """Says how to end up with only this extra's build."""
    install = f"install pdmesh with its '{extra}' extra"
    if builds := installed_builds():
        return f"run `pip uninstall {' '.join(builds)}`, and then {install}"
    return install


def explain_import_error(error: str, extra: str) -> str:
    """Adds its remedy to the reason why Mooncake doesn't load. `extra` suits this machine."""
    if GPU_LIBRARY.search(error):
        cause = "this build of Mooncake needs a GPU runtime that isn't here"
        return f"{error}; {cause}, so {replacement_advice(extra)}"
    return f"{error}; on Debian, Mooncake needs the packages {DEBIAN_PACKAGES}"
