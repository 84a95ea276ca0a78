"""Divides one machine's GPUs among workers, and a GPU's memory among the workers that share it."""

import logging
from collections import Counter, defaultdict
from collections.abc import Sequence

from pdmesh.config import vllm
from pdmesh.config.engine_args import flags_in
from pdmesh.config.settings import WorkerSettings
from pdmesh.config.worker import DEFAULT_MEM_FRACTION

log = logging.getLogger(__name__)


def gpus_of(worker: WorkerSettings) -> range:
    if not worker.device.startswith("cuda"):
        return range(0)
    return range(worker.first_gpu, worker.first_gpu + worker.num_ranks)


def assign_gpus(workers: Sequence[WorkerSettings], num_gpus: int) -> list[WorkerSettings]:
    """A worker whose `device` names no GPU takes those that the fewest others have."""
    users = Counter(gpu for each in workers if each.device != "cuda" for gpu in gpus_of(each))
    assigned = []
    for worker in workers:
        if worker.device == "cuda" and worker.num_ranks <= num_gpus:
            firsts = range(num_gpus - worker.num_ranks + 1)
            choices = [range(first, first + worker.num_ranks) for first in firsts]
            gpus = min(choices, key=lambda gpus: sum(users[gpu] for gpu in gpus))
            users.update(gpus)
            worker = worker.model_copy(update={"device": f"cuda:{gpus.start}"})
        assigned.append(worker)
    return assigned


def share_memory(workers: Sequence[WorkerSettings]) -> list[WorkerSettings]:
    """Where a GPU's workers ask for more than all its memory, they divide one worker's default."""
    asked: dict[int, float] = defaultdict(float)
    for worker in workers:
        for gpu in gpus_of(worker):
            asked[gpu] += _fraction(worker)
    shared = []
    for worker in workers:
        most_asked = max((asked[gpu] for gpu in gpus_of(worker)), default=0)
        if most_asked > 1 and not _has_vllm_flag(worker):
            fraction = round(_fraction(worker) * DEFAULT_MEM_FRACTION / most_asked, 4)
            log.info(
                "%s shares a GPU, so its mem_fraction_static is %g", worker.worker_id, fraction
            )
            worker = worker.model_copy(update={"mem_fraction_static": fraction})
        shared.append(worker)
    return shared


def _fraction(worker: WorkerSettings) -> float:
    return worker.mem_fraction_static or DEFAULT_MEM_FRACTION


def _has_vllm_flag(worker: WorkerSettings) -> bool:
    """A fraction in `engine_args` wins over the setting."""
    flags = {vllm.LONG_FLAGS.get(each, each) for each in flags_in(worker.engine_args)}
    return vllm.FLAGS["mem_fraction_static"] in flags
