"""Compiles the Triton kernels at published models' shapes, for a GPU that needn't be present."""

import argparse
import itertools

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from pdmesh.kernels.base import DeltaGates
from pdmesh.kernels.experts import GatedMlp, Routing
from pdmesh.kernels.gpu.kernels import TritonKernels
from pdmesh.kernels.gpu.product_kernels import MatrixFormat
from pdmesh.kernels.gpu.products import MatrixStack, SortedRows, tiles_for
from pdmesh.kernels.matrix import Quantised
from pdmesh.kernels.quantise import to_int4
from pdmesh.kv.geometry import CacheGroup, Geometry, GroupKind, KvDtype, Layout
from pdmesh.kv.memory import KvMemory
from pdmesh.kv.spans import Segment, TokenSpan
from pdmesh.kv.views import Copy, Slab

# Each target comes with the bytes of shared memory that a program may use on it.
TARGETS = {
    "sm_90": (GPUTarget("cuda", 90, 32), 227 << 10),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 64 << 10),
}
# Each model has its number of query heads, and its cache group.
SHAPES = {
    "llama": (32, CacheGroup(1, 8, 128, 128)),
    "smollm2": (9, CacheGroup(1, 3, 64, 64)),
    "qwen3.5": (32, CacheGroup(1, 2, 256, 256)),
    "mimo": (64, CacheGroup(1, 8, 192, 128, window=128)),
    "deepseek": (128, CacheGroup(1, 1, 576, 512, kind=GroupKind.LATENT)),
}
# Each model has its hidden size, its experts' number and size, and its routing.
MIXTURES = {
    "qwen3.5": (4096, 512, 1024, Routing(top_k=10)),
    "mimo": (4096, 256, 2048, Routing(top_k=8, bias=torch.zeros(256))),
    "deepseek": (7168, 256, 2048, Routing(8, True, 8, 4, 2.5, torch.zeros(256))),
}
# Each format has its bits, whether it is of integers, its group, and its codes' and scales' types.
FORMATS = {
    "fp8": (8, False, 128, torch.uint8, torch.float32),
    "nvfp4": (4, False, 16, torch.uint8, torch.uint8),
    "int8": (8, True, 64, torch.int8, torch.float32),
    "int4": (4, True, 32, torch.int8, torch.bfloat16),
    "floats": (0, False, 1 << 20, torch.bfloat16, None),
}


def compiling_launch(target, shared_bytes):
    backend = make_backend(target)

    def launch(kernel, grid, *values, **sizes):
        """Specialises the kernel on its arguments, as a real launch does."""
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        options, *source = kernel._pack_args(backend, sizes, *bind(*values, **sizes))
        compiled = triton.compile(ASTSource(kernel, *source), target, options.__dict__)
        print(kernel.__name__, len(compiled.kernel), "bytes;", compiled.metadata.shared, "shared")
        assert compiled.metadata.shared <= shared_bytes, sizes
        for value in values:  # The kernel hasn't run, and torch may take its output as indices.
            if isinstance(value, torch.Tensor) and value.dtype is torch.int32:
                value.zero_()

    return launch


def launch_attention(kernels, shape, layout, kv_dtype):
    heads, group = SHAPES[shape]
    kv_memory = KvMemory(Geometry(16, layout, kv_dtype, (group,)), [4], kernels.device)
    cache = kv_memory.layers[0][0]
    for rows in (1, 40):
        q = torch.zeros(rows, heads, group.key_dim, dtype=kernels.dtype)
        k = torch.zeros(rows, group.num_heads, group.key_dim, dtype=kernels.dtype)
        v = torch.zeros(rows, group.num_heads, group.value_dim, dtype=kernels.dtype)
        sinks = q[0, :, 0].clone() if group.window else None
        attention = kernels.attention([TokenSpan(0, rows, [range(4)])], 16)
        attention.write(cache, k, None if group.kind is GroupKind.LATENT else v)
        attention.attend(cache, q, 0.1, sinks, soft_cap=50.0 if group.window else 0.0)
    kernels.rotate(kernels.rms_norm(q, q[0, 0], 1e-6), q[:, 0, :64])
    kernels.gated_linear(*torch.zeros(2, 2048, group.key_dim))(q[:, 0])
    drafts = kernels.refillable_attention(4, 16, 4, span_rows=4)
    drafts.attend(cache, q[:4], 0.1, sinks)
    kernels.sigmoid_gate(q.flatten(1), q.flatten(1))
    for view, scales in zip(kv_memory.views[0], kv_memory.scales[0], strict=True):
        kernels.copy_tokens([Copy(Slab(view, [0], 0, 9), Slab(view, [1], 0, 9), scales)])


