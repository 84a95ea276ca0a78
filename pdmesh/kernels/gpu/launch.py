"""The one place where a kernel is started, so that a test can record or compile it instead."""

import threading
from contextlib import nullcontext
from typing import Any, Protocol

import triton

_interpreter = threading.Lock()
"""It patches `triton.language` for the length of a launch, so threads must take turns."""


class Launch(Protocol):
    def __call__(self, kernel: Any, grid: tuple[int, ...], *values: Any, **sizes: int) -> None: ...


def is_interpreted() -> bool:
    return bool(triton.knobs.runtime.interpret)


def run(kernel: Any, grid: tuple[int, ...], *values: Any, **sizes: int) -> None:
    if all(grid):
        with _interpreter if is_interpreted() else nullcontext():
            kernel[grid](*values, **sizes)
