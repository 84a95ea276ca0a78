"""Copies between ranges of a registered region and the bytes of a message."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from pdmesh.kv.device import SideStream, synchronize_stream, to_device


class RegionCopier(Protocol):
    def gather(self, parts: Sequence[slice]) -> bytes: ...

    def scatter(self, parts: Sequence[slice], data: bytes) -> None:
        """The bytes may land at any time until `wait` returns."""

    def wait(self) -> None: ...


class HostCopier:
    def __init__(self, region: Tensor) -> None:
        self._region = region.numpy()

    def gather(self, parts: Sequence[slice]) -> bytes:
        return b"".join(self._region[part].data for part in parts)

    def scatter(self, parts: Sequence[slice], data: bytes) -> None:
        unwritten = np.frombuffer(data, dtype=np.uint8)
        for part in parts:
            length = part.stop - part.start
            self._region[part] = unwritten[:length]
            unwritten = unwritten[length:]

    def wait(self) -> None:
        """The bytes have landed already."""


class DeviceCopier:
    """A message crosses the bus in one copy, on a stream that doesn't queue behind model steps."""

    def __init__(self, region: Tensor) -> None:
        self._region = region
        self._side_stream = SideStream(region.device)

    def gather(self, parts: Sequence[slice]) -> bytes:
        with self._own_stream():
            return torch.cat([self._region[part] for part in parts]).cpu().numpy().tobytes()

    def scatter(self, parts: Sequence[slice], data: bytes) -> None:
        targets = [self._region[part] for part in parts]
        on_host = torch.frombuffer(bytearray(data), dtype=torch.uint8)
        with self._own_stream():
            arrived = to_device(on_host, self._region.device)
            torch.split_with_sizes_copy(arrived, [len(each) for each in targets], out=targets)

    def wait(self) -> None:
        with self._own_stream():
            synchronize_stream(self._region.device)

    def _own_stream(self) -> AbstractContextManager[object]:
        if self._region.is_cuda:
            # vLLM's ranks don't set each thread's device, which would then be the first GPU.
            torch.cuda.set_device(self._region.device)
        return self._side_stream()


def copier_for(region: Tensor) -> RegionCopier:
    return HostCopier(region) if region.is_cpu else DeviceCopier(region)
