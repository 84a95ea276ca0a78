"""Quantises checkpoints in the published formats, and dequantises them without pdmesh."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file

from tests.support.loaded import edit_config

FP8 = torch.float8_e4m3fn
BLOCK = (32, 24)  # At this size a tiny model has several blocks, and some are ragged.
FP8_MAX = 448
FP4_MAX = 6
FP4_GROUP = 16


def e2m1(code):
    """Returns the value of a 4-bit float."""
    sign = -1 if code & 8 else 1
    exponent = code >> 1 & 3
    mantissa = code & 1
    if exponent == 0:
        return sign * mantissa / 2
    return sign * 2.0 ** (exponent - 1) * (1 + mantissa / 2)


def fp8(weight, block, scale_name):
    """Returns the tensors to store, and the exact weight that they stand for."""
    codes = torch.empty(weight.shape, dtype=FP8)
    exact = torch.empty(weight.shape)
    scales = torch.empty([-(-size // step) for size, step in zip(weight.shape, block, strict=True)])
    for i, j in itertools.product(*map(range, scales.shape)):
        at = slice(i * block[0], (i + 1) * block[0]), slice(j * block[1], (j + 1) * block[1])
        slack = 1 + (i + 2 * j) % 5  # This makes each scale differ from its neighbours'.
        scales[i, j] = weight[at].abs().max().clamp(min=1e-6) / FP8_MAX * slack
        codes[at] = (weight[at] / scales[i, j]).to(FP8)
        exact[at] = codes[at].float() * scales[i, j]
    if block == weight.shape and scale_name == "weight_scale":
        scales = scales.squeeze()
    return {"weight": codes, scale_name: scales}, exact


def nvfp4(weight, by_modelopt):
    """Returns the tensors to store, and the exact weight that they stand for."""
    groups = weight.view(len(weight), -1, FP4_GROUP)
    global_scale = weight.abs().max() / FP4_MAX / FP8_MAX
    scales = (groups.abs().amax(2) / FP4_MAX / global_scale).clamp(min=2**-6).to(FP8)
    values = torch.tensor([e2m1(code) for code in range(16)])
    steps = scales.float()[:, :, None] * global_scale
    codes = ((groups / steps)[..., None] - values).abs().argmin(3)
    pairs = codes.view(len(weight), -1, 2)
    packed = (pairs[..., 0] + 16 * pairs[..., 1]).to(torch.uint8)
    exact = (values[codes] * steps).flatten(1)
    if by_modelopt:
        stored = {"weight": packed, "weight_scale_2": global_scale}
    else:
        stored = {"weight_packed": packed, "weight_global_scale": 1 / global_scale[None]}
    return stored | {"weight_scale": scales}, exact


def halves(matrix):
    """Returns the first and the second half of a matrix's rows, whether or not it is quantised."""
    if isinstance(matrix, torch.Tensor):
        return matrix.chunk(2)
    parts = zip(
        matrix.codes.chunk(2), matrix.scales.chunk(2), matrix.row_scales.chunk(2), strict=True
    )
    return [type(matrix)(matrix.bits, matrix.group, *part) for part in parts]


class Format(NamedTuple):
    quantise: Callable
    quantization_config: dict


FORMATS = {
    "fp8-blocks": Format(
        lambda w: fp8(w, BLOCK, "weight_scale_inv"),
        {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": BLOCK,
        },
    ),
    "fp8-rows": Format(
        lambda w: fp8(w, (1, w.shape[1]), "weight_scale"),
        {"quant_method": "compressed-tensors", "format": "float-quantized"},
    ),
    "fp8-whole": Format(
        lambda w: fp8(w, w.shape, "weight_scale"),
        {"quant_method": "modelopt", "quant_algo": "FP8"},
    ),
    "nvfp4-modelopt": Format(
        lambda w: nvfp4(w, by_modelopt=True),
        {"quant_method": "modelopt", "quant_algo": "NVFP4"},
    ),
    "nvfp4-packed": Format(
        lambda w: nvfp4(w, by_modelopt=False),
        {"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"},
    ),
}


def save(source, folder, form):
    """Returns a quantised copy of the checkpoint, and a copy in the floats that it stands for."""
    quantise, stated = FORMATS[form]
    quantised = edit_config(
        source, folder / "quantised", lambda config: config.update(quantization_config=stated)
    )
    floats = edit_config(source, folder / "floats", lambda _: None)
    stored = load_file(source / "model.safetensors")
    exact = load_file(source / "model.safetensors")
    for name, weight in list(stored.items()):
        is_linear = name.endswith(("proj.weight", "qkv.weight", "_z.weight", "mqa.weight"))
        if not is_linear or "visual" in name:
            continue
        if "fp4" in form and weight.shape[1] % FP4_GROUP:
            continue
        tensors, exact[name] = quantise(stored.pop(name).float())
        stored |= {name.removesuffix("weight") + key: x for key, x in tensors.items()}
    save_file(stored, quantised / "model.safetensors", {"format": "pt"})
    save_file(exact, floats / "model.safetensors", {"format": "pt"})
    return quantised, floats
