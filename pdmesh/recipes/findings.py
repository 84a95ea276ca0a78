"""What is wrong with a recipe, and what became of each key of a foreign one."""

import logging
from dataclasses import dataclass, field
from typing import Literal

from pdmesh.errors import StartupError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Finding:
    severity: Literal["error", "warning"]
    rule: str
    line: int
    """Zero for what came from the command line."""
    message: str
    remedy: str

    def describe(self, file: str) -> str:
        place = f"{file}:{self.line}: " if self.line else f"{file}: " if file else ""
        return f"{place}{self.severity}: {self.message}; {self.remedy} [{self.rule}]"


@dataclass(frozen=True)
class KeyReport:
    key: str
    line: int
    status: Literal["mapped", "irrelevant", "unsupported"]
    detail: str
    """Where it went, or why it went nowhere."""


class UnreadableError(Exception):
    """Nothing more can be said about the file until this is mended."""

    def __init__(self, rule: str, line: int, message: str, remedy: str) -> None:
        super().__init__(message)
        self.finding = Finding("error", rule, line, message, remedy)


@dataclass
class Findings:
    """In order, and each once, however many variants share it."""

    found: dict[Finding, None] = field(default_factory=dict)
    keys: dict[KeyReport, None] = field(default_factory=dict)

    def error(self, rule: str, line: int, message: str, remedy: str) -> None:
        self.found[Finding("error", rule, line, message, remedy)] = None

    def warn(self, rule: str, line: int, message: str, remedy: str) -> None:
        self.found[Finding("warning", rule, line, message, remedy)] = None

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.by_line if finding.severity == "error"]

    @property
    def by_line(self) -> list[Finding]:
        return sorted(self.found, key=lambda finding: finding.line)


def report(findings: Findings, file: str = "") -> None:
    """At a start: logs the warnings, and raises with every error."""
    for finding in findings.by_line:
        if finding.severity == "warning":
            log.warning("%s", finding.describe(file).replace("warning: ", "", 1))
    if findings.errors:
        raise StartupError("\n".join(error.describe(file) for error in findings.errors))
