"""Compiles the Triton kernels at published models' shapes, for a GPU that needn't be present."""

import argparse
import itertools

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from pdmesh.kernels.gpu.kernels import TritonKernels
from pdmesh.kv.geometry import CacheGroup, Geometry, GroupKind, KvDtype, Layout
from pdmesh.kv.memory import KvMemory
from pdmesh.kv.spans import TokenSpan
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


def compiling_launch(target, shared_bytes):
    backend = make_backend(target)

    def launch(kernel, grid, *values, **sizes):
        """Specialises the kernel on its arguments, as a real launch does."""
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        options, *source = kernel._pack_args(backend, sizes, *bind(*values, **sizes))
        compiled = triton.compile(ASTSource(kernel, *source), target, options.__dict__)
        print(kernel.__name__, len(compiled.kernel), "bytes;", compiled.metadata.shared, "shared")
        assert compiled.metadata.shared <= shared_bytes, sizes

    return launch


def launch_every_kernel(kernels, shape, layout, kv_dtype):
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
    for view, scales in zip(kv_memory.views[0], kv_memory.scales[0], strict=True):
        kernels.copy_tokens([Copy(Slab(view, [0], 0, 9), Slab(view, [1], 0, 9), scales)])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("--all", action="store_true", help="every shape, layout and type")
    args = parser.parse_args()
    cases = [("llama", Layout.NHD, KvDtype.BFLOAT16)]
    if args.all:
        cases = [(*pair, KvDtype.BFLOAT16) for pair in itertools.product(SHAPES, Layout)]
        cases += [(shape, Layout.NHD, KvDtype.FP8_E4M3) for shape in SHAPES]
        cases += [("smollm2", Layout.NHD, KvDtype.FLOAT32)]
    for shape, layout, kv_dtype in cases:
        dtype = torch.float32 if kv_dtype is KvDtype.FLOAT32 else torch.bfloat16
        kernels = TritonKernels(torch.device("cpu"), dtype)
        kernels.launch = compiling_launch(*TARGETS[args.target])
        launch_every_kernel(kernels, shape, layout, kv_dtype)


if __name__ == "__main__":
    main()
