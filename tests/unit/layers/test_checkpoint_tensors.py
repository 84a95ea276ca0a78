"""Reading shards of FP8 and NVFP4 layers from a checkpoint."""

import pytest
import torch
from safetensors.torch import save_file

from pdmesh.errors import StartupError
from pdmesh.kernels.reference.kernels import TorchKernels
from pdmesh.layers.checkpoint_tensors import CheckpointTensors
from tests.support import quantise
from tests.support.quantise import BLOCK, FORMATS, FP8

REFERENCE = TorchKernels(torch.device("cpu"), torch.float32)


def stored(folder, block=BLOCK, **layers):
    """Saves these layers' tensors as a checkpoint, and opens it."""
    named = {}
    for name, tensors in layers.items():
        named |= {f"{name}.{key}": x for key, x in tensors.items()}
    save_file(named, folder / "model.safetensors")
    return CheckpointTensors(folder, block)


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize(
    ("rows", "columns"),
    [(range(70), range(96)), (range(33, 69), range(48, 96)), (range(2, 4), range(21, 58))],
)
def test_any_shard_of_a_quantised_layer_equals_its_dequantised_weights(
    tmp_path, builds, form, rows, columns
):
    torch.manual_seed(0)
    tensors, exact = FORMATS[form].quantise(torch.randn(70, 96))
    matrix = stored(tmp_path, layer=tensors).matrix("layer", 70, 96, rows, columns)
    exact = exact[rows][:, columns]
    x = torch.randn(30, len(columns))
    for kernels in [REFERENCE, *builds]:
        torch.testing.assert_close(kernels.linear(matrix)(torch.eye(len(columns))).T, exact)
        gate, up = (x @ exact.T).chunk(2, 1)
        gated = kernels.gated_linear(*quantise.halves(matrix))(x)
        torch.testing.assert_close(gated, gate * gate.sigmoid() * up, atol=1e-3, rtol=1e-4)
        if kernels is not REFERENCE:
            assert torch.equal(builds[0].gated_linear(*quantise.halves(matrix))(x[-1:]), gated[-1:])


@pytest.mark.parametrize(("form", "bits"), [("fp8-blocks", 8), ("nvfp4-modelopt", 4.5)])
def test_weights_stay_quantised_in_memory(tmp_path, builds, form, bits):
    weight = torch.randn(256, 1024)
    if form == "fp8-blocks":
        tensors, _ = quantise.fp8(weight, (128, 128), "weight_scale_inv")
    else:
        tensors, _ = FORMATS[form].quantise(weight)
    matrix = stored(tmp_path, (128, 128), layer=tensors).matrix("layer", 256, 1024)
    for kernels in (REFERENCE, builds[0]):
        before = kernels.weight_bytes
        kernels.linear(matrix)
        assert bits <= (kernels.weight_bytes - before) * 8 / weight.numel() < bits * 1.04


def test_fp8_blocks_may_run_from_a_heads_keys_on_into_its_values(tmp_path):
    # As in MiMo-V2-Flash's full layers, a head has 192 rows of K and 128 of V, in blocks of 128.
    heads = [quantise.fp8(torch.randn(320, 256), (128, 128), "scale") for _ in range(4)]

    def projection(rows, blocks):
        codes = torch.cat([tensors["weight"][rows] for tensors, _ in heads])
        return {
            "weight": codes,
            "weight_scale_inv": torch.cat([p["scale"][blocks] for p, _ in heads]),
        }

    k = slice(192)
    v = slice(192, 320)
    weights = stored(tmp_path, (128, 128), k=projection(k, slice(2)), v=projection(v, slice(2, 3)))
    scales = weights.scales_by_head(("k", "v"), 4, (192, 128), 256)
    for name, rows, row_scales in zip("kv", (k, v), scales, strict=True):
        exact = torch.cat([exact[rows] for _, exact in heads])
        assert torch.equal(
            weights.matrix(name, *exact.shape, row_scales=row_scales).dequantise(), exact
        )


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"weight": torch.ones(4, 32).to(FP8)}, "no tensor layer.weight_scale_inv"),
        (
            {"weight": torch.ones(4, 32).to(FP8), "weight_scale": torch.ones(2, 2)},
            r"calls for \(1, 2\)",
        ),
        (
            {"weight": torch.ones(4, 16).byte(), "weight_scale": torch.ones(4, 1).byte()},
            "in float8_e4m3fn",
        ),
        (
            {"weight": torch.ones(4, 16).byte(), "weight_scale": torch.ones(4, 2).to(FP8)},
            "weight_scale_2",
        ),
        ({"weight": torch.ones(4, 32).char()}, "is torch.int8"),
        ({"weight": torch.ones(4, 32), "pre_quant_scale": torch.ones(32)}, "has a pre_quant_scale"),
    ],
)
def test_a_layer_in_an_unsupported_format_is_refused(tmp_path, tensors, message):
    with pytest.raises(StartupError, match=message):
        stored(tmp_path, layer=tensors).matrix("layer", 4, 32)
