"""Names the card and the libraries, and measures the card's peak bandwidth and arithmetic."""

import platform
from collections.abc import Callable
from importlib.metadata import version

import torch
import triton

from gpu_host import figures
from gpu_host.measurement import Measurement, time_s

REPEATS = 10


def seconds_each(measurement: Measurement, operation: Callable[[], torch.Tensor]) -> float:
    def repeat() -> None:
        for _ in range(REPEATS):
            result = operation()
        result.view(-1)[0].item()  # Reading an element waits for the device.

    return measurement.median(lambda: time_s(repeat)) / REPEATS


def main() -> None:
    measurement = Measurement.from_arguments()
    measurement.need_device()
    workload = measurement.workload
    device = workload.device
    libraries = [f"{each.__name__} {each.__version__}" for each in (torch, triton)]
    libraries.append(f"transformers {version('transformers')}")
    measurement.record("software", ", ".join([f"Python {platform.python_version()}", *libraries]))
    measurement.record("card", torch.cuda.get_device_name() if device == "cuda" else "no GPU")

    source = torch.empty(workload.copy_bytes, dtype=torch.uint8, device=device).random_()
    target = torch.empty_like(source)
    copy_s = seconds_each(measurement, lambda: target.copy_(source))
    measurement.record(figures.BANDWIDTH, 2 * workload.copy_bytes / copy_s)  # It reads and writes.

    size = workload.matrix_size
    left, right = torch.randn(2, size, size, dtype=torch.bfloat16, device=device)
    product_s = seconds_each(measurement, lambda: left @ right.T)
    measurement.record(figures.ARITHMETIC, 2 * size**3 / product_s)


if __name__ == "__main__":
    main()
