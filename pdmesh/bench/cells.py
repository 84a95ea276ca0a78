"""Reads dates and numbers as data sets and spreadsheets spell them, and refuses to guess."""

import contextlib
import functools
import re
from datetime import UTC, date, datetime

ISO = re.compile(r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d\S*")
SPELLED = re.compile(
    r"(?P<date>.{6,20}?)[ T](?P<hour>\d?\d)(?P<rest>:\d\d:\d\d[.,\d]*) ?"
    r"(?:(?P<half>[AP]M)|UTC|(?P<offset>Z|[-+][\d:]+))?",
    re.IGNORECASE,
)
DATE_FORMATS = ("%Y %m %d", "%d %m %Y", "%m %d %Y", "%d %b %Y", "%b %d %Y", "%d %B %Y", "%B %d %Y")
EXAMPLE = "2023-11-16 18:15:46.68"
THOUSANDS = re.compile(r"[1-9]\d{0,2}([, \xa0\u202f]\d{3})+")
POINTS_OR_DECIMALS = re.compile(r"[1-9]\d{0,2}(\.\d{3})+")


def whole_number(value: object) -> object:
    """A count has no fraction, so a comma can only group its digits. But 2.000 may be 2."""
    if not isinstance(value, str) or value.isdigit():
        return value
    text = value.strip()
    if POINTS_OR_DECIMALS.fullmatch(text):
        raise ValueError("the point may mark decimals or thousands; write only digits")
    return re.sub(r"\D", "", text) if THOUSANDS.fullmatch(text) else _as_float(text)


def decimal_number(value: object) -> object:
    if not isinstance(value, str) or "," not in value:
        return value
    if THOUSANDS.fullmatch(value.strip()):
        raise ValueError("the comma may mark decimals or thousands; write the number without it")
    return _as_float(value)


def _as_float(text: str) -> float:
    try:
        return float(text.replace(",", "."))
    except ValueError:
        raise ValueError("expected a number") from None


def epoch_seconds(value: object) -> float:
    """A time without an offset is taken as UTC, so that no change of clocks falls in a trace."""
    text = str(value).strip()
    moment = datetime.fromisoformat(text if ISO.fullmatch(text) else _as_iso(text))
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()


def _as_iso(text: str) -> str:
    parts = SPELLED.fullmatch(text)
    if not parts:
        raise ValueError(f"expected a date and a time with seconds, such as {EXAMPLE}")
    hour = int(parts["hour"])
    if parts["half"]:
        hour = hour % 12 + (12 if parts["half"].upper() == "PM" else 0)
    return f"{_date(parts['date'])} {hour:02}{parts['rest']}{parts['offset'] or ''}"


@functools.lru_cache
def _date(text: str) -> date:
    words = " ".join(re.findall(r"\w+", text))
    readings = set()
    for date_format in DATE_FORMATS:
        with contextlib.suppress(ValueError):
            readings.add(datetime.strptime(words, date_format).date())
    if not readings:
        raise ValueError(f"expected a date with its whole year, such as {EXAMPLE}")
    if len(readings) > 1:
        first, second = sorted(readings)
        raise ValueError(f"{text} may be {first} or {second}; write the year first")
    return readings.pop()
