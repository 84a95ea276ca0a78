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
from pdmesh.kv.views import FP8, dtype_name

FLOAT_TYPES = (torch.float32, torch.bfloat16, torch.float16)
FP4_GROUP = 16
"""In NVFP4, this many consecutive inputs share a scale."""


def _as_slice(indices: range) -> slice:
    return slice(indices.start, indices.stop)


def _ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def _open_file(path: Path) -> Any:
    try:
        return safe_open(path, "pt")
    except (SafetensorError, OSError) as error:
        raise StartupError(f"can't read {path}: {error}") from None


class CheckpointTensors:
    """The tensors that it returns map the files, so only the parts that get copied are read."""

    def __init__(self, folder: Path, scale_block: tuple[int, int] = (128, 128)) -> None:
        self._folder = folder
        self._block_rows, self._block_columns = scale_block
        self._open = functools.cache(_open_file)
        self._locations: dict[str, tuple[Path, str]] = {}
        """Each tensor's file and its name there, by its `text_name`."""
        for path in weight_files(folder):
            for stored_name in _open_file(path).keys():  # noqa: SIM118
                self._locations[text_name(stored_name)] = path, stored_name

    def unmap(self) -> None:
        """Closes the files, so that what has been read doesn't stay resident beside its copy."""
        self._open.cache_clear()

    def __contains__(self, name: str) -> bool:
        return name in self._locations

    def _read(self, name: str) -> Tensor:
        if name not in self._locations:
            raise StartupError(f"the checkpoint in {self._folder} has no tensor {name}")
        path, stored_name = self._locations[name]
        tensor: Tensor = self._open(path).get_tensor(stored_name)
        return tensor

    def get(self, name: str, *shape: int, dtypes: tuple[torch.dtype, ...] = FLOAT_TYPES) -> Tensor:
        """Returns a tensor, and refuses one with another shape or type."""
        tensor = self._read(name)
        if tensor.shape != shape or tensor.dtype not in dtypes:
            wanted = " or ".join(dtype_name(dtype) for dtype in dtypes)
            raise StartupError(
                f"tensor {name} in {self._folder} is {tensor.dtype} {tuple(tensor.shape)}, and "
                f"config.json calls for {shape} in {wanted}"
            )
        return tensor

    def scale(self, name: str) -> float:
        """Returns the value of a one-element tensor."""
        tensor = self._read(name)
        if tensor.numel() != 1 or not 0 < float(tensor) < math.inf:
            raise StartupError(f"tensor {name} in {self._folder} must be one positive number")
        return float(tensor)

    def optional_scale(self, *names: str) -> float:
        """Returns the first of these scales that the checkpoint has, or 1 if it has none."""
        for name in names:
            if name in self:
                return self.scale(name)
        return 1.0

    def matrix(
        self,
        name: str,
        num_outputs: int,
        num_inputs: int,
        rows: range | None = None,
        columns: range | None = None,
        row_scales: Tensor | None = None,
    ) -> Matrix:
        """Returns some rows and columns of a linear layer's weight, by default all of them.

        `row_scales`, as [output, group of inputs], replace the scales of an FP8 layer's blocks.
        """
        rows = range(num_outputs) if rows is None else rows
        columns = range(num_inputs) if columns is None else columns
        if f"{name}.pre_quant_scale" in self:
            raise StartupError(
                f"{name} in {self._folder} has a pre_quant_scale, which pdmesh can't apply"
            )
        weight_name = self._weight_name(name)
        dtype = self._read(weight_name).dtype
        if dtype is torch.uint8:
            return self._nvfp4_matrix(name, num_outputs, num_inputs, rows, columns)
        if dtype is not FP8:
            weight = self.get(weight_name, num_outputs, num_inputs)
            return weight[_as_slice(rows), _as_slice(columns)]
        codes = self.get(weight_name, num_outputs, num_inputs, dtypes=(FP8,)).view(torch.uint8)
        codes = codes[_as_slice(rows), _as_slice(columns)]
        if row_scales is None:
            row_scales = self._fp8_scales(name, num_outputs, num_inputs)
        group_size = self._block_columns if row_scales.shape[1] > 1 else columns.stop
        group_size, scales = _shard_scales(row_scales, group_size, rows, columns)
        return Quantised(8, group_size, codes, scales, torch.ones(len(rows)))

    def _weight_name(self, name: str) -> str:
        packed_name = f"{name}.weight_packed"
        return packed_name if packed_name in self else f"{name}.weight"

    def _nvfp4_matrix(
        self, name: str, num_outputs: int, num_inputs: int, rows: range, columns: range
    ) -> Quantised:
        weight_name = self._weight_name(name)
        packed = self.get(weight_name, num_outputs, num_inputs // 2, dtypes=(torch.uint8,))
        byte_columns = slice(columns.start // 2, _ceil_div(columns.stop, 2))
        codes = unpack_nibbles(packed[_as_slice(rows), byte_columns])
        codes = codes.narrow(1, columns.start % 2, len(columns))
        num_groups = _ceil_div(num_inputs, FP4_GROUP)
        all_scales = self.get(f"{name}.weight_scale", num_outputs, num_groups, dtypes=(FP8,))
        if weight_name.endswith("_packed"):
            global_scale = 1 / self.scale(f"{name}.weight_global_scale")
        else:
            global_scale = self.scale(f"{name}.weight_scale_2")
        group_size, scales = _shard_scales(all_scales, FP4_GROUP, rows, columns)
        return Quantised(4, group_size, codes, scales, torch.full([len(rows)], global_scale))

    def _fp8_scales(self, name: str, num_outputs: int, num_inputs: int) -> Tensor:
        """Returns an FP8 layer's scales as [output, group of inputs], however they are stored."""
        scale_name = f"{name}.weight_scale"
        if scale_name not in self:
            scale_name = f"{name}.weight_scale_inv"
        shape = self._read(scale_name).shape
        is_by_tensor_or_row = shape in [(), (1,), (num_outputs,), (num_outputs, 1)]
        if is_by_tensor_or_row:
            return self.get(scale_name, *shape).float().view(-1, 1).expand(num_outputs, 1)
        by_block = self.get(
            scale_name,
            _ceil_div(num_outputs, self._block_rows),
            _ceil_div(num_inputs, self._block_columns),
        )
        return by_block.float().repeat_interleave(self._block_rows, 0)[:num_outputs]

    def scales_by_chunk(
        self, name: str, num_chunks: int, chunk_rows: int, num_inputs: int
    ) -> Tensor | None:
        """Returns `row_scales` for a layer whose chunks of rows were each quantised on their own.

        Returns None if the layer's scales don't have the shape for that.
        """
        scale_name = f"{name}.weight_scale_inv"
        num_blocks = _ceil_div(chunk_rows, self._block_rows)
        shape = (num_chunks * num_blocks, _ceil_div(num_inputs, self._block_columns))
        if scale_name not in self or self._read(scale_name).shape != shape:
            return None
        by_block = self.get(scale_name, *shape).float().view(num_chunks, num_blocks, -1)
        return by_block.repeat_interleave(self._block_rows, 1)[:, :chunk_rows].flatten(0, 1)

    def scales_by_head(
        self, names: tuple[str, str], num_heads: int, dims: tuple[int, int], num_inputs: int
    ) -> tuple[Tensor, Tensor] | tuple[None, None]:
        """Returns `row_scales` for K and V, if each head's K and V were quantised as one matrix.

        A head's last FP8 block of K then runs on into its V. Such a checkpoint is recognised by
        K having more blocks than its size calls for.
        """
        key_name, value_name = (f"{name}.weight_scale_inv" for name in names)
        key_dim, value_dim = dims
        block_rows = self._block_rows
        key_blocks = _ceil_div(key_dim, block_rows)
        value_blocks = _ceil_div(key_dim + value_dim, block_rows) - key_blocks
        if key_name not in self or self._read(key_name).shape[:1] != (num_heads * key_blocks,):
            return None, None
        if num_heads * key_blocks == _ceil_div(num_heads * key_dim, block_rows):
            return None, None
        num_groups = _ceil_div(num_inputs, self._block_columns)

        def by_head(name: str, num_blocks: int) -> Tensor:
            scales = self.get(name, num_heads * num_blocks, num_groups)
            return scales.view(num_heads, num_blocks, num_groups)

        by_block = torch.cat([by_head(key_name, key_blocks), by_head(value_name, value_blocks)], 1)
        by_row = by_block.float().repeat_interleave(block_rows, 1)[:, : key_dim + value_dim]
        key_scales, value_scales = by_row.split_with_sizes(dims, 1)
        return key_scales.flatten(0, 1), value_scales.flatten(0, 1)


def _shard_scales(
    scales: Tensor, group_size: int, rows: range, columns: range
) -> tuple[int, Tensor]:
    """Returns a shard's group size and scales, from a whole layer's [output, group of inputs].

    A shard that starts within a group gets smaller groups, each with its own copy of a scale.
    """
    shard_group_size = math.gcd(group_size, columns.start) if scales.shape[1] > 1 else group_size
    groups = torch.arange(columns.start, columns.stop, shard_group_size) // group_size
    return shard_group_size, scales[_as_slice(rows)][:, groups]
