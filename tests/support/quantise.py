"""Quantises checkpoints in the published formats, and dequantises them without pdmesh."""

import itertools

import torch
from safetensors.torch import load_file, save_file

from tests.support.loaded import edit_config

FP8 = torch.float8_e4m3fn
BLOCK = (32, 24)  # Small enough for a tiny model to have several, and ragged ones.


def e2m1(code):
    exponent, mantissa = code >> 1 & 3, code & 1
    return (-1) ** (code >> 3) * (
        2.0 ** (exponent - 1) * (1 + mantissa / 2) if exponent else mantissa / 2
    )


def fp8(weight, block, key):
    """The stored tensors, and the weight that they stand for."""
    codes, exact = torch.empty(weight.shape, dtype=FP8), torch.empty(weight.shape)
    scales = torch.empty([-(-size // step) for size, step in zip(weight.shape, block, strict=True)])
    for i, j in itertools.product(*map(range, scales.shape)):
        at = slice(i * block[0], (i + 1) * block[0]), slice(j * block[1], (j + 1) * block[1])
        slack = 1 + (i + 2 * j) % 5  # Makes each scale unlike its neighbours'.
        scales[i, j] = weight[at].abs().max().clamp(min=1e-6) / 448 * slack
        codes[at] = (weight[at] / scales[i, j]).to(FP8)
        exact[at] = codes[at].float() * scales[i, j]
    return {
        "weight": codes,
        key: scales.squeeze() if block == weight.shape and key == "weight_scale" else scales,
    }, exact


def nvfp4(weight, by_modelopt):
    groups, overall = weight.view(len(weight), -1, 16), weight.abs().max() / 6 / 448
    scales = (groups.abs().amax(2) / 6 / overall).clamp(min=2**-6).to(FP8)
    values = torch.tensor([e2m1(code) for code in range(16)])
    steps = scales.float()[:, :, None] * overall
    codes = ((groups / steps)[..., None] - values).abs().argmin(3)
    pairs = codes.view(len(weight), -1, 2)
    packed, exact = (
        (pairs[..., 0] + 16 * pairs[..., 1]).to(torch.uint8),
        (values[codes] * steps).flatten(1),
    )
    if by_modelopt:
        return {"weight": packed, "weight_scale": scales, "weight_scale_2": overall}, exact
    return {
        "weight_packed": packed,
        "weight_scale": scales,
        "weight_global_scale": 1 / overall[None],
    }, exact


FORMATS = {
    "fp8-blocks": (
        lambda w: fp8(w, BLOCK, "weight_scale_inv"),
        {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": BLOCK,
        },
    ),
    "fp8-rows": (
        lambda w: fp8(w, (1, w.shape[1]), "weight_scale"),
        {"quant_method": "compressed-tensors", "format": "float-quantized"},
    ),
    "fp8-whole": (
        lambda w: fp8(w, w.shape, "weight_scale"),
        {"quant_method": "modelopt", "quant_algo": "FP8"},
    ),
    "nvfp4-modelopt": (
        lambda w: nvfp4(w, True),
        {"quant_method": "modelopt", "quant_algo": "NVFP4"},
    ),
    "nvfp4-packed": (
        lambda w: nvfp4(w, False),
        {"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"},
    ),
}


def save(source, folder, form):
    """Returns a quantised copy of the checkpoint, and one in the floats that it stands for."""
    quantise, stated = FORMATS[form]
    quantised = edit_config(
        source, folder / "quantised", lambda c: c.update(quantization_config=stated)
    )
    floats = edit_config(source, folder / "floats", lambda _: None)
    stored, exact = (load_file(source / "model.safetensors") for _ in "ab")
    for name, weight in list(stored.items()):
        is_linear = name.endswith(("proj.weight", "qkv.weight", "_z.weight", "mqa.weight"))
        if is_linear and "visual" not in name and not ("fp4" in form and weight.shape[1] % 16):
            parts, exact[name] = quantise(stored.pop(name).float())
            stored |= {name.removesuffix("weight") + key: part for key, part in parts.items()}
    save_file(stored, quantised / "model.safetensors", {"format": "pt"})
    save_file(exact, floats / "model.safetensors", {"format": "pt"})
    return quantised, floats
