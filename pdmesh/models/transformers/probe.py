"""Runs a model without its weights, to learn what it caches and what it asks of attention."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.utils import parametrize
from transformers import PreTrainedModel

from pdmesh.checkpoint.limits import limits_of
from pdmesh.kv.geometry import CacheGroup
from pdmesh.models.families import architecture_of
from pdmesh.models.refusal import TRY_VLLM, UnsupportedModelError, failing_as
from pdmesh.models.transformers import kernel_layers
from pdmesh.models.transformers.attention import OWN_ATTENTION, Mask, attending, take_over_attention
from pdmesh.models.transformers.config import (
    Architecture,
    check_layers,
    choose_context_length,
    read_architecture,
)
from pdmesh.models.transformers.spec import SHARED_ARCHITECTURES, TransformersSpec

HONOURED_ARGUMENTS = {"scaling", "softcap", "s_aux", "sliding_window", "is_causal"}
BOOKKEEPING_ARGUMENTS = {"position_ids", "return_dict", "logits_to_keep"}
"""Models pass these on to attention, which doesn't depend on them."""
ONLY_ON_VLLM = {"bloom", "falcon", "mpt", "qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"}
"""Of the types whose layers this back end refuses, a vLLM worker serves these. It too refuses
other recurrent states, and chunked and sparse attention."""
SPECIAL_TOKEN_KEYS = ("_token_id", "_token_index")


def describe(model: str, keys: Mapping[str, Any], context_length: int | None) -> TransformersSpec:
    """Raises UnsupportedModelError. `keys` is config.json, and `context_length` the setting."""
    architecture = read_architecture(keys)
    with _naming_vllm(architecture):
        check_layers(architecture)
    context_length = choose_context_length(architecture.config, context_length)
    with failing_as("its vocabulary can't be read"):
        vocab_size = limits_of(keys).vocab_size
    with failing_as("transformers can't build it"), torch.device("meta"):
        module = architecture.model_class(architecture.config).train(False)
    with _naming_vllm(architecture), failing_as("it doesn't run on pdmesh's attention"):
        probe = _Probe(module, context_length or 2)
        # A prompt may have any token, and a model that fails on one must fail here.
        logits = probe.run([0, vocab_size - 1, *special_token_ids(keys, vocab_size)])
        if not probe.caches:
            raise UnsupportedModelError(OWN_ATTENTION)
    if not context_length:
        raise UnsupportedModelError("config.json gives no context length", "set --context-length")
    if logits.shape[-1] != vocab_size:
        raise UnsupportedModelError(
            f"it gives {logits.shape[-1]} logits, and config.json's vocab_size is {vocab_size}"
        )
    return TransformersSpec(
        model=model,
        config=keys,
        kv_form=_kv_form(keys),
        vocab_size=vocab_size,
        context_length=context_length,
        caches=tuple(probe.caches),
        backbone=probe.backbone,
        unused_modules=tuple(probe.unused_modules),
        kernel_layers=tuple(probe.kernel_layers),
        num_kernel_weights=probe.count_weights(in_kernels=True),
        num_other_weights=probe.count_weights(in_kernels=False),
    )


@contextmanager
def _naming_vllm(architecture: Architecture) -> Iterator[None]:
    try:
        yield
    except UnsupportedModelError as error:
        if architecture.config.get_text_config(decoder=True).model_type in ONLY_ON_VLLM:
            raise UnsupportedModelError(str(error), TRY_VLLM) from None
        raise


def special_token_ids(keys: Mapping[str, Any], vocab_size: int) -> list[int]:
    """Returns the tokens that config.json names, such as the one that stands for an image."""
    named = [value for key, value in keys.items() if key.endswith(SPECIAL_TOKEN_KEYS)]
    return [value for value in named if isinstance(value, int) and 0 <= value < vocab_size]


def _kv_form(keys: Mapping[str, Any]) -> str:
    """A release of transformers may change what a model caches, such as the order in its keys."""
    if architecture_of(keys) in SHARED_ARCHITECTURES and not keys.get("quantization_config"):
        return ""
    return "transformers-" + ".".join(transformers.__version__.split(".")[:2])


def _hollow(tensor: Tensor) -> Tensor:
    """Returns zeros of the same shape. A matrix takes no memory, and a vector can be written to."""
    stored_shape = tensor.shape if tensor.ndim == 1 else ()
    return torch.zeros(stored_shape, dtype=tensor.dtype).expand(tensor.shape)


class _Watched(nn.Module):
    """As a parametrization, it reports each read of a module's parameter."""

    def __init__(self, on_read: Callable[[], None]) -> None:
        super().__init__()
        self._on_read = on_read

    def forward(self, weight: Tensor) -> Tensor:
        self._on_read()
        return weight


