"""Reads tensors from a checkpoint's safetensors files, sharded or not."""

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

    def projection(
        self, prefix: str, outputs: dict[str, int], inputs: int, bias: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Weight and bias of one layer that does the work of all the named ones."""
        weights = [self.get(f"{prefix}.{name}.weight", n, inputs) for name, n in outputs.items()]
        if not bias:
            return torch.cat(weights), None
        biases = [self.get(f"{prefix}.{name}.bias", n) for name, n in outputs.items()]
        return torch.cat(weights), torch.cat(biases)
