"""The one place where a kernel is started, so that a test can record or compile it instead."""

import threading
from contextlib import nullcontext
from typing import Any, Protocol

import triton

_interpreter_lock = threading.Lock()
"""Triton's interpreter patches `triton.language` during a launch, so threads must take turns."""


class Launch(Protocol):
    def __call__(self, kernel: Any, grid: tuple[int, ...], *values: Any, **sizes: int) -> None: ...


def is_interpreted() -> bool:
    return bool(triton.knobs.runtime.interpret)


def run(kernel: Any, grid: tuple[int, ...], *values: Any, **sizes: int) -> None:
    """Launches the kernel, unless the grid is empty."""
    if all(grid):
        with _interpreter_lock if is_interpreted() else nullcontext():
            kernel[grid](*values, **sizes)
