"""The types of settings' values, and parsers for those with a syntax, such as addresses."""

import contextlib
import json
import re
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import AfterValidator, Field, SecretStr

Port = Annotated[int, Field(ge=0, le=65535)]
Count = Annotated[int, Field(gt=0, lt=2**31)]
Whole = Annotated[int, Field(ge=0, lt=2**31)]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Text = Annotated[str, Field(min_length=1)]


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    is_host = re.fullmatch(r"[\w.-]+|\[[0-9A-Fa-f:.]+(%[\w.-]+)?\]", host, re.ASCII)
    if not (is_host and re.fullmatch(r"[0-9]{1,5}", port) and 0 < int(port) < 65536):
        raise ValueError("expected HOST:PORT")
    return host.strip("[]"), int(port)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split_endpoint(text: str) -> tuple[str, int | None]:
    """Takes a HOST or a HOST:PORT."""
    with contextlib.suppress(ValueError):
        return split_address(text)
    with contextlib.suppress(ValueError):
        return split_address(f"{text}:1")[0], None
    raise ValueError("expected HOST or HOST:PORT")


def parse_ports(text: str) -> range:
    match = re.fullmatch(r"(\d+)-(\d+)", text)
    if not match or not 1024 <= int(match[1]) < int(match[2]) < 65536:
        raise ValueError("expected FIRST-LAST, rising, between 1024 and 65535")
    return range(int(match[1]), int(match[2]) + 1)


def parse_cpus(text: str) -> set[int]:
    cpus: set[int] = set()
    for part in text.split(","):
        match = re.fullmatch(r"(\d{1,4})(?:-(\d{1,4}))?", part)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise ValueError("expected a list of CPUs such as 0-3,8")
        cpus.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    return cpus


def _check_secret(secret: SecretStr) -> SecretStr:
    if not all(re.fullmatch(r"[!-~]+", key) for key in secret.get_secret_value().split(",")):
        raise ValueError("expected printable ASCII, with no spaces and no empty entry")
    return secret


def split_keys(keys: SecretStr | None) -> tuple[str, ...]:
    return tuple(keys.get_secret_value().split(",")) if keys else ()


def first_key(keys: SecretStr | None) -> str | None:
    return next(iter(split_keys(keys)), None)


def parse_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise ValueError("expected a JSON object, as text")
    return value


def parse_steps(text: str) -> range:
    match = re.fullmatch(r"(\d+)-(\d+)", text)
    if not match or int(match[1]) >= int(match[2]):
        raise ValueError("expected START-STOP, rising")
    return range(int(match[1]), int(match[2]))


def _parses_with(parse: Callable[[str], object]) -> AfterValidator:
    """Checks a text's syntax and keeps the text, so that it can be passed on as a flag."""

    def check(text: str) -> str:
        parse(text)
        return text

    return AfterValidator(check)


JsonObject = Annotated[str, AfterValidator(lambda text: json.dumps(parse_object(text)))]
StepRange = Annotated[str, _parses_with(parse_steps)]
Secret = Annotated[SecretStr, AfterValidator(_check_secret)]
Address = Annotated[str, _parses_with(split_address)]
Endpoint = Annotated[str, _parses_with(split_endpoint)]
PortRange = Annotated[str, _parses_with(parse_ports)]
CpuList = Annotated[str, _parses_with(parse_cpus)]
NumberList = Annotated[str, Field(pattern=r"^\d+(,\d+)*$")]


def in_turn(values: str | None, gpu: int) -> str | None:
    """Returns a GPU's entry in a list that the GPUs take in turn."""
    entries = values.split(",") if values else []
    return entries[gpu % len(entries)] if entries else None
