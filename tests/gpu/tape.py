"""Stands in for a CUDA graph where there is no GPU."""

from contextlib import ExitStack
from functools import partial
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from pdmesh.layers import parallel

COLLECTIVES = [
    (parallel, "_all_gather"),
    (parallel, "_reduce_scatter"),
    (torch.distributed, "all_gather"),
]


def shares_memory(result, source):
    view = result if isinstance(result, torch.Tensor) else result[0]
    return view.untyped_storage().data_ptr() == source.untyped_storage().data_ptr()


class Tape(TorchDispatchMode):
    """It repeats the recorded operations on the same memory, without the Python around them."""

    def __init__(self):
        super().__init__()
        self.operations = []
        self.is_recording = False

    def __torch_dispatch__(self, operation, types, values=(), options=None):
        assert "lift_fresh" not in str(operation), "a graph can't copy from the host"
        assert "_local_scalar" not in str(operation), "a graph can't wait for the device"
        run = partial(operation, *values, **options or {})
        result = run()
        if not (operation.is_view and shares_memory(result, values[0])):
            self.operations.append(lambda: result.copy_(run()))
        return result

    def launch(self, kernel, grid, *values, **sizes):
        self.record_whole(kernel[grid], *values, **sizes)

    def record_whole(self, function, *values, **options):
        """Records a call that writes into its arguments, and none of what it does inside."""
        run = partial(function, *values, **options)
        if self.is_recording:
            self.operations.append(run)
        with _disable_current_modes():
            run()

    def capture(self, function):
        operations = []
        self.operations = operations
        self.is_recording = True
        with ExitStack() as patches, self:
            for module, name in COLLECTIVES:
                recorded = partial(self.record_whole, getattr(module, name))
                patches.enter_context(mock.patch.object(module, name, recorded))
            result = function()
        self.is_recording = False

        def replay():
            for operation in operations:
                operation()
            return result

        return replay
