"""Orders work on a GPU with streams and events. On a CPU all of this does nothing.

Steps run on the device's default stream, and staging on a stream of its own. Each ends by
waiting for its own event, and only then is a peer told to read. So a transfer follows the work
that it needs, and never waits for the step after that.
"""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor


def to_device(x: Tensor, device: torch.device) -> Tensor:
    """From pinned memory a copy is only queued. From any other, it waits for the stream."""
    return x.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else x.to(device)


def settle(device: torch.device) -> None:
    """Returns once this thread's stream has done all that it was told."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).record_event().synchronize()


class SideStream:
    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device, -1) if device.type == "cuda" else None  # type: ignore[no-untyped-call]

    def __call__(self) -> AbstractContextManager[object]:
        """Within it, this thread's work goes to that stream, which has priority."""
        return torch.cuda.stream(self._stream) if self._stream else nullcontext()
