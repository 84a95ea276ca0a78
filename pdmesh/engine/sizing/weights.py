"""Estimates the memory that a model's weights take once loaded, from the checkpoint's headers.

It follows what the layers load and how the kernels store it. It leaves out padding, and takes the
smaller size wherever it can't tell, so that the estimate never exceeds the largest rank's bytes.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pdmesh.checkpoint.tensors import (
    FLOAT_BYTES,
    TensorHeader,
    all_headers,
    main_float_type,
    text_name,
)
from pdmesh.config.settings import PrefillSettings, WorkerSettings
from pdmesh.layers.specs import AttentionSpec, DeltaSpec, LayerSpec
from pdmesh.models.select import AnySpec
from pdmesh.models.spec import ModelSpec
from pdmesh.models.transformers.spec import TransformersSpec

FLOAT32_BYTES = 4
HALF_BYTES = 2
INT8_GROUP = 64
INT4_GROUP = 32
FP4_GROUP = 16
"""This many of a row's inputs share a scale. The kernels' own constants would bring in torch."""

MATRIX_ENDINGS = (".weight", ".weight_packed", ".experts.gate_up_proj", ".experts.down_proj")
VECTOR_ENDINGS = (".weight", "bias", ".A_log", ".sinks")
"""Other tensors are either scales, which are counted with their matrix, or are never loaded."""
ROUTERS = (".mlp.gate.", ".router.layer.")
EXPERTS = (".experts.", ".input_linear.", ".output_linear.")
LATENT_UP_PROJECTION = ".kv_b_proj."
VOCABULARY = ("model.embed_tokens.", "lm_head.")
UNSPLIT_MATRICES = (*ROUTERS, ".q_a_proj.", ".kv_a_proj_with_mqa.")
KV_PROJECTIONS = (".k_proj.", ".v_proj.")


@dataclass(frozen=True)
class WeightBytes:
    """Each figure is a sum over the ranks that split it, and so includes their copies."""

    dense: int
    """All but the routed experts. The ranks of one replica split these."""
    experts: int
    """The routed experts. All `tensor_parallel_size` ranks split these."""


def estimate_weight_bytes(
    settings: WorkerSettings, spec: AnySpec, folder: Path, on_cpu: bool
) -> WeightBytes:
    """`spec` has an MTP head only if this worker loads the head."""
    if isinstance(spec, ModelSpec):
        return _Estimator(settings, spec, folder, on_cpu).estimate()
    return WeightBytes(_transformers_bytes(settings, spec, folder, on_cpu), experts=0)


def _compute_bytes(settings: WorkerSettings, on_cpu: bool) -> int:
    """The native kernels keep their small tensors in float32, whatever their products' type."""
    is_float32 = settings.dtype == "float32" or (settings.dtype == "auto" and on_cpu)
    return FLOAT32_BYTES if is_float32 or _is_native_bfloat16(settings, on_cpu) else HALF_BYTES


def _is_native_bfloat16(settings: WorkerSettings, on_cpu: bool) -> bool:
    is_native = on_cpu and settings.attention_backend in ("auto", "native")
    return is_native and settings.dtype == "bfloat16"


def _integer_row_bytes(num_columns: int, weight_dtype: str) -> int:
    """A row is its codes, and a scale for each group of them."""
    if weight_dtype == "int4":
        return num_columns // 2 + HALF_BYTES * math.ceil(num_columns / INT4_GROUP)
    return num_columns + FLOAT32_BYTES * math.ceil(num_columns / INT8_GROUP)


def _transformers_bytes(
    settings: WorkerSettings, spec: TransformersSpec, folder: Path, on_cpu: bool
) -> int:
    compute_bytes = _compute_bytes(settings, on_cpu)
    kernel_bytes: float = min(compute_bytes, FLOAT_BYTES[main_float_type(all_headers(folder))])
    if settings.weight_dtype != "auto":
        kernel_bytes = _integer_row_bytes(INT8_GROUP, settings.weight_dtype) / INT8_GROUP
    elif _is_native_bfloat16(settings, on_cpu):
        kernel_bytes = HALF_BYTES
    return int(spec.num_kernel_weights * kernel_bytes) + spec.num_other_weights * compute_bytes


