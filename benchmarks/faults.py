"""Runs the chaos and soak tests, and publishes the figures that they print, if they pass."""

import argparse
import ast
import re
import subprocess
import sys

from results import Table
from servers import THIS_CHECKOUT
from tables import number, publish, table

CHAOS_SUMMARY = re.compile(
    r"(?P<transport>\w+): \{[^\n]*\}\n(?P<requests>\d+) requests, [^\n]*\n[^\n]*\n"
    r"longest pause: (?P<after_kill>[\d.]+) s after \d+ kills, (?P<after_any>[\d.]+) s"
)
SOAK_READING = re.compile(r"\{'[^\n]*\)\}")
"""After each round, the soak test prints each role's resident MB, sockets and threads."""
OVERLOAD_SUMMARY = re.compile(
    r"(?P<refused>\d+) were refused, in ms: median (?P<median>[\d.]+), .* longest (?P<max>[\d.]+)"
)
SOAKED_ROLES = ["gateway", "prefill", "decode"]


def run_test(file: str, keyword: str = "") -> str:
    """Returns the output of the file's tests that match the keyword, and shows it meanwhile."""
    command = [sys.executable, "-m", "pytest", "-s", f"tests/endurance/{file}", "-k", keyword]
    lines = []
    with subprocess.Popen(
        command, cwd=THIS_CHECKOUT.root, stdout=subprocess.PIPE, text=True
    ) as run:
        assert run.stdout is not None
        for line in run.stdout:
            print(line, end="", file=sys.stderr)
            lines.append(line)
    if run.returncode != 0:
        sys.exit(f"{file} failed, so its figures are not published")
    return "".join(lines)


def _find_all(pattern: re.Pattern[str], output: str) -> list[re.Match[str]]:
    matches = list(pattern.finditer(output))
    if not matches:
        sys.exit(f"the test was skipped, or printed nothing that matches {pattern.pattern}")
    return matches


def chaos_table(output: str) -> Table:
    rows = [
        [
            f"`{summary['transport']}`",
            number(int(summary["requests"])),
            number(float(summary["after_kill"]), digits=2),
            number(float(summary["after_any"]), digits=2),
        ]
        for summary in _find_all(CHAOS_SUMMARY, output)
    ]
    header = ["Transport", "requests", "longest pause after a kill, s", "after any fault, s"]
    return table(header, rows)


def soak_table(output: str) -> Table:
    readings = [ast.literal_eval(match[0]) for match in _find_all(SOAK_READING, output)]
    warm, last = readings[1], readings[-1]
    rows = []
    for role in SOAKED_ROLES:
        warm_mb, *_ = warm[role]
        last_mb, *_ = last[role]
        rows.append([role, number(warm_mb, digits=1), number(last_mb, digits=1)])
    return table(["Resident memory", "after warming up, MB", "at the end, MB"], rows)


def overload_table(output: str) -> Table:
    (summary,) = _find_all(OVERLOAD_SUMMARY, output)
    rows = [
        ["Requests refused", number(int(summary["refused"]))],
        ["Time to refuse, median, ms", number(float(summary["median"]), digits=1)],
        ["Time to refuse, max, ms", number(float(summary["max"]), digits=1)],
    ]
    return table(["At ten times capacity", ""], rows)


def main() -> None:
    parts = ["chaos", "soak", "overload"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    args = parser.parse_args()
    if "chaos" in args.parts:
        publish("chaos", chaos_table(run_test("test_chaos.py")), runs=1)
    if "soak" in args.parts:
        publish("soak", soak_table(run_test("test_soak.py", "memory")), runs=1)
    if "overload" in args.parts:
        publish("overload", overload_table(run_test("test_soak.py", "capacity")), runs=1)


if __name__ == "__main__":
    main()
