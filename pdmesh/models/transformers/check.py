"""Compares a model, as it will be served, with its own plain forward pass in transformers."""

import random
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import pairwise

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from pdmesh.kernels.base import Kernels
from pdmesh.kernels.reference.kernels import TorchKernels
from pdmesh.kv.geometry import Geometry, KvDtype, Layout
from pdmesh.kv.memory import KvMemory
from pdmesh.kv.spans import TokenSpan
from pdmesh.kv.views import dtype_name
from pdmesh.models.refusal import TRY_VLLM, UnsupportedModelError, failing_as
from pdmesh.models.transformers.model import TransformersModel
from pdmesh.models.transformers.probe import special_token_ids
from pdmesh.models.transformers.spec import TransformersSpec

NUM_TOKENS = 24
PAGE_SIZE = 16
FLOAT32_TOLERANCE = 0.001
ROUNDED_TOLERANCE = 0.5
"""These bound the share of the next token's probability that may move to other tokens. Rounding
to 16-bit floats or to int8 weights moves up to 0.1 in real models."""
SHARE_OF_TOKENS = 0.75
"""This share of the tokens must agree. For a few, rounding may tip the choice of an expert."""


class StartupCheck:
    """It must be made while the model is still as transformers loaded it.

    Rounding would hide a small fault. So a model that will be served with rounding is first run on
    paged attention in float32, with its own layers.
    """

    def __init__(self, model: PreTrainedModel, spec: TransformersSpec, is_rounded: bool) -> None:
        self._spec = spec
        self._tokens = _sample_prompt(spec)
        self._tolerance = ROUNDED_TOLERANCE if is_rounded else FLOAT32_TOLERANCE
        with _in_float32(model, spec.kernel_layers):
            with failing_as("its plain forward pass fails in transformers"):
                logits = model(input_ids=torch.tensor([self._tokens]), use_cache=False).logits
            self._expected = logits[0].softmax(1)
            if not self._expected.isfinite().all():
                raise UnsupportedModelError("its logits in transformers aren't finite")
            if is_rounded:
                kernels = TorchKernels(torch.device("cpu"), torch.float32)
                with failing_as("it doesn't run on pdmesh's attention", TRY_VLLM):
                    paged = TransformersModel(model, spec, kernels, kernels.attention)
                    found = self._run(paged, kernels, [len(self._tokens)])
                self._difference(found, FLOAT32_TOLERANCE)

    def compare(self, served: TransformersModel, kernels: Kernels) -> float:
        """Runs two chunks of prefill and a step of decode. Returns the difference, or refuses."""
        length = len(self._tokens)
        found = self._run(served, kernels, [length // 2, length - 1, length])
        return self._difference(found, self._tolerance)

    @torch.inference_mode()
    def _run(self, model: TransformersModel, kernels: Kernels, ends: list[int]) -> Tensor:
        """Returns each token's next-token probabilities, from steps that end at `ends`."""
        dtype = KvDtype(dtype_name(kernels.product_dtype))
        geometry = Geometry(PAGE_SIZE, Layout.NHD, dtype, self._spec.cache_groups)
        num_pages = geometry.pages_for(len(self._tokens))
        kv_memory = KvMemory(geometry, [num_pages] * len(geometry.pools), kernels.device)
        pages = [range(num_pages)] * len(geometry.pools)
        hidden = []
        for start, end in pairwise(sorted({0, *ends})):
            span = TokenSpan(start, end, pages, is_prompt=end - start > 1)
            batch = model.prepare_batch(kv_memory, [span])
            hidden.append(model.hidden_states(batch, batch.int_tensor(self._tokens[start:end])))
        logits = model.logits(torch.cat(hidden))
        assert logits is not None
        return logits.cpu().float().softmax(1)

    def _difference(self, found: Tensor, tolerance: float) -> float:
        moved = (found - self._expected).abs().sum(1) / 2
        difference = float(moved.nan_to_num(1.0).quantile(SHARE_OF_TOKENS))
        if difference <= tolerance:
            return difference
        # BERT's and BART's kin have `is_decoder`, and vLLM doesn't generate with them.
        remedies = [] if "is_decoder" in self._spec.config else [TRY_VLLM]
        if tolerance == ROUNDED_TOLERANCE:
            remedies = ["--dtype float32 with --weight-dtype auto rounds less"]
        raise UnsupportedModelError(
            f"on paged attention its next-token probabilities differ by {difference:.2g} from "
            f"those of its own plain forward pass, and may differ by {tolerance:g}",
            *remedies,
        )


def _sample_prompt(spec: TransformersSpec) -> list[int]:
    """Returns ordinary tokens, with the model's special ones near the start."""
    ordinary = range(spec.vocab_size // 8, spec.vocab_size // 2 + 1)
    tokens = random.Random(0).choices(ordinary, k=NUM_TOKENS)
    special = special_token_ids(spec.config, spec.vocab_size)[: NUM_TOKENS // 4]
    tokens[1 : 1 + len(special)] = special
    return tokens[: spec.context_length]


@contextmanager
def _in_float32(model: PreTrainedModel, large_layers: Iterable[str]) -> Iterator[None]:
    """Widens the model's weights. Those of each large layer are wide only while that layer runs."""
    large = {model.get_submodule(name) for name in large_layers}
    running: dict[nn.Module, ExitStack] = {}

    def widen(module: nn.Module, inputs: object) -> None:
        running[module] = _widened(module)

    def restore(module: nn.Module, inputs: object, output: object) -> None:
        running.pop(module).close()

    with ExitStack() as changes:
        for module in model.modules():
            if module in large:
                changes.enter_context(module.register_forward_pre_hook(widen))
                changes.enter_context(module.register_forward_hook(restore))
            else:
                changes.enter_context(_widened(module))
        yield


def _widened(module: nn.Module) -> ExitStack:
    """Widens the module's own weights, until the result is closed."""
    undo = ExitStack()
    for weight in module.parameters(recurse=False):
        if weight.is_floating_point():
            undo.callback(setattr, weight, "data", weight.data)
            weight.data = weight.data.float()
    return undo
