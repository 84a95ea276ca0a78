"""Fetches the wheels that a GPU host lacks, and packs them with the source if asked to."""

import argparse
import io
import re
import shutil
import subprocess
import sys
import tarfile
import tomllib
from dataclasses import replace
from pathlib import Path

from gpu_host.bundle import MANIFEST, PACKAGE_PATHS, ROOT, RUN_PATHS, WHEELS, Manifest, commit_of

MIB = 1 << 20
MAX_BYTES = 60 * MIB
TOP_FOLDER = Path("pdmesh-gpu")
LEFT_OUT = {"torch", "numpy", "safetensors", "tokenizers", "huggingface-hub", "matplotlib"}
"""The host's torch and transformers bring these, except matplotlib, which only draws reports."""
TOOLS = ["pytest", "pytest-asyncio", "pytest-timeout", "pytest-xdist", "requests", "setuptools"]
NEEDING_TORCH = ["accelerate"]
"""These come without their dependencies, which the host or the other wheels supply."""
GLIBC_MINORS = range(17, 32)


def requirements() -> list[str]:
    """Follows pyproject.toml, so a new dependency of pdmesh joins the bundle by itself."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    own = [
        each for each in project["dependencies"] if re.split(r"[^\w.-]", each)[0] not in LEFT_OUT
    ]
    return own + TOOLS


def fetch_wheels(manifest: Manifest) -> None:
    """The folder is emptied first, since two versions of a package can't both be installed."""
    shutil.rmtree(ROOT / WHEELS, ignore_errors=True)
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in GLIBC_MINORS)]
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:"]
    download += [f"--platform={tag}_{manifest.machine}" for tag in tags]
    download += [f"--python-version={manifest.python}", "--implementation=cp"]
    download += [f"--constraint={ROOT / 'constraints.txt'}", f"--dest={ROOT / WHEELS}"]
    for wanted in (requirements(), ["--no-deps", *NEEDING_TORCH]):
        if subprocess.run([*download, *wanted]).returncode:
            sys.exit(
                f"pip can't fetch the wheels for Python {manifest.python} on {manifest.machine}"
            )
    (ROOT / MANIFEST).write_text(manifest.to_json())


def source_files() -> list[Path]:
    """Returns what git tracks or would track, so that no build output is packed."""
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", "--"]
    command += [*PACKAGE_PATHS, *RUN_PATHS, "docs/gpu-bundle.md"]
    listed = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True).stdout
    return [Path(name) for name in listed.split("\0") if (ROOT / name).is_file()]


def pack(archive: Path, files: list[Path], manifest: Manifest) -> None:
    archive.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(archive, "w:gz") as tar:
        for path in files:
            tar.add(ROOT / path, TOP_FOLDER / path)
        text = manifest.to_json().encode()
        entry = tarfile.TarInfo(str(TOP_FOLDER / MANIFEST))
        entry.size = len(text)
        tar.addfile(entry, io.BytesIO(text))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", required=True, help="the host's version, such as 3.12")
    parser.add_argument("--machine", required=True, help="what `uname -m` prints on the host")
    parser.add_argument("--archive", type=Path, help="the .tar.gz file to write")
    args = parser.parse_args()
    manifest = Manifest(args.python, args.machine)
    fetch_wheels(manifest)
    wheels = sorted(path.relative_to(ROOT) for path in (ROOT / WHEELS).glob("*.whl"))
    files = source_files() + wheels
    size = checked_size(files)
    if args.archive:
        pack(args.archive, files, replace(manifest, commit=commit_of(ROOT)))
    print(f"{args.archive or WHEELS}: {len(wheels)} wheels, {size / MIB:.1f} MiB with the source")


def checked_size(files: list[Path]) -> int:
    """Counts the files as they are unpacked, which is how a checkout carries them."""
    sizes = {path: (ROOT / path).stat().st_size for path in files}
    total = sum(sizes.values())
    if total > MAX_BYTES:
        largest = max(sizes, key=lambda path: sizes[path])
        sys.exit(
            f"the bundle has {total / MIB:.1f} MiB, and may have {MAX_BYTES // MIB}; its largest "
            f"file is {largest}, at {sizes[largest] / MIB:.1f} MiB"
        )
    return total


if __name__ == "__main__":
    main()
