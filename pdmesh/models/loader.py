"""Builds one rank's shard of a model from a checkpoint."""

from collections.abc import Callable, Iterable
from pathlib import Path

from pdmesh.kernels.base import Kernels
from pdmesh.layers.checkpoint_tensors import CheckpointTensors
from pdmesh.layers.forward_batch import MakeAttention
from pdmesh.layers.parallel import Parallel
from pdmesh.layers.weight_loader import WeightLoader
from pdmesh.models.decoder import Decoder
from pdmesh.models.interface import Model
from pdmesh.models.refusal import refusing
from pdmesh.models.select import AnySpec
from pdmesh.models.transformers import import_function
from pdmesh.models.transformers.spec import TransformersSpec


def load_model(
    folder: Path,
    spec: AnySpec,
    kernels: Kernels,
    attention: MakeAttention,
    parallel: Parallel,
    context_length: int,
    *,
    weight_dtype: str = "auto",
    drafts: bool = False,
    progress: Callable[[range], Iterable[int]] = iter,
) -> Model:
    """Loads the weights that `parallel` gives to this rank.

    Unless the model `drafts`, it loads only as much of an MTP head as fills that head's cache.
    `progress` wraps the loop over the layers.
    """
    if isinstance(spec, TransformersSpec):
        load: Callable[..., Model] = import_function("loader:load")
        with refusing(spec.model):
            return load(folder, spec, kernels, attention, weight_dtype, progress)
    tensors = CheckpointTensors(folder, spec.scale_block)
    loader = WeightLoader(spec, tensors, kernels, parallel, context_length, weight_dtype)
    return Decoder(spec, loader, attention, drafts, progress)
