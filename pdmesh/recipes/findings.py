"""The errors and warnings about a recipe, and what became of each key of an srt-slurm recipe."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, Self

from pdmesh.errors import StartupError

log = logging.getLogger(__name__)

KeyStatus = Literal["mapped", "irrelevant", "unsupported"]


@dataclass(frozen=True)
class Finding:
    severity: Literal["error", "warning"]
    rule: str
    line: int
    """The line is 0 for a value that came from the command line."""
    message: str
    remedy: str

    @classmethod
    def error(cls, rule: str, line: int, message: str, remedy: str) -> Self:
        return cls("error", rule, line, message, remedy)

    @classmethod
    def warning(cls, rule: str, line: int, message: str, remedy: str) -> Self:
        return cls("warning", rule, line, message, remedy)

    def describe(self, file: str) -> str:
        text = f"{self.severity}: {self.message}; {self.remedy} [{self.rule}]"
        if self.line:
            return f"{file}:{self.line}: {text}"
        return f"{file}: {text}" if file else text


@dataclass(frozen=True)
class KeyReport:
    key: str
    line: int
    status: KeyStatus
    detail: str
    """The path that the key was mapped to, or the reason why it was not."""


class UnreadableError(Exception):
    """The rest of the file can't be checked until this error is mended."""

    def __init__(self, rule: str, line: int, message: str, remedy: str) -> None:
        super().__init__(message)
        self.finding = Finding.error(rule, line, message, remedy)


@dataclass
class Findings:
    """Both fields are ordered sets, so a finding that many variants share is kept once."""

    found: dict[Finding, None] = field(default_factory=dict)
    keys: dict[KeyReport, None] = field(default_factory=dict)

    def add(self, findings: Iterable[Finding]) -> None:
        self.found |= dict.fromkeys(findings)

    def error(self, rule: str, line: int, message: str, remedy: str) -> None:
        self.add([Finding.error(rule, line, message, remedy)])

    def warn(self, rule: str, line: int, message: str, remedy: str) -> None:
        self.add([Finding.warning(rule, line, message, remedy)])

    def add_key(self, key_report: KeyReport) -> None:
        self.keys[key_report] = None

    @property
    def by_line(self) -> list[Finding]:
        return sorted(self.found, key=lambda finding: finding.line)

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.by_line if finding.severity == "error"]

    @property
    def warnings(self) -> list[Finding]:
        return [finding for finding in self.by_line if finding.severity == "warning"]


def report(findings: Findings, file: str = "") -> None:
    """Logs the warnings, and then refuses to start if there are errors, naming all of them."""
    for finding in findings.warnings:
        log.warning("%s", finding.describe(file).replace("warning: ", "", 1))
    if findings.errors:
        raise StartupError("\n".join(error.describe(file) for error in findings.errors))