class _Probe:
    """It takes a model on the meta device, and leaves it of no use for anything else."""

    def __init__(self, model: PreTrainedModel, context_length: int) -> None:
        self._model = model
        self._context_length = context_length
        self._modules = dict(model.named_modules())
        self._weights = {
            name: dict(module.named_parameters(recurse=False))
            for name, module in self._modules.items()
        }
        self._candidates = [
            name for name, module in self._modules.items() if kernel_layers.suits(module)
        ]
        self._called: set[str] = set()
        self._read_from_outside: set[str] = set()
        self._num_tokens = 0
        self.caches: list[CacheGroup] = []
        self.backbone = ""
        self._make_hollow()
        take_over_attention(model)

    def _make_hollow(self) -> None:
        for module in self._modules.values():
            for name, weight in list(module.named_parameters(recurse=False)):
                setattr(module, name, nn.Parameter(_hollow(weight), requires_grad=False))
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, _hollow(buffer))
        for name in self._candidates:
            module = self._modules[name]
            module.forward = kernel_layers.zero_forward(module)
            watched = _Watched(lambda name=name: self._read_from_outside.add(name))  # type: ignore[misc]
            for weight_name in self._weights[name]:
                parametrize.register_parametrization(module, weight_name, watched, unsafe=True)
        self._read_from_outside.clear()

    @torch.inference_mode()
    def run(self, token_ids: list[int]) -> Tensor:
        """Returns the logits of these tokens, the first at the context's end."""
        self._num_tokens = len(token_ids)
        positions = [self._context_length - 1] + [0] * (len(token_ids) - 1)
        with ExitStack() as hooks, attending(self._attend):
            for name, module in self._modules.items():
                hooks.enter_context(module.register_forward_hook(self._on_return(name)))
            output = self._model(
                input_ids=torch.tensor(token_ids)[:, None],
                position_ids=torch.tensor(positions)[:, None],
                # This hides nothing. With it, masks can be asked about the whole context.
                attention_mask=torch.tensor(True).expand(len(token_ids), self._context_length),
                use_cache=False,
            )
        logits: Tensor = output.logits
        return logits

    def _on_return(self, name: str) -> Callable[..., None]:
        def hook(module: nn.Module, inputs: object, output: object) -> None:
            if isinstance(module, nn.Conv1d):
                raise UnsupportedModelError("it has convolutions over earlier tokens")
            self._called.add(name)
            # The outermost module returns last.
            if name and getattr(output, "last_hidden_state", None) is not None:
                self.backbone = name

        return hook

    def _attend(
        self, module: nn.Module, qkv: Sequence[Tensor], mask: object, arguments: dict[str, Any]
    ) -> Tensor:
        query, key, value = qkv
        if any((x.ndim, x.shape[0], x.shape[2]) != (4, self._num_tokens, 1) for x in qkv):
            raise UnsupportedModelError("its attention has other keys than one for each token")
        if key.shape[1] != value.shape[1] or query.shape[1] % key.shape[1]:
            raise UnsupportedModelError("its query, key and value heads don't form equal groups")
        window = _window_of(mask, self._context_length)
        _check_arguments(arguments, window)
        self.caches.append(CacheGroup(1, key.shape[1], key.shape[3], value.shape[3], window))
        return query.new_zeros((self._num_tokens, 1, query.shape[1], value.shape[3]))

    @property
    def unused_modules(self) -> list[str]:
        unused: list[str] = []
        for name, module in self._modules.items():
            is_model = name and isinstance(module, PreTrainedModel)
            has_run = is_model and any(_is_within(each, [name]) for each in self._called)
            if is_model and not has_run and not _is_within(name, unused):
                unused.append(name)
        return unused

    @property
    def kernel_layers(self) -> list[str]:
        """A layer whose weight other code reads must keep it, and so stays in torch."""
        unused = self.unused_modules
        used = [name for name in self._candidates if not _is_within(name, unused)]
        return [name for name in used if name not in self._read_from_outside]

    def count_weights(self, in_kernels: bool) -> int:
        """Tied weights count once."""
        kernel_names = set(self.kernel_layers)
        unused = self.unused_modules
        sizes: dict[int, int] = {}
        for name, weights in self._weights.items():
            if (name in kernel_names) == in_kernels and not _is_within(name, unused):
                sizes |= {id(weight): weight.numel() for weight in weights.values()}
        return sum(sizes.values())


def _is_within(name: str, ancestors: list[str]) -> bool:
    return any(f"{name}.".startswith(f"{ancestor}.") for ancestor in ancestors)


def _window_of(mask: object, context_length: int) -> int:
    """Returns the mask's window, or 0 if it is plainly causal. Any other mask is refused."""
    if not isinstance(mask, Mask):
        raise UnsupportedModelError("it builds its own attention mask")
    window = mask.local_size or 0
    span = window or context_length
    # A mask is tried around the start, and around each of the first ends of a window or a chunk.
    positions = torch.tensor([i * span + near for i in range(4) for near in range(-3, 4)])
    positions = positions.clamp(0, context_length - 1)
    queries = positions[:, None]
    zero = torch.tensor(0)
    found = mask.is_visible(zero, zero, queries, positions)
    expected = positions <= queries
    if window:
        expected &= positions > queries - window
    if (found & (positions > queries)).any():
        raise UnsupportedModelError("its attention looks at later tokens, as an encoder's does")
    if not torch.equal(found.expand_as(expected), expected):
        raise UnsupportedModelError("its attention mask is neither causal nor a sliding window")
    return window


def _check_arguments(arguments: dict[str, Any], window: int) -> None:
    for name, value in arguments.items():
        is_unset = value is None or (isinstance(value, bool | float | int) and not value)
        if not (is_unset or name in HONOURED_ARGUMENTS | BOOKKEEPING_ARGUMENTS):
            reason = f"its attention takes {name}, which pdmesh's attention lacks"
            raise UnsupportedModelError(reason)
    if (stated := arguments.get("sliding_window")) and stated != window:
        reason = f"its attention is given a window of {stated}, and its mask has {window or 'none'}"
        raise UnsupportedModelError(reason)
