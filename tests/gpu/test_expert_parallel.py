"""Replicas that share their experts, each rank in a process, with and without graphs."""

import pytest
import torch
from torch.distributed import FileStore

from pdmesh.engine.runner.model_runner import ModelRunner
from pdmesh.engine.scheduler.steps import DecodeShape, ModelInput
from tests.gpu.steps import on_triton, sequence_input
from tests.gpu.test_graphs import SAMPLING, capture_graphs
from tests.support import tiny

PROMPTS_BY_REPLICA = [[tiny.prompt_of(5), tiny.prompt_of(2)], []]
NUM_STEPS = 3


def run_rank(index, folder, store_path, device_type, ranks_per_replica, expected):
    size = 2 * ranks_per_replica
    if device_type == "cuda":
        torch.cuda.set_device(index)
    shape = {"tensor_parallel_size": size, "expert_parallel_size": size}
    shape |= {"data_parallel_size": 2, "enable_dp_attention": True}
    loaded = on_triton(folder, device_type, index=index, store=FileStore(store_path), **shape)
    runner = ModelRunner(loaded.model, loaded.kv_memory, capture_graphs(loaded, 2))
    parallel = loaded.model.parallel
    prompts = PROMPTS_BY_REPLICA[parallel.replica]
    for step in range(NUM_STEPS):
        inputs = []
        for key, prompt in enumerate(prompts):
            tokens = prompt + expected[key][:step]
            start = len(tokens) - 1 if step else 0
            inputs.append(sequence_input(loaded, key, start, tokens[start:], SAMPLING))
        if step:
            loaded.model.forward = None  # The decode steps can now run only as graphs.
        outputs = runner.run(
            ModelInput(inputs, shared_shape=DecodeShape(2, False) if step else None)
        )
        if index == 0:
            found = [output.tokens[0].id for output in outputs]
            assert found == [ids[step] for ids in expected], f"step {step} gave {found}"


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("ranks_per_replica", [1, 2])
def test_a_busy_and_an_idle_replica_replay_graphs_together_and_match_transformers(
    checkpoint, device, tmp_path, ranks_per_replica
):
    num_ranks = 2 * ranks_per_replica
    if device.type == "cuda" and torch.cuda.device_count() < num_ranks:
        pytest.skip(f"needs {num_ranks} GPUs")
    folder = checkpoint("qwen3_5_moe")
    reference = tiny.Reference(folder)
    expected = [reference.greedy(prompt, NUM_STEPS) for prompt in PROMPTS_BY_REPLICA[0]]
    arguments = folder, str(tmp_path / "store"), device.type, ranks_per_replica, expected
    torch.multiprocessing.spawn(run_rank, arguments, num_ranks)
