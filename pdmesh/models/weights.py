"""Reads tensors, or parts of them, from a checkpoint's safetensors files, sharded or not.

A linear layer's `weight` is in floats, or comes with scales:

    FP8                         `weight_scale_inv` or `weight_scale`, by block, by row or for all
    NVFP4, ModelOpt             `weight_scale`, multiplied by `weight_scale_2`
    NVFP4, compressed-tensors   `weight_scale`, divided by `weight_global_scale`; here the
                                codes are in `weight_packed`
"""

import functools
import math
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from pdmesh.checkpoint.files import weight_files
from pdmesh.checkpoint.tensors import text_name
from pdmesh.errors import StartupError
from pdmesh.kernels.matrix import Matrix, Quantised, unpack_nibbles
from pdmesh.kv.views import FP8

FLOAT_TYPES = (torch.float32, torch.bfloat16, torch.float16)
FP4_GROUP = 16


def _cut(part: range) -> slice:
    return slice(part.start, part.stop)


class Weights:
    """What it returns maps the files, and only the parts that are then copied get read."""

    def __init__(self, folder: Path, scale_block: tuple[int, int] = (128, 128)) -> None:
        self._folder = folder
        self._block_rows, self._block_columns = scale_block
        self._open = functools.cache(self._opened)
        self._places: dict[str, tuple[Path, str]] = {}
        for path in weight_files(folder):
            self._places |= {text_name(n): (path, n) for n in self._opened(path).keys()}  # noqa: SIM118

    @staticmethod
    def _opened(path: Path) -> Any:
        try:
            return safe_open(path, "pt")
        except (SafetensorError, OSError) as error:
            raise StartupError(f"can't read {path}: {error}") from None

    def unmap(self) -> None:
        """Keeps what has been read from staying resident beside its copy."""
        self._open.cache_clear()

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def _read(self, name: str) -> Tensor:
        if name not in self._places:
            raise StartupError(f"the checkpoint in {self._folder} has no tensor {name}")
        path, stored_name = self._places[name]
        tensor: Tensor = self._open(path).get_tensor(stored_name)
        return tensor

    def get(self, name: str, *shape: int, dtypes: tuple[torch.dtype, ...] = FLOAT_TYPES) -> Tensor:
        tensor = self._read(name)
        if tensor.shape != shape or tensor.dtype not in dtypes:
            wanted = " or ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
            raise StartupError(
                f"tensor {name} in {self._folder} is {tensor.dtype} {tuple(tensor.shape)}, and "
                f"config.json calls for {shape} in {wanted}"
            )
        return tensor

    def scale(self, *names: str, default: float | None = 1.0) -> float:
        """The first of these one-element tensors that the checkpoint has."""
        name = next(filter(self.__contains__, names), None)
        if name is None and default is not None:
            return default
        tensor = self._read(name or names[0])
        if tensor.numel() != 1 or not 0 < float(tensor) < math.inf:
            raise StartupError(f"tensor {name} in {self._folder} must be one positive number")
        return float(tensor)

    def matrix(
        self,
        name: str,
        outputs: int,
        inputs: int,
        rows: range | None = None,
        columns: range | None = None,
        row_scales: Tensor | None = None,
    ) -> Matrix:
        """Some rows and columns of a linear layer. `row_scales` stand in for its FP8 blocks'."""
        rows = range(outputs) if rows is None else rows
        columns = range(inputs) if columns is None else columns
        if f"{name}.pre_quant_scale" in self:
            raise StartupError(
                f"{name} in {self._folder} has a pre_quant_scale, which pdmesh can't apply"
            )
        is_packed = f"{name}.weight_packed" in self
        key = f"{name}.weight_packed" if is_packed else f"{name}.weight"
        dtype, overall = self._read(key).dtype, 1.0
        if dtype is torch.uint8:
            packed = self.get(key, outputs, inputs // 2, dtypes=(dtype,))[_cut(rows)]
            codes = unpack_nibbles(packed[:, columns.start // 2 : -(-columns.stop // 2)])
            codes, bits, group = codes.narrow(1, columns.start % 2, len(columns)), 4, FP4_GROUP
            scales = self.get(f"{name}.weight_scale", outputs, -(-inputs // group), dtypes=(FP8,))
            if is_packed:
                overall = 1 / self.scale(f"{name}.weight_global_scale", default=None)
            else:
                overall = self.scale(f"{name}.weight_scale_2", default=None)
        elif dtype is FP8:
            codes = self.get(key, outputs, inputs, dtypes=(FP8,)).view(torch.uint8)
            codes, bits = codes[_cut(rows), _cut(columns)], 8
            scales = self._fp8_scales(name, outputs, inputs) if row_scales is None else row_scales
            group = self._block_columns if scales.shape[1] > 1 else columns.stop
        else:
            return self.get(key, outputs, inputs)[_cut(rows), _cut(columns)]
        # Columns that start within a group get smaller groups, each with its own copy of a scale.
        own_group = math.gcd(group, columns.start) if scales.shape[1] > 1 else group
        scales = scales[_cut(rows)][
            :, torch.arange(columns.start, columns.stop, own_group) // group
        ]
        return Quantised(bits, own_group, codes, scales, torch.full([len(rows)], overall))

    def _fp8_scales(self, name: str, outputs: int, inputs: int) -> Tensor:
        """As [output, group of inputs]."""
        key = f"{name}.weight_scale"
        key = key if key in self else f"{name}.weight_scale_inv"
        if (scales := self._read(key)).shape in [(), (1,), (outputs,), (outputs, 1)]:
            return self.get(key, *scales.shape).float().view(-1, 1).expand(outputs, 1)
        blocks = self.get(key, -(-outputs // self._block_rows), -(-inputs // self._block_columns))
        return blocks.float().repeat_interleave(self._block_rows, 0)[:outputs]

    def scales_by_head(
        self, names: tuple[str, str], heads: int, dims: tuple[int, int], inputs: int
    ) -> list[Tensor | None]:
        """The `row_scales` of K and V, if each head's K and V were cut into FP8 blocks together.

        Then K's last block runs on into V, and K has more blocks than its size calls for.
        """
        keys, block = [f"{name}.weight_scale_inv" for name in names], self._block_rows
        key_blocks, all_blocks = -(-dims[0] // block), -(-sum(dims) // block)
        found = self._read(keys[0]).shape[:1] if keys[0] in self else ()
        if found != (heads * key_blocks,) or heads * key_blocks == -(-heads * dims[0] // block):
            return [None, None]
        groups = -(-inputs // self._block_columns)
        parts = [
            self.get(key, heads * count, groups).view(heads, count, groups)
            for key, count in zip(keys, (key_blocks, all_blocks - key_blocks), strict=True)
        ]
        by_row = torch.cat(parts, 1).float().repeat_interleave(block, 1)[:, : sum(dims)]
        return [half.flatten(0, 1) for half in by_row.split_with_sizes(dims, 1)]