class _Estimator:
    def __init__(
        self, settings: WorkerSettings, spec: ModelSpec, folder: Path, on_cpu: bool
    ) -> None:
        self._settings = settings
        self._spec = spec
        self._num_ranks = settings.ranks_per_replica
        self._headers = {text_name(header.name): header for header in all_headers(folder)}
        self._compute_bytes = _compute_bytes(settings, on_cpu)
        self._rounds_to_bfloat16 = _is_native_bfloat16(settings, on_cpu)
        backend = settings.attention_backend
        self._uses_triton = backend == "triton" or (backend == "auto" and not on_cpu)

    def estimate(self) -> WeightBytes:
        dense = self._rope_bytes() * self._num_ranks
        experts = 0
        layer_of = dict(self._loaded_prefixes())
        for name, header in self._headers.items():
            prefix = next((prefix for prefix in _prefixes_of(name) if prefix in layer_of), None)
            if prefix is None:
                continue
            num_bytes = self._tensor_bytes(name, header)
            if _has_any(name, EXPERTS):
                experts += num_bytes
            else:
                dense += num_bytes * self._num_copies(name, header, layer_of[prefix])
        return WeightBytes(dense, experts)

    def _loaded_prefixes(self) -> Iterator[tuple[str, LayerSpec | None]]:
        """Yields the prefix of each module that the worker loads, with its layer if it has one."""
        spec = self._spec
        yield "model.embed_tokens", None
        yield "model.norm", None
        if not spec.config.tie_word_embeddings:
            yield "lm_head", None
        for mtp in spec.mtp_layers:
            for name in (mtp.embedding_norm, mtp.hidden_norm, mtp.projection, mtp.final_norm):
                yield name, None
        # Prefill loads only as much of an MTP head's layer as fills the head's cache.
        is_prefill = isinstance(self._settings, PrefillSettings)
        for index, layer in enumerate(spec.all_layers):
            modules = ["input_layernorm", "self_attn", "linear_attn"]
            if index < len(spec.layers) or not is_prefill:
                modules += [layer.mlp_norm, layer.mlp_name]
            for module in modules:
                yield f"{layer.prefix}.{module}", layer

    def _num_copies(self, name: str, header: TensorHeader, layer: LayerSpec | None) -> int:
        """Returns how many of a replica's ranks hold each part of a tensor."""
        is_norm = len(header.shape) == 1 and name.endswith(".weight")
        is_head_projection = any(
            name.startswith(f"{mtp.projection}.") for mtp in self._spec.mtp_layers
        )
        if is_norm or is_head_projection or _has_any(name, UNSPLIT_MATRICES):
            return self._num_ranks
        if layer and isinstance(layer.mixer, AttentionSpec) and _has_any(name, KV_PROJECTIONS):
            return max(1, self._num_ranks // layer.mixer.num_kv_heads)
        return 1

    def _tensor_bytes(self, name: str, header: TensorHeader) -> int:
        if len(header.shape) <= 1 or name.endswith(".conv1d.weight"):
            is_loaded = name.endswith(VECTOR_ENDINGS)
            return math.prod(header.shape) * self._compute_bytes if is_loaded else 0
        return self._matrix_bytes(name, header) if name.endswith(MATRIX_ENDINGS) else 0

    def _matrix_bytes(self, name: str, header: TensorHeader) -> int:
        num_rows = math.prod(header.shape[:-1])
        is_fp4 = header.dtype == "U8"
        num_columns = 2 * header.shape[-1] if is_fp4 else header.shape[-1]
        num_weights = num_rows * num_columns
        stored_bytes = FLOAT_BYTES.get(header.dtype)
        weight_dtype = self._settings.weight_dtype
        # These two are dequantised as they load, and are never rounded to integers.
        if _has_any(name, ROUTERS):
            return num_weights * self._float_weight_bytes(FLOAT32_BYTES)
        if self._rounds_to_bfloat16 and (stored_bytes or LATENT_UP_PROJECTION in name):
            stored_bytes = HALF_BYTES
        if LATENT_UP_PROJECTION in name:
            return num_weights * (stored_bytes or FLOAT32_BYTES)
        if stored_bytes and weight_dtype == "auto":
            return num_weights * self._float_weight_bytes(stored_bytes)

        # A quantised row is its codes, a scale for each group of them, and a scale of its own.
        if stored_bytes:
            own_dtype = "int8" if name.startswith(VOCABULARY) else weight_dtype
            row_bytes = _integer_row_bytes(num_columns, own_dtype)
            if self._settings.activation_dtype == "int8":  # That layout leaves out the row's scale.
                return num_rows * row_bytes
        elif is_fp4:
            row_bytes = num_columns // 2 + math.ceil(num_columns / FP4_GROUP)
        else:
            row_bytes = num_columns + FLOAT32_BYTES * self._fp8_scales_per_row(name)
        return num_rows * (row_bytes + FLOAT32_BYTES)

    def _float_weight_bytes(self, stored_bytes: int) -> int:
        """Triton's kernels narrow floats to the compute type, and the others keep them."""
        return min(stored_bytes, self._compute_bytes) if self._uses_triton else stored_bytes

    def _fp8_scales_per_row(self, name: str) -> int:
        """Each row of a block gets its own copy of the block's scale."""
        scales = self._headers.get(f"{name}_scale") or self._headers.get(f"{name}_scale_inv")
        return scales.shape[1] if scales and len(scales.shape) == 2 else 1

    def _rope_bytes(self) -> int:
        """Each rank computes one table for each kind of RoPE, as long as the context."""
        tables = set()
        for layer in self._spec.all_layers:
            mixer = layer.mixer
            if not isinstance(mixer, DeltaSpec):
                head_dim = mixer.key_dim if isinstance(mixer, AttentionSpec) else mixer.rotary_dim
                tables.add((mixer.rope, int(head_dim * mixer.rope.partial_rotary_factor)))
        context_length = self._settings.context_length or self._spec.context_length
        return context_length * sum(width for _, width in tables) * self._compute_bytes


def _prefixes_of(name: str) -> Iterator[str]:
    """For "a.b.c", yields "a.b" and then "a"."""
    while name := name.rpartition(".")[0]:
        yield name


def _has_any(name: str, parts: tuple[str, ...]) -> bool:
    return any(part in name for part in parts)
