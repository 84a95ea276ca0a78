"""The forms of the `rdma_devices` setting, and the devices that it gives each GPU."""

import json
import re
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator

from pdmesh.config.values import in_turn, parse_object
from pdmesh.errors import StartupError

NAME_LIST = re.compile(r"[\w.-]+( *[,+] *[\w.-]+)*")
MAP_SUFFIX = ".json"


def _parse_map(text: str) -> dict[int, str]:
    entries = parse_object(text)
    for gpu, names in entries.items():
        if not (gpu.isdecimal() and isinstance(names, str) and NAME_LIST.fullmatch(names)):
            raise ValueError('expected GPUs\' numbers with their devices, as in {"0": "mlx5_0"}')
    return {int(gpu): names for gpu, names in entries.items()}


def _check(text: str) -> str:
    if text.startswith("{"):
        _parse_map(text)
    elif not (text.endswith(MAP_SUFFIX) or NAME_LIST.fullmatch(text)):
        raise ValueError("expected a list such as mlx5_0,mlx5_1, a JSON object or a .json file")
    return text


def _as_text(value: object) -> object:
    """A recipe may write the map as YAML."""
    return json.dumps(value) if isinstance(value, dict) else value


RdmaDevices = Annotated[str, BeforeValidator(_as_text), AfterValidator(_check)]


def _map_in(setting: str) -> dict[int, str] | None:
    """A file is read on the worker's own node."""
    if setting.startswith("{"):
        return _parse_map(setting)
    try:
        return _parse_map(Path(setting).read_text()) if setting.endswith(MAP_SUFFIX) else None
    except (OSError, ValueError) as error:
        raise StartupError(f"can't read --rdma-devices {setting}: {error}") from None


def _names(text: str) -> list[str]:
    return re.findall(r"[\w.-]+", text)


def all_devices(setting: str | None) -> list[str]:
    if setting is None:
        return []
    by_gpu = _map_in(setting)
    return _names(setting if by_gpu is None else ",".join(by_gpu.values()))


def devices_of_gpu(setting: str | None, gpu: int) -> str | None:
    """Returns them with commas between, or None if the GPU may use every device."""
    if setting is None:
        return None
    by_gpu = _map_in(setting)
    names = in_turn(setting, gpu) if by_gpu is None else by_gpu.get(gpu)
    if names is None:
        raise StartupError(f"--rdma-devices has no entry for GPU {gpu}")
    return ",".join(_names(names))
