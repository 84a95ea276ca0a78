import pytest
import torch
from safetensors.torch import save_file

from pdmesh.errors import StartupError
from pdmesh.kernels.reference import TorchKernels
from pdmesh.models.weights import Weights
from tests.support import quantise, tiny
from tests.support.loaded import Loaded
from tests.support.quantise import BLOCK, FORMATS, FP8

REFERENCE = TorchKernels(torch.device("cpu"), torch.float32)


def stored(folder, block=BLOCK, **layers):
    tensors = {f"{name}.{key}": x for name, parts in layers.items() for key, x in parts.items()}
    save_file(tensors, folder / "model.safetensors")
    return Weights(folder, block)


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize(
    ("rows", "columns"),
    [(range(70), range(96)), (range(33, 69), range(48, 96)), (range(2, 4), range(21, 58))],
)
def test_any_part_of_a_layer_equals_its_dequantised_weights(tmp_path, builds, form, rows, columns):
    torch.manual_seed(0)
    parts, exact = FORMATS[form][0](torch.randn(70, 96))
    matrix = stored(tmp_path, layer=parts).matrix("layer", 70, 96, rows, columns)
    exact, x = exact[rows][:, columns], torch.randn(30, len(columns))
    for kernels in [REFERENCE, *builds]:
        torch.testing.assert_close(kernels.linear(matrix)(torch.eye(len(columns))).T, exact)
        gate, up = (x @ exact.T).chunk(2, 1)
        gated = kernels.gated_linear(matrix)(x)
        torch.testing.assert_close(gated, gate * gate.sigmoid() * up, atol=1e-3, rtol=1e-4)
        if kernels is not REFERENCE:
            assert torch.equal(builds[0].gated_linear(matrix)(x[-1:]), gated[-1:])


@pytest.mark.parametrize(("form", "bits"), [("fp8-blocks", 8), ("nvfp4-modelopt", 4.5)])
def test_weights_stay_quantised_in_memory(tmp_path, builds, form, bits):
    weight = torch.randn(256, 1024)
    parts, _ = (
        quantise.fp8(weight, (128, 128), "weight_scale_inv")
        if bits == 8
        else FORMATS[form][0](weight)
    )
    matrix = stored(tmp_path, (128, 128), layer=parts).matrix("layer", 256, 1024)
    for kernels in (REFERENCE, builds[0]):
        before = kernels.weight_bytes
        kernels.linear(matrix)
        assert bits <= (kernels.weight_bytes - before) * 8 / weight.numel() < bits * 1.04


@pytest.mark.parametrize(
    ("name", "form"),
    [
        *(("qwen3_5_moe", form) for form in FORMATS),
        ("deepseek", "fp8-blocks"),
        ("deepseek", "nvfp4-modelopt"),
        ("mimo", "fp8-blocks"),
    ],
)
def test_a_quantised_model_says_what_transformers_says_on_its_weights(
    checkpoint, tmp_path, name, form
):
    quantised, floats = quantise.save(checkpoint(name), tmp_path, form)
    tokens = tiny.prompt_of(40)
    expected = tiny.Reference(floats).logits(tokens)[[29, 39]]
    for backend in ("auto", "torch"):
        found = Loaded(quantised, attention_backend=backend).logits([tokens], [30, 40])
        torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


def test_blocks_may_run_from_a_heads_keys_on_into_its_values(tmp_path):
    # 4 heads of 192 and 128 rows in blocks of 128, as in MiMo-V2-Flash's full layers.
    heads = [quantise.fp8(torch.randn(320, 256), (128, 128), "scale") for _ in range(4)]

    def half(rows, blocks):
        codes = torch.cat([parts["weight"][rows] for parts, _ in heads])
        return {
            "weight": codes,
            "weight_scale_inv": torch.cat([p["scale"][blocks] for p, _ in heads]),
        }

    k, v = slice(192), slice(192, 320)
    weights = stored(tmp_path, (128, 128), k=half(k, slice(2)), v=half(v, slice(2, 3)))
    scales = weights.scales_by_head(("k", "v"), 4, (192, 128), 256)
    for name, rows, own in zip("kv", (k, v), scales, strict=True):
        exact = torch.cat([exact[rows] for _, exact in heads])
        assert torch.equal(weights.matrix(name, *exact.shape, row_scales=own).dequantise(), exact)


@pytest.mark.parametrize(
    ("parts", "message"),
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
def test_a_layer_in_any_other_form_is_refused(tmp_path, parts, message):
    with pytest.raises(StartupError, match=message):
        stored(tmp_path, layer=parts).matrix("layer", 4, 32)
