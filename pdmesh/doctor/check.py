"""One finding, and the way to try a library without risk to the process that asks."""

import subprocess
import sys
from dataclasses import dataclass
from typing import Literal

PROBE_TIMEOUT_S = 120

Verdict = Literal["ok", "note", "FAIL"]


@dataclass(frozen=True)
class Check:
    verdict: Verdict
    subject: str
    detail: str

    def __str__(self) -> str:
        return f"{self.verdict:<6}{self.subject:<16}{self.detail}"


def probe(code: str) -> tuple[bool, str]:
    """Returns whether the code runs, and its last line of output.

    It runs in a process of its own, because a broken library or driver can crash or hang.
    """
    command = [sys.executable, "-P", "-uc", f"{code}\nimport os; os._exit(0)"]
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=PROBE_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        return False, f"it didn't answer within {PROBE_TIMEOUT_S} s"
    lines = (result.stderr if result.returncode else result.stdout).strip().splitlines()
    return not result.returncode, lines[-1] if lines else ""
