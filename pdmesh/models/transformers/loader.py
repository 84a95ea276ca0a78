"""Has transformers load a checkpoint, moves the model to pdmesh's kernels, and checks it."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import GenerationConfig, PreTrainedModel

from pdmesh.checkpoint.tensors import TensorHeader, all_headers, main_float_type
from pdmesh.kernels.base import Kernels
from pdmesh.layers.forward_batch import MakeAttention
from pdmesh.models.refusal import TRY_VLLM, UnsupportedModelError, failing_as
from pdmesh.models.transformers import kernel_layers
from pdmesh.models.transformers.check import StartupCheck
from pdmesh.models.transformers.config import read_architecture
from pdmesh.models.transformers.model import TransformersModel
from pdmesh.models.transformers.spec import TransformersSpec

log = logging.getLogger(__name__)

HALF_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16}


@torch.no_grad()
def load(
    folder: Path,
    spec: TransformersSpec,
    kernels: Kernels,
    attention: MakeAttention,
    weight_dtype: str,
    progress: Callable[[range], Iterable[int]],
) -> TransformersModel:
    """Raises UnsupportedModelError."""
    model = _from_checkpoint(folder, spec, kernels.dtype)
    is_rounded = weight_dtype != "auto" or kernels.product_dtype is not torch.float32
    check = StartupCheck(model, spec, is_rounded)
    with failing_as("it doesn't run on pdmesh's kernels", TRY_VLLM):
        layers = kernel_layers.KernelLayers(model, spec.kernel_layers, kernels, weight_dtype)
        modules = list(model.modules())
        for index in progress(range(len(modules))):
            layers.take_over(modules[index])
        nn.Module.to(model, kernels.device)
        kernels.count_weight_bytes(sum(weight.nbytes for weight in model.parameters()))
        served = TransformersModel(model, spec, kernels, attention)
        difference = check.compare(served, kernels)
    message = "transformers computes %s, within %.1g of its plain forward pass"
    log.info(message, type(model).__name__, difference)
    return served


def _from_checkpoint(folder: Path, spec: TransformersSpec, dtype: torch.dtype) -> PreTrainedModel:
    """Returns the model on the CPU, in `dtype`, except that its kernel layers may be narrower."""
    model_class, config = read_architecture(spec.config)
    headers = list(all_headers(folder))
    if not spec.config.get("quantization_config"):
        _refuse_scales(headers)
    with failing_as("transformers can't load its weights"), _keeping_stored_type(headers, dtype):
        loaded: Any = model_class.from_pretrained(
            folder,
            config=config,
            dtype=dtype,
            attn_implementation="eager",
            experts_implementation="eager",
            generation_config=GenerationConfig(),  # type: ignore[no-untyped-call]
            use_kernels=False,
            use_safetensors=True,
            local_files_only=True,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    model: PreTrainedModel = loaded[0]
    _refuse_random_weights(loaded[1], spec)
    model.requires_grad_(False)
    for name in spec.unused_modules:
        model.set_submodule(name, nn.Module())
    # What stays in torch is copied, so that the checkpoint's files don't stay mapped.
    kernel_names = set(spec.kernel_layers)
    for name, module in model.named_modules():
        weights = [] if name in kernel_names else list(module.parameters(recurse=False))
        for weight in weights:
            weight.data = weight.data.to(torch.promote_types(weight.dtype, dtype), copy=True)
        for buffer in module.buffers(recurse=False):
            buffer.data = buffer.data.clone()
    return model


def _refuse_scales(headers: list[TensorHeader]) -> None:
    """transformers would ignore them, and take FP8 codes for the weights themselves."""
    for header in headers:
        if header.dtype.startswith("F8") or header.name.endswith((".k_scale", ".v_scale")):
            raise UnsupportedModelError(
                f"tensor {header.name} is quantised or a scale, and config.json has no "
                "quantization_config",
                TRY_VLLM,
            )


def _refuse_random_weights(report: dict[str, Any], spec: TransformersSpec) -> None:
    """transformers gives random values to any weight that it couldn't load."""
    unused = tuple(f"{name}." for name in spec.unused_modules)
    if missing := [name for name in report["missing_keys"] if not name.startswith(unused)]:
        raise UnsupportedModelError(f"its checkpoint has no tensor for {min(missing)}")
    if report["mismatched_keys"]:
        name, stored_shape, shape = min(report["mismatched_keys"])
        raise UnsupportedModelError(
            f"tensor {name} is {tuple(stored_shape)}, and config.json calls for {tuple(shape)}"
        )


@contextmanager
def _keeping_stored_type(headers: list[TensorHeader], dtype: torch.dtype) -> Iterator[None]:
    """Keeps the large matrices of a float32 model in the 16 bits that they are stored in.

    transformers loads each weight in the type that it has in the empty model. Loading the whole
    model in 16 bits instead would also round the constants that it computes.
    """
    stored = HALF_TYPES.get(main_float_type(headers))
    float32_sizes = {math.prod(header.shape) for header in headers if header.dtype == "F32"}

    def narrow(module: nn.Module, name: str, weight: nn.Parameter) -> Any:
        """Returns the parameter that takes the weight's place, or None to keep the weight."""
        # An experts module can't be recognised until it is complete.
        is_experts = weight.ndim == 3 and name.endswith("_proj")
        is_matrix = weight.ndim == 2 and kernel_layers.suits(module)
        if weight.is_meta and (is_experts or is_matrix) and weight.numel() not in float32_sizes:
            return nn.Parameter(weight.to(stored), requires_grad=False)
        return None

    is_narrower = stored is not None and dtype is torch.float32
    with register_module_parameter_registration_hook(narrow) if is_narrower else nullcontext():
        yield
