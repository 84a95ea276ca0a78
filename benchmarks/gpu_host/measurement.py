"""What the measuring stages share: their arguments, their files and their way of timing."""

import argparse
import random
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from gpu_host import figures
from gpu_host.workload import INTERPRETED, ON_GPU, Batch, Shape, Workload

Prompts = list[list[int]]


@dataclass(frozen=True)
class Measurement:
    folder: Path
    workload: Workload
    model: str

    @classmethod
    def from_arguments(cls) -> Self:
        parser = argparse.ArgumentParser()
        parser.add_argument("folder", type=Path)
        parser.add_argument("--model", choices=ON_GPU.models, default="dense")
        parser.add_argument("--interpret", action="store_true")
        args = parser.parse_args()
        return cls(args.folder, INTERPRETED if args.interpret else ON_GPU, args.model)

    @property
    def shape(self) -> Shape:
        return self.workload.models[self.model]

    @property
    def checkpoint(self) -> Path:
        """Each model replaces the one before it, so that the disk holds only one."""
        return self.folder / "checkpoint"

    @property
    def answer_file(self) -> Path:
        """pdmesh's stage writes an answer here, and transformers' stage scores it."""
        return self.folder / f"{self.model}-answer.json"

    def need_device(self) -> None:
        import torch

        if self.workload.device == "cuda" and not torch.cuda.is_available():
            sys.exit(f"torch {torch.__version__} finds no GPU; without one, pass --interpret")

    def record(self, name: str, value: float | str) -> None:
        figures.record(self.folder, name, value)

    def prompts(self, batch: Batch) -> Prompts:
        generator = random.Random(batch.name)
        token_ids = range(self.shape.vocab_size)
        return [
            generator.choices(token_ids, k=batch.prompt_tokens) for _ in range(batch.num_sequences)
        ]

    def median(self, sample: Callable[[], float]) -> float:
        """The first sample is dropped, since it may have compiled or allocated."""
        sample()
        return statistics.median(sample() for _ in range(self.workload.runs))

    def record_rates(
        self,
        engine: str,
        compute_prompts: Callable[[Prompts], object],
        decode_rate: Callable[[Prompts, int], float],
    ) -> None:
        """`compute_prompts` returns once it has first tokens. `decode_rate` is given the steps."""

        def rate(batch: Batch) -> float:
            prompts = self.prompts(batch)
            if batch.decode_steps:
                return self.median(lambda: decode_rate(prompts, batch.decode_steps))
            duration_s = self.median(lambda: time_s(lambda: compute_prompts(prompts)))
            return batch.num_sequences * batch.prompt_tokens / duration_s

        for batch in self.workload.batches:
            self.record(figures.rate_name(self.model, batch.name, engine), rate(batch))


def time_s(work: Callable[[], object]) -> float:
    """`work` must itself wait for the device."""
    started = time.perf_counter()
    work()
    return time.perf_counter() - started
