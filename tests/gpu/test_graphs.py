"""Decode steps as graphs: CUDA's on a GPU, and a tape of the same operations in the interpreter."""

from dataclasses import replace

import pytest
import torch

from pdmesh.engine.runner.graphs import CudaCapture, GraphRunner, graph_obstacle, graph_shapes
from pdmesh.engine.runner.model_runner import ModelRunner
from pdmesh.engine.scheduler.steps import DecodeShape, ModelInput, decode_shape
from pdmesh.kernels.reference.kernels import TorchKernels
from pdmesh.kv.spans import StateCheckpoint, TokenSpan
from pdmesh.sampling.params import SamplingParams
from tests.gpu.steps import LARGE_FAMILIES, on_triton, sequence_input
from tests.gpu.tape import Tape
from tests.support import quantise, tiny
from tests.support.families import FAMILIES
from tests.support.loaded import fetch

SAMPLING = SamplingParams(logprobs=0)
CHECKPOINT_SLOT = 99


def capture_graphs(loaded, max_sequences, max_draft_tokens=0):
    capture = CudaCapture() if loaded.kernels.device.type == "cuda" else None
    if not capture:
        tape = Tape()
        loaded.kernels.launch = tape.launch
        capture = tape.capture
    limits = max_sequences, 64, max_draft_tokens
    return GraphRunner(loaded.model, loaded.kernels, loaded.kv_memory, capture, *limits)


def check_graphs(loaded, reference, tolerance=1e-3):
    graphs = capture_graphs(loaded, 3)
    assert not any(region.any() for region in loaded.kv_memory.regions)
    graphs.shapes.remove(DecodeShape(2, False))

    runner = ModelRunner(loaded.model, loaded.kv_memory, graphs)
    sequences = [tiny.prompt_of(length) for length in (15, 2, 7)]
    for step, scheduled in enumerate([[0, 1, 2], [0, 1, 2], [2, 0], [1]]):
        starts = {i: len(sequences[i]) - 1 if step else 0 for i in scheduled}
        inputs = [
            sequence_input(loaded, i, at, sequences[i][at:], SAMPLING) for i, at in starts.items()
        ]
        if step:
            loaded.model.forward = None  # The decode steps can now run only as graphs.
        if step == 1:
            span = inputs[1].span
            inputs[1].span = replace(span, checkpoints=[StateCheckpoint(span.end, CHECKPOINT_SLOT)])
        if step == 3:
            inputs[0].span = replace(inputs[0].span, restore_slot=CHECKPOINT_SLOT)
        for index, output in zip(scheduled, runner.run(ModelInput(inputs)), strict=True):
            (token,) = output.tokens
            expected = reference.logits(sequences[index])[-1].log_softmax(0)
            assert expected[token.id] >= expected.max() - tolerance
            assert token.logprob == pytest.approx(float(expected.max()), abs=tolerance)
            sequences[index].append(token.id)


@pytest.mark.slow
def test_graphs_of_padded_batches_match_transformers_with_sliding_windows(device, tmp_path):
    windows = {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}
    folder = tiny.save_model(tmp_path, "Qwen3", head_dim=16, num_hidden_layers=2, **windows)
    check_graphs(on_triton(folder, device), tiny.Reference(folder))


@pytest.mark.slow
@pytest.mark.timeout(400)
@pytest.mark.parametrize("name", LARGE_FAMILIES)
def test_graphs_of_padded_batches_match_transformers_for_each_large_family_in_fp8(
    checkpoint, device, tmp_path, name
):
    quantised, floats = quantise.save(checkpoint(name), tmp_path, "fp8-blocks")
    check_graphs(on_triton(quantised, device), tiny.Reference(floats))


@pytest.mark.slow
@pytest.mark.timeout(400)
@pytest.mark.parametrize("name", ["qwen3_5_moe", "deepseek"])
def test_a_graph_in_half_precision_gives_the_bits_of_a_plain_step(checkpoint, device, half, name):
    """This is the type in which experts go to torch's grouped product."""
    found = []
    for has_graphs in (False, True):
        loaded = on_triton(checkpoint(name), device, half)
        graphs = capture_graphs(loaded, 1) if has_graphs else None
        runner = ModelRunner(loaded.model, loaded.kv_memory, graphs)
        runner.run(ModelInput([sequence_input(loaded, 0, 0, [5, 6], SAMPLING)]))
        found.append(runner.run(ModelInput([sequence_input(loaded, 0, 2, [7], SAMPLING)])))
    assert found[0] == found[1]


