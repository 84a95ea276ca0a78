"""The errors and warnings about a recipe, and what became of each key of an srt-slurm recipe."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Literal, Self

from pdmesh.errors import StartupError

log = logging.getLogger(__name__)

KeyStatus = Literal["mapped", "irrelevant", "unsupported"]


@dataclass(frozen=True)
class Cause:
    """What several warnings may share. A file has one warning for each cause."""

    summary: str
    """A list of the subjects can follow this sentence."""
    subject: str
    """The key or the group that one of the warnings is about."""


@dataclass(frozen=True)
class Finding:
    severity: Literal["error", "warning"]
    rule: str
    line: int
    """The line is 0 for a value that came from the command line."""
    message: str
    remedy: str
    cause: Cause | None = None
    other_lines: tuple[int, ...] = ()
    """The further lines on which a warning's cause shows."""

    @classmethod
    def error(cls, rule: str, line: int, message: str, remedy: str) -> Self:
        return cls("error", rule, line, message, remedy)

    @classmethod
    def warning(
        cls, rule: str, line: int, message: str, remedy: str, cause: Cause | None = None
    ) -> Self:
        return cls("warning", rule, line, message, remedy, cause)

    def describe(self, file: str) -> str:
        lines = ", ".join(map(str, self.other_lines))
        also = f" (also on line{'s' if len(self.other_lines) > 1 else ''} {lines})" if lines else ""
        text = f"{self.severity}: {self.message}{also}; {self.remedy} [{self.rule}]"
        if self.line:
            return f"{file}:{self.line}: {text}"
        return f"{file}: {text}" if file else text


def _merged(warnings: list[Finding]) -> Finding:
    """Makes one of the warnings of a cause, which come in the order of their lines."""
    first = next((each for each in warnings if each.line), warnings[0])
    merged = replace(first, other_lines=tuple(sorted({w.line for w in warnings} - {0, first.line})))
    subjects = dict.fromkeys(each.cause.subject for each in warnings if each.cause)
    if first.cause and len(subjects) > 1:
        message = f"{first.cause.summary}: {', '.join(subjects)}"
        return replace(merged, message=message, remedy=f"for each, {first.remedy}")
    return merged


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
        return sorted([*self.errors, *self.warnings], key=attrgetter("line"))

    @property
    def errors(self) -> list[Finding]:
        return self._of_severity("error")

    @property
    def warnings(self) -> list[Finding]:
        """There is one for each cause, however many roles and variants have it."""
        by_cause: dict[tuple[str, str, str], list[Finding]] = {}
        for warning in self._of_severity("warning"):
            cause = warning.cause.summary if warning.cause else warning.message
            by_cause.setdefault((warning.rule, cause, warning.remedy), []).append(warning)
        return list(map(_merged, by_cause.values()))

    def _of_severity(self, severity: str) -> list[Finding]:
        found = [finding for finding in self.found if finding.severity == severity]
        return sorted(found, key=attrgetter("line"))


def report(findings: Findings, file: str = "") -> None:
    """Logs the warnings, and then refuses to start if there are errors, naming all of them."""
    for finding in findings.warnings:
        log.warning("%s", finding.describe(file).replace("warning: ", "", 1))
    if findings.errors:
        raise StartupError("\n".join(error.describe(file) for error in findings.errors))
