"""The one place where a kernel is started, so that a test can record or compile it instead."""

from typing import Any, Protocol


class Launch(Protocol):
    def __call__(self, kernel: Any, grid: tuple[int, ...], *values: Any, **sizes: int) -> None: ...


def run(kernel: Any, grid: tuple[int, ...], *values: Any, **sizes: int) -> None:
    if all(grid):
        kernel[grid](*values, **sizes)
