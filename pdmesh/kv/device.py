"""Orders work on a GPU with streams and events. On a CPU all of this does nothing.

Steps run on the device's default stream, and staging on a stream of its own. Each ends by
waiting for its own event, and only then is a peer told to read. So a transfer follows the work
that it needs, and never waits for the step after that.
"""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

HIGH_PRIORITY = -1
"""CUDA runs streams with lower numbers first."""


def to_device(x: Tensor, device: torch.device) -> Tensor:
    """Copies to a GPU through pinned memory, so that the caller doesn't wait for the stream."""
    if device.type == "cuda":
        return x.pin_memory().to(device, non_blocking=True)
    return x.to(device)


def synchronize_stream(device: torch.device) -> None:
    """Returns once this thread's stream has finished all the work queued on it."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).record_event().synchronize()


class SideStream:
    """A high-priority stream, on which staging doesn't queue behind model steps."""

    def __init__(self, device: torch.device) -> None:
        self._stream = None
        if device.type == "cuda":
            self._stream = torch.cuda.Stream(device, HIGH_PRIORITY)  # type: ignore[no-untyped-call]

    def __call__(self) -> AbstractContextManager[object]:
        """Returns a context in which this thread's work goes to the side stream."""
        return torch.cuda.stream(self._stream) if self._stream else nullcontext()
