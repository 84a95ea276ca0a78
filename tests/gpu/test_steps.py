"""Whole steps on the Triton kernels: the families, graphs, and how often the host waits."""

from functools import partial

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from pdmesh.engine.runner.graphs import CudaCapture, GraphRunner, graph_obstacle
from pdmesh.engine.runner.model_runner import ModelRunner
from pdmesh.engine.scheduler.steps import ModelInput, SequenceInput
from pdmesh.kv.spans import TokenSpan
from pdmesh.sampling.params import SamplingParams
from tests.support import architectures, tiny
from tests.support.families import FAMILIES
from tests.support.loaded import Loaded, fetch
from tests.support.needs import quick
from tests.support.non_finite import check_steps_beside_and_after_nan, with_nan_embedding

WAITS = {"tolist", "item", "numpy", "cpu", "nonzero", "unique", "bincount"}
WAITS |= {"__bool__", "__int__", "__float__", "__index__"}


def on_triton(folder, device, **settings):
    return Loaded(
        folder, device=str(device), dtype="float32", attention_backend="triton", **settings
    )


@pytest.mark.parametrize("name", quick(FAMILIES, "mimo"))
def test_each_family_matches_transformers(checkpoint, device, name):
    tokens = tiny.prompt_of(19)
    ends = [17, 18, 19]
    expected = tiny.Reference(checkpoint(name)).logits(tokens)[16:]
    found = on_triton(checkpoint(name), device).logits([tokens], ends)
    torch.testing.assert_close(found.cpu(), expected, atol=1e-3, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["gemma2", "gpt_oss", "phi3", "olmo3"])
def test_a_model_that_transformers_builds_matches_its_plain_forward_pass(
    tmp_path, device, model_type
):
    folder = architectures.save(tmp_path, model_type)
    tokens = tiny.prompt_of(19)
    expected = architectures.PlainReference(folder).logits(tokens)[16:]
    loaded = on_triton(folder, device)
    found = loaded.logits([tokens], [17, 18, 19])
    torch.testing.assert_close(found.cpu(), expected, atol=1e-3, rtol=0)
    assert "transformers" in graph_obstacle(loaded.spec, loaded.kernels)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter uses numpy.
def test_nan_reaches_neither_its_batch_nor_the_next_user_of_its_pages(tmp_path, device):
    folder = tiny.save_model(tmp_path / "clean", num_hidden_layers=1)
    loaded = on_triton(with_nan_embedding(folder, tmp_path / "spoiled"), device)
    check_steps_beside_and_after_nan(loaded, batched_sampling=True)


def shares_memory(result, source):
    view = result if isinstance(result, torch.Tensor) else result[0]
    return view.untyped_storage().data_ptr() == source.untyped_storage().data_ptr()


class Tape(TorchDispatchMode):
    """Stands in for a CUDA graph: it repeats the operations on the same memory, without Python."""

    def __init__(self):
        super().__init__()
        self.operations = []
        self.is_recording = False

    def __torch_dispatch__(self, operation, types, values=(), options=None):
        assert "lift_fresh" not in str(operation), "a graph can't copy from the host"
        assert "_local_scalar" not in str(operation), "a graph can't wait for the device"
        run = partial(operation, *values, **options or {})
        result = run()
        if not (operation.is_view and shares_memory(result, values[0])):
            self.operations.append(lambda: result.copy_(run()))
        return result

    def launch(self, kernel, grid, *values, **sizes):
        run = partial(kernel[grid], *values, **sizes)
        if self.is_recording:
            self.operations.append(run)
        with _disable_current_modes():
            run()

    def capture(self, function):
        operations = []
        self.operations = operations
        self.is_recording = True
        with self:
            result = function()
        self.is_recording = False

        def replay():
            for operation in operations:
                operation()
            return result

        return replay


def sequence_input(loaded, index, start, token_ids, sampling, **options):
    pages = loaded.page_table(range(4 * index, 4 * index + 4))
    span = TokenSpan(start, start + len(token_ids), pages, is_prompt=start == 0)
    return SequenceInput(span, token_ids, sampling, 0, 0, key=index, **options)


@pytest.mark.slow
def test_graphs_of_padded_batches_give_what_plain_steps_do(device, tmp_path):
    windows = {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}
    folder = tiny.save_model(tmp_path, "Qwen3", head_dim=16, num_hidden_layers=2, **windows)
    loaded = on_triton(folder, device)
    tape = Tape()
    if device.type == "cpu":
        loaded.kernels.launch = tape.launch
    capture = tape.capture if device.type == "cpu" else CudaCapture()
    graphs = GraphRunner(loaded.model, loaded.kernels, loaded.kv_memory, capture, 3, 64)
    assert graphs.sizes == [1, 2, 3]
    assert not any(region.any() for region in loaded.kv_memory.regions)
    graphs.sizes.remove(2)

    runner = ModelRunner(loaded.model, loaded.kv_memory, graphs)
    reference = tiny.Reference(folder)
    sampling = SamplingParams(logprobs=0)
    sequences = [tiny.prompt_of(length) for length in (15, 2, 7)]
    for step, scheduled in enumerate([[0, 1, 2], [0, 1, 2], [2, 0], [1]]):
        starts = {i: len(sequences[i]) - 1 if step else 0 for i in scheduled}
        inputs = [
            sequence_input(loaded, i, at, sequences[i][at:], sampling) for i, at in starts.items()
        ]
        if step:
            loaded.model.forward = None  # The decode steps can now run only as graphs.
        for index, output in zip(scheduled, runner.run(ModelInput(inputs)), strict=True):
            expected = reference.logits(sequences[index])[-1].log_softmax(0)
            assert output.tokens[0].id == expected.argmax()
            assert output.tokens[0].logprob == pytest.approx(float(expected.max()), abs=1e-3)
            sequences[index].append(output.tokens[0].id)


def test_only_models_without_experts_or_recurrent_layers_run_as_graphs(checkpoint, model, triton):
    assert not graph_obstacle(fetch(model)[1], triton())
    assert "experts" in graph_obstacle(fetch(checkpoint("qwen3_moe"))[1], triton())
    assert "recurrent" in graph_obstacle(fetch(checkpoint("qwen3_5"))[1], triton())


class Waits(TorchFunctionMode):
    """Counts the calls that would wait for a GPU."""

    count = 0

    def __torch_function__(self, function, types, values=(), options=None):
        if getattr(function, "__name__", "") in WAITS:
            self.count += 1
        return function(*values, **options or {})


def test_a_step_waits_for_the_device_once_however_many_requests_it_has(model, device):
    loaded = on_triton(model, device)
    loaded.kernels.launch = lambda *_, **__: None  # The interpreter's reads would count as waits.
    loaded.model.logits = lambda hidden: torch.randn(len(hidden), tiny.VOCAB_SIZE, device=device)
    runner = ModelRunner(loaded.model, loaded.kv_memory, batched_sampling=True)
    samplings = [
        SamplingParams(),
        SamplingParams(temperature=1, min_p=0.1, logprobs=3),
        SamplingParams(temperature=1, top_k=9, top_p=0.9, logit_bias={4: 2.0}),
        SamplingParams(repetition_penalty=1.2, frequency_penalty=0.5, answer_start=1),
    ]
    sequences = [
        sequence_input(loaded, i, 5, [7], sampling, history=[5, 6, 7])
        for i, sampling in enumerate(samplings * 5)
    ]
    with Waits() as waits:
        assert [len(output.tokens) for output in runner.run(ModelInput(sequences))] == [1] * 20
    assert waits.count == 1
