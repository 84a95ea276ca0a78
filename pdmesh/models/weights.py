"""Reads tensors from a checkpoint's safetensors files, sharded or not."""

import math
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from pdmesh.checkpoint.files import weight_files
from pdmesh.errors import StartupError

FLOAT_TYPES = (torch.float32, torch.bfloat16, torch.float16)


class Weights:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._paths: dict[str, Path] = {}
        for path in weight_files(folder):
            try:
                with safe_open(path, "pt") as file:
                    self._paths |= dict.fromkeys(file.keys(), path)
            except (SafetensorError, OSError) as error:
                raise StartupError(f"can't read {path}: {error}") from None

    def get(self, name: str, *shape: int) -> Tensor:
        """The tensor as stored. It maps its file until dropped, so keep only copies."""
        if name not in self._paths:
            raise StartupError(f"the checkpoint in {self._folder} has no tensor {name}")
        with safe_open(self._paths[name], "pt") as file:
            tensor: Tensor = file.get_tensor(name)
        if tensor.shape != shape or tensor.dtype not in FLOAT_TYPES:
            raise StartupError(
                f"tensor {name} in {self._folder} is {tensor.dtype} {tuple(tensor.shape)}, and "
                f"config.json calls for {shape} in float32, bfloat16 or float16"
            )
        return tensor

    def outputs(
        self, prefix: str, parts: dict[str, tuple[int, range]], inputs: int, bias: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Weight and bias of one layer that computes some outputs of each named layer.

        `parts` gives each one's number of outputs, and those wanted.
        """

        def joined(kind: str, *shape: int) -> Tensor:
            return torch.cat(
                [
                    self.get(f"{prefix}.{name}.{kind}", count, *shape)[part.start : part.stop]
                    for name, (count, part) in parts.items()
                ]
            )

        return joined("weight", inputs), joined("bias") if bias else None

    def inputs(
        self, name: str, outputs: int, inputs: int, part: range, bias: bool
    ) -> tuple[Tensor, Tensor | None]:
        """A layer's weight for some of its inputs. The part that starts at 0 has the bias."""
        weight = self.get(f"{name}.weight", outputs, inputs)[:, part.start : part.stop]
        has_bias = bias and not part.start
        return weight.contiguous(), self.get(f"{name}.bias", outputs) if has_bias else None

    def scale(self, *names: str) -> float:
        """The first of these one-element tensors that the checkpoint has, or 1."""
        for name in names:
            if name in self._paths:
                with safe_open(self._paths[name], "pt") as file:
                    tensor = file.get_tensor(name)
                if tensor.numel() != 1 or not 0 < float(tensor) < math.inf:
                    raise StartupError(
                        f"tensor {name} in {self._folder} must be one positive number"
                    )
                return float(tensor)
        return 1.0
