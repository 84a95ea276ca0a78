"""The Arm build of the CPU kernels, run in QEMU, gives the same bits as the build for this CPU."""

import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.needs import need

SOURCE = Path(__file__).with_name("digests.cpp")
FLAGS = ["-std=c++17", "-O3", "-ffp-contract=off", "-fno-math-errno", "-pthread", "-static"]
FLAGS += ["-I", SOURCE.parents[2] / "pdmesh/kernels/cpu/csrc"]
ARM = "aarch64-linux-gnu"


def output(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.mark.timeout(600)
def test_the_neon_kernels_give_the_same_bits_as_this_cpus(tmp_path):
    need(shutil.which(f"{ARM}-g++") and shutil.which("qemu-aarch64"), f"g++-{ARM} and qemu-user")
    output("c++", *FLAGS, "-march=native", SOURCE, "-o", tmp_path / "here")
    output(f"{ARM}-g++", *FLAGS, SOURCE, "-o", tmp_path / "arm")
    expected = output(tmp_path / "here").splitlines()
    assert len({line.split()[-1] for line in expected}) == len(expected) > 30
    # The Cortex-A72 lacks the dot product, so one that was used unasked would crash it.
    assert output("qemu-aarch64", "-cpu", "cortex-a72", tmp_path / "arm").splitlines() == expected
    assert output("qemu-aarch64", "-cpu", "max", tmp_path / "arm", "dot").splitlines() == expected
    # The Arm build really uses NEON's fused multiply-adds and dot products.
    instructions = output(f"{ARM}-objdump", "-d", tmp_path / "arm")
    assert instructions.count("fmla\tv") > 1000
    assert instructions.count("sdot\tv") > 100
