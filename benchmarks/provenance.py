"""Describes where a benchmark runs: the CPU, the commit and the command line."""

import platform
import shlex
import subprocess
import sys
from pathlib import Path

from results import RESULTS_FILE

CPUINFO = Path("/proc/cpuinfo")
INSTRUCTION_SETS = {"avx512f": "AVX-512", "avx2": "AVX2", "asimd": "NEON"}
"""By their flags in /proc/cpuinfo, widest first."""
UNMEASURED_PATHS = ["README.md", "docs", str(RESULTS_FILE)]
"""Publishing changes these, which doesn't make the measured code differ from its commit."""


def this_cpu() -> str:
    return describe_cpu(CPUINFO.read_text() if CPUINFO.exists() else "")


def describe_cpu(cpuinfo: str) -> str:
    """Gives the family and model too, since a virtual machine may say no more than "AMD EPYC"."""
    fields = {}
    for line in cpuinfo.splitlines():
        key, _, value = line.partition(":")
        fields[key.strip()] = value.strip()
    details = []
    if "cpu family" in fields:
        details.append(f"family {fields['cpu family']}, model {fields['model']}")
    flags = fields.get("flags", fields.get("Features", "")).split()
    supported = [name for flag, name in INSTRUCTION_SETS.items() if flag in flags]
    details += supported[:1]
    name = fields.get("model name", platform.machine())
    return f"{name} ({', '.join(details)})" if details else name


def commit_of(checkout: Path) -> str:
    """Returns HEAD's short hash, with "-dirty" if tracked code has changed since."""

    def git(*arguments: str) -> str:
        command = ["git", "-C", str(checkout), *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()

    excluded = [f":!{path}" for path in UNMEASURED_PATHS]
    try:
        commit = git("rev-parse", "--short", "HEAD")
        changes = git("--no-optional-locks", "status", "--porcelain", "-uno", "--", *excluded)
    except (OSError, subprocess.CalledProcessError):
        return "unknown"
    return f"{commit}-dirty" if changes else commit


def this_command() -> str:
    script = f"benchmarks/{Path(sys.argv[0]).name}"
    return shlex.join(["python", script, *sys.argv[1:]]).replace(f" {Path.home()}/", " ~/")
