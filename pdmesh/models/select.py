"""Chooses what builds a model for a `model_impl` setting: pdmesh's own family, or transformers."""

import importlib.util
from pathlib import Path

from pdmesh.checkpoint.files import locate, read_config
from pdmesh.config.settings import WorkerSettings
from pdmesh.config.transformers import missing_features
from pdmesh.errors import StartupError
from pdmesh.models import families
from pdmesh.models.refusal import TRY_VLLM, UnsupportedModelError, refusing
from pdmesh.models.spec import ModelSpec
from pdmesh.models.transformers import import_function
from pdmesh.models.transformers.spec import TransformersSpec

AnySpec = ModelSpec | TransformersSpec


class MissingExtraError(StartupError):
    """transformers isn't installed, so it is unknown whether it could serve the model."""


def uses_transformers(folder: Path, settings: WorkerSettings) -> bool:
    if settings.model_impl != "auto":
        return settings.model_impl == "transformers"
    return not families.has_family(read_config(folder, settings.model_overrides))


def read_spec(folder: Path, settings: WorkerSettings) -> AnySpec:
    """Needs only config.json. Raises StartupError if the model can't be served as it is set up."""
    spec: AnySpec
    if uses_transformers(folder, settings):
        spec = _read_transformers_spec(folder, settings)
    else:
        spec = families.read_spec(folder, settings.model, settings.model_overrides)
        _check_parallel_sizes(spec, settings)
        _check_mtp_head(spec, settings)
    if (settings.context_length or 0) > spec.context_length:
        raise StartupError(
            f"--context-length is {settings.context_length}, and the model's limit is "
            f"{spec.context_length}"
        )
    return spec


def _check_parallel_sizes(spec: ModelSpec, settings: WorkerSettings) -> None:
    ranks = settings.ranks_per_replica
    mixers = dict.fromkeys(layer.mixer for layer in spec.all_layers)
    if unfit := [mixer for mixer in mixers if not mixer.splits_over(ranks)]:
        counts = range(1, spec.config.num_attention_heads + 1)
        sizes = [n for n in counts if all(mixer.splits_over(n) for mixer in mixers)]
        raise StartupError(
            f"--tensor-parallel-size puts {ranks} ranks in a replica, and this model's "
            f"{unfit[0]} split only over {', '.join(map(str, sizes))}"
        )
    if spec.experts and settings.expert_parallel_size > spec.experts.num_experts:
        raise StartupError(
            f"--expert-parallel-size is {settings.expert_parallel_size}, and the model has "
            f"{spec.experts.num_experts} experts"
        )


def _check_mtp_head(spec: ModelSpec, settings: WorkerSettings) -> None:
    if settings.speculative_algorithm == "nextn" and not spec.mtp_layers:
        raise StartupError(
            f"--speculative-algorithm nextn needs a multi-token-prediction head, and "
            f"{settings.model} has none; try ngram"
        )


def _read_transformers_spec(folder: Path, settings: WorkerSettings) -> TransformersSpec:
    config = read_config(folder, settings.model_overrides)
    if not importlib.util.find_spec("transformers"):
        raise MissingExtraError(
            f"model {settings.model}, a {families.architecture_of(config)}, needs pdmesh's "
            "'transformers' extra; in a clone, run `make install-transformers`"
        )
    with refusing(settings.model):
        describe = import_function("probe:describe")
        spec: TransformersSpec = describe(settings.model, config, settings.context_length)
        for missing in missing_features(settings):
            remedies = [missing.remedy, TRY_VLLM] if missing.vllm_has_it else [missing.remedy]
            raise UnsupportedModelError(f"it runs on {missing.message}", *remedies)
    return spec


def fetch(settings: WorkerSettings) -> tuple[Path, AnySpec]:
    """Returns the folder and the spec. An unsupported model is refused before weights download."""
    model = settings.model
    spec = read_spec(locate(model, weights=False, revision=settings.model_revision), settings)
    folder = locate(model, weights=True, revision=settings.model_revision)
    if isinstance(spec, ModelSpec):
        spec = families.with_stored_mtp_layers(spec, folder)
        _check_mtp_head(spec, settings)
    return folder, spec