def launch_delta_net(kernels, state_dtype):
    """The shapes are Qwen3.5-397B's."""
    conv = CacheGroup(1, 64, 3 * 128, 0, kind=GroupKind.STATE, dtype=KvDtype.BFLOAT16)
    ssm = CacheGroup(1, 64, 128 * 128, 0, kind=GroupKind.STATE, dtype=state_dtype)
    geometry = Geometry(16, Layout.NHD, KvDtype.BFLOAT16, (conv, ssm))
    (conv_state,), (ssm_state,) = KvMemory(geometry, [1], kernels.device).layers
    for rows in (1, 40):
        recurrence = kernels.recurrence([Segment(0, rows, 0, 0)])
        v = torch.zeros(rows, 64, 128, dtype=kernels.dtype)
        recurrence.convolve(conv_state, v, v.new_zeros(4, 64, 128))
    gates = DeltaGates(torch.zeros(rows, 64), torch.zeros(64), torch.zeros(rows, 64))
    recurrence.delta(ssm_state, (v[:, :16], v[:, :16], v), gates)


def launch_routing(kernels, mixture):
    """The experts are given a size of 16 here, which only their products depend on."""
    hidden, num_experts, _, routing = MIXTURES[mixture]
    weight = torch.zeros(16, hidden)
    expert = GatedMlp(kernels.gated_linear(weight, weight), kernels.linear(weight.T))
    experts = kernels.experts(dict.fromkeys(range(num_experts), expert), hidden, num_experts)
    x = torch.zeros(1, hidden, dtype=kernels.dtype)
    choices = kernels.router(torch.zeros(num_experts, hidden), routing)(x)
    experts(x, *choices)


def launch_products(kernels, mixture, form, tiles):
    """Nothing is read, so a tensor of one element stands for each stack of weights."""
    hidden, num_experts, size, _ = MIXTURES[mixture]
    bits, is_integer, group, codes_dtype, scales_dtype = FORMATS[form]
    scales = [torch.zeros(1, dtype=scales_dtype), torch.zeros(1)] if bits else [None, None]
    tensors = torch.zeros(1, dtype=codes_dtype), *scales, None
    numbers = torch.zeros(num_experts, dtype=torch.int32)
    x = torch.zeros(1, hidden, dtype=kernels.dtype)

    def stack(*shape):
        return MatrixStack(MatrixFormat(*shape, bits, is_integer, group), tensors)

    for tile in tiles:
        gate_up = stack(num_experts, 2 * size, hidden, True)
        gated = gate_up.multiply(kernels.launch, x, tile, SortedRows(1, numbers, numbers))
        down = stack(num_experts, hidden, size, False)
        down.multiply(kernels.launch, gated, tile, SortedRows(1, numbers))
        stack(1, hidden, hidden, False).multiply(kernels.launch, x, tile, residual=x)


def launch_rare_branches(kernels):
    """The interpreter accepts more than the compiler does, so every branch must be compiled."""
    x = torch.zeros(2, 3, 301, dtype=kernels.dtype)
    weight = torch.ones(37, 301)
    ragged_blocks = Quantised(8, 24, weight.byte(), torch.ones(37, 13), torch.ones(37))
    for matrix in ragged_blocks, to_int4(weight):
        kernels.gated_linear(matrix, matrix, bias=torch.zeros(74))(x)
    groups_of_one = Routing(2, normalise=False, num_groups=37, top_groups=3, bias=torch.zeros(37))
    kernels.router(weight, groups_of_one)(x[0])
    kernels.rms_norm(x[..., :24], x[0, 0, :24], 1e-6)
    kernels.sigmoid_gate(x[0], x[0, :, :1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("--all", action="store_true", help="every shape, layout and type")
    args = parser.parse_args()
    TritonKernels.launch = staticmethod(compiling_launch(*TARGETS[args.target]))
    kernels = TritonKernels(torch.device("cpu"), torch.bfloat16)
    tiles = tiles_for(kernels.dtype)
    launch_delta_net(kernels, KvDtype.FLOAT32)
    if not args.all:
        launch_attention(kernels, "llama", Layout.NHD, KvDtype.BFLOAT16)
        launch_routing(kernels, "deepseek")
        launch_products(kernels, "deepseek", "fp8", tiles[:1])
        return

    launch_delta_net(kernels, KvDtype.BFLOAT16)
    launch_rare_branches(kernels)
    for mixture in MIXTURES:
        launch_routing(kernels, mixture)
    published = itertools.product(MIXTURES, ["fp8", "nvfp4"])
    for mixture, form in [*published, *itertools.product(["qwen3.5"], ["int8", "int4", "floats"])]:
        launch_products(kernels, mixture, form, tiles)
    for shape in SHAPES:
        for layout in Layout:
            launch_attention(kernels, shape, layout, KvDtype.BFLOAT16)
        launch_attention(kernels, shape, Layout.NHD, KvDtype.FP8_E4M3)
    wide = TritonKernels(torch.device("cpu"), torch.float32)
    launch_attention(wide, "smollm2", Layout.NHD, KvDtype.FLOAT32)
    launch_products(wide, "qwen3.5", "fp8", tiles_for(wide.dtype))


if __name__ == "__main__":
    main()