@pytest.mark.slow
@pytest.mark.timeout(400)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # Rows between segments hold any value.
@pytest.mark.parametrize("name", LARGE_FAMILIES)
def test_a_graph_verifies_draft_tokens_and_keeps_the_states_of_those_that_it_accepts(
    checkpoint, device, name, monkeypatch
):
    monkeypatch.setattr(
        "pdmesh.engine.runner.graphs.graph_shapes", lambda *_: [DecodeShape(8, True)]
    )
    reference = tiny.Reference(checkpoint(name))
    loaded = on_triton(checkpoint(name), device, speculative_algorithm="nextn")
    runner = ModelRunner(loaded.model, loaded.kv_memory, capture_graphs(loaded, 2, 3))
    prompts = [tiny.prompt_of(3), tiny.prompt_of(2)]
    texts = [prompt + reference.greedy(prompt, 8) for prompt in prompts]
    runner.run(ModelInput([sequence_input(loaded, i, 0, prompts[i], SAMPLING) for i in (0, 1)]))
    loaded.model.forward = None  # The steps can now run only as graphs.
    starts = list(map(len, prompts))
    # Each sequence has this many right draft tokens, and then this many wrong ones.
    for drafts in [[(1, 2), (0, 0)], [(0, 1), (3, 0)], [(0, 0), (1, 0)]]:
        inputs = []
        for index, (num_right, num_wrong) in enumerate(drafts):
            start = starts[index]
            token_ids = texts[index][start : start + 1 + num_right]
            token_ids += [texts[index][start + len(token_ids)] ^ 1] * num_wrong
            inputs.append(sequence_input(loaded, index, start, token_ids, SAMPLING))
            inputs[-1].span.num_draft_tokens = num_right + num_wrong
        for index, output in enumerate(runner.run(ModelInput(inputs))):
            start = starts[index]
            starts[index] += 1 + drafts[index][0]
            expected = reference.logits(texts[index][: starts[index]])[start:].log_softmax(1).max(1)
            assert [token.id for token in output.tokens] == expected.indices.tolist()
            logprobs = [token.logprob for token in output.tokens]
            assert logprobs == pytest.approx(expected.values.tolist(), abs=1e-3)


def test_graphs_cover_the_largest_batch_up_to_a_limit_with_and_without_draft_tokens():
    def sizes(has_draft_tokens, *limits):
        return [rows for rows, drafts in graph_shapes(*limits) if drafts == has_draft_tokens]

    assert sizes(False, 40, 0) == [1, 2, 4, 8, 16, 32, 40]
    assert sizes(True, 40, 0) == []
    assert sizes(True, 5, 3) == [4, 8, 16, 20]
    assert sizes(False, 1000, 3)[-2:] == [240, 256]
    assert sizes(True, 1000, 3)[-2:] == [256, 512]


def test_replicas_share_the_shape_of_their_largest_batch_unless_one_has_a_prompt():
    decode = TokenSpan(5, 6, (), is_prompt=False)
    drafts = TokenSpan(5, 8, (), is_prompt=False, num_draft_tokens=2)
    assert decode_shape([[decode], [], [decode, decode]]) == (2, False)
    assert decode_shape([[drafts], [decode] * 4]) == (4, True)
    assert decode_shape([[decode], [TokenSpan(0, 1, ())]]) is None


@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_runs_as_graphs_unless_a_kernel_would_wait_for_the_device(
    checkpoint, triton, device, name
):
    _, spec = fetch(checkpoint(name))
    reference = TorchKernels(device, torch.float32)
    assert not graph_obstacle(spec, triton(), triton())
    assert "attention is on the torch" in graph_obstacle(spec, triton(), reference)
    assert "layers are on the torch" in graph_obstacle(spec, reference, triton())
