"""Products in bfloat16 and in integers: as they are defined, and equal in any batch or build."""

import logging
from collections import Counter

import pytest
import torch
from torch.nn import functional

from pdmesh.kernels import select
from pdmesh.kernels.cpu.kernels import NativeKernels
from pdmesh.kernels.cpu.precision import FLOAT32, Precision
from pdmesh.kernels.matrix import Quantised, as_floats
from pdmesh.kernels.quantise import INT4_GROUP, to_int4, to_int8
from pdmesh.kernels.reference.kernels import TorchKernels
from tests.support.builds import builds_for
from tests.support.needs import need
from tests.support.quantise import halves

CPU = torch.device("cpu")
FLOAT64_KERNELS = TorchKernels(CPU, torch.float64)
BFLOAT16 = Precision(torch.bfloat16)
INT8 = Precision(int8_activations=True)
CASES = {
    "bfloat16": (BFLOAT16, torch.Tensor.bfloat16),
    "float32 weights in bfloat16": (BFLOAT16, torch.Tensor.float),
    "int8 weights in bfloat16": (BFLOAT16, to_int8),
    "int4 weights in float32": (FLOAT32, to_int4),
    "int8 by int8": (INT8, to_int8),
    "int4 by int8": (INT8, to_int4),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def rounded_inputs(x, precision):
    if not precision.int8_activations:
        return x.to(precision.dtype).double()
    blocks = functional.pad(x, (0, -x.shape[1] % 64)).unflatten(1, (-1, 64))
    largest = blocks.abs().amax(2, keepdim=True)
    codes = (blocks.double() * (torch.tensor(127.0) / largest)).round()
    return (codes * largest / 127).flatten(1)[:, : x.shape[1]]


def rounded_weight(weight, precision):
    return weight if isinstance(weight, Quantised) else weight.to(precision.dtype)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("gated", [False, True], ids=["linear", "gated_linear"])
@pytest.mark.parametrize(("columns", "depth"), [(2, 1), (34, 17), (96, 64), (70, 288), (202, 1111)])
def test_a_product_rounds_as_defined_and_is_the_same_in_any_batch_and_build(
    case, gated, columns, depth
):
    precision, store = CASES[case]
    weight = store(torch.randn(columns, depth) / depth**0.5)
    bias = torch.randn(columns)
    x = torch.randn(61, depth)
    residual = torch.randn(61, columns // 2 if gated else columns)

    def layer_on(kernels, matrix):
        return (
            kernels.gated_linear(*halves(matrix), bias) if gated else kernels.linear(matrix, bias)
        )

    builds = builds_for(precision)
    whole = layer_on(builds[0], weight)(x, residual)
    exact_layer = layer_on(FLOAT64_KERNELS, rounded_weight(weight, precision))
    exact = exact_layer(rounded_inputs(x, precision), residual.double())
    torch.testing.assert_close(whole.double(), exact, atol=5e-5, rtol=5e-5)
    for kernels in builds:
        layer = layer_on(kernels, weight)
        for rows in [*range(1, 14), 37, 47, 61]:
            assert torch.equal(layer(x[-rows:], residual[-rows:]), whole[-rows:]), kernels.name


@pytest.mark.parametrize("case", CASES)
def test_an_embedding_lookup_returns_the_rows_of_any_layout(case):
    precision, store = CASES[case]
    whole = torch.randn(90, 160).bfloat16()
    for weight in map(store, (whole[3:73, 5:154], whole[:1, 1:65], whole.T)):
        expected = as_floats(rounded_weight(weight, precision)).float()
        ids = torch.randperm(len(expected))
        for kernels in builds_for(precision):
            assert torch.equal(kernels.linear(weight).rows(ids), expected[ids]), kernels.name


@pytest.mark.parametrize(("bits", "group", "codes"), [(8, 64, [127, -127]), (4, 32, [7, -8])])
def test_the_largest_integer_products_do_not_saturate(bits, group, codes):
    scales = torch.ones(2, 128 // group, dtype=torch.float32 if bits == 8 else torch.bfloat16)
    weights = torch.tensor(codes, dtype=torch.int8)[:, None].repeat(1, 128)
    weight = Quantised(bits, group, weights, scales, torch.ones(2))
    x = torch.tensor([[127.0], [-127.0], [0.0]]).repeat(1, 128)
    for kernels in builds_for(INT8):
        assert torch.equal(kernels.linear(weight)(x), x @ weights.float().T), kernels.name


@pytest.mark.parametrize("case", CASES)
def test_an_input_that_is_not_finite_spoils_its_own_row_and_no_other(case):
    precision, store = CASES[case]
    weight = store(torch.randn(40, 100))
    x = torch.randn(4, 100)
    x[0, 3] = torch.inf
    x[1, 99] = torch.nan
    x.view(torch.int32)[2, 70] = -1  # This NaN has every bit set.
    for kernels in builds_for(precision):
        out = kernels.linear(weight)(x)
        assert not out[:3].isfinite().any(), kernels.name
        assert out[3].isfinite().all(), kernels.name


def test_int4_leaves_less_error_than_scaling_each_group_by_its_largest_weight():
    weight = torch.randn(300, 20 * INT4_GROUP)
    groups = weight.view(-1, INT4_GROUP)
    scales = groups.gather(1, groups.abs().argmax(1, keepdim=True)) / -8
    plain_error = ((groups / scales).round().clamp(-8, 7) * scales - groups).square().mean()
    rounded = to_int4(weight)
    assert (rounded.codes.min(), rounded.codes.max()) == (-8, 7)
    assert (rounded.dequantise() - weight).square().mean() < 0.95 * plain_error


def test_int4_keeps_zeros_and_does_not_depend_on_the_order_within_a_group():
    weight = torch.randn(2000, INT4_GROUP)
    weight[5] = 0
    order = torch.randperm(INT4_GROUP)
    rounded = to_int4(weight).dequantise()
    assert not rounded[5].any()
    assert torch.equal(to_int4(weight[:, order]).dequantise(), rounded[:, order])


def select_native(precision, fallbacks):
    return select.select_kernels("attention_backend", "native", CPU, precision, 1, fallbacks)


@pytest.mark.parametrize(
    "precision", [FLOAT32, BFLOAT16, INT8], ids=["float32", "bfloat16", "int8"]
)
def test_the_best_instruction_set_passes_its_check(precision):
    fallbacks = Counter()
    assert select_native(precision, fallbacks).name == builds_for(precision)[0].name
    assert not fallbacks


@pytest.mark.parametrize(
    ("method", "reported"), [("gated_linear", "the product with"), ("attention", "attention")]
)
def test_kernels_that_differ_from_the_portable_ones_are_skipped_loudly(
    monkeypatch, caplog, method, reported
):
    best, second, *_ = builds_for(INT8)
    need(best.name != second.name, "an instruction set beyond the portable one")
    make = getattr(NativeKernels, method)

    def off_by_a_bit(function):
        return lambda *arguments: function(*arguments).nextafter(torch.tensor(0.0))

    def make_faulty(kernels, *arguments):
        made = make(kernels, *arguments)
        if kernels.name == best.name and method == "attention":
            made.attend = off_by_a_bit(made.attend)
        elif kernels.name == best.name:
            made = off_by_a_bit(made)
        return made

    monkeypatch.setattr(NativeKernels, method, make_faulty)
    fallbacks = Counter()
    assert select_native(INT8, fallbacks).name == second.name
    assert fallbacks == {"kernels": 1}
    (record,) = caplog.records
    assert record.levelno == logging.ERROR
    assert f"not using the {best.name.removeprefix('native-')} kernels: {reported}" in caplog.text
