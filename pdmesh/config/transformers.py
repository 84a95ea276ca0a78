"""The settings that a worker can't honour when transformers builds its model."""

from collections.abc import Iterator
from typing import NamedTuple

from pdmesh.config.worker import WorkerSettings


class MissingFeature(NamedTuple):
    setting: str
    feature: str
    remedy: str
    vllm_has_it: bool

    @property
    def message(self) -> str:
        return f"the transformers back end, which has no {self.feature}"


def missing_features(settings: WorkerSettings) -> Iterator[MissingFeature]:
    """Expert parallelism and data-parallel attention both need tensor parallelism."""
    if settings.tensor_parallel_size > 1:
        feature = "tensor or expert parallelism"
        remedy = "remove tensor_parallel_size, and use data_parallel_size for more replicas"
        yield MissingFeature("tensor_parallel_size", feature, remedy, vllm_has_it=True)
    if settings.speculative_algorithm == "nextn":
        remedy = "set speculative_algorithm to ngram"
        yield MissingFeature("speculative_algorithm", "MTP head", remedy, vllm_has_it=False)
