"""Counts what a step asks of the device: its calls, its waits, and the kernels that it compiles.

No Triton kernel runs here. Each launch is only noted, and its output stays zero.
"""

import inspect
import itertools
import random

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from pdmesh.engine.runner.model_runner import ModelRunner
from pdmesh.engine.runner.warm_up import WarmUp
from pdmesh.engine.scheduler.limits import SchedulerLimits
from pdmesh.engine.scheduler.steps import ModelInput
from pdmesh.layers.decoder_layer import DecoderLayer
from pdmesh.sampling.params import SamplingParams
from tests.gpu.steps import LARGE_FAMILIES, on_triton, sequence_input
from tests.support import families, quantise, tiny
from tests.support.needs import quick

MAX_CALLS_PER_LAYER = 40
ALLOCATIONS = {"empty", "empty_like", "new_empty", "empty_strided"}
WITHOUT_WORK = {"_unsafe_view", "lift_fresh", "_pin_memory", "is_pinned"}
WAITS = {"tolist", "item", "numpy", "cpu", "nonzero", "unique", "bincount"}
WAITS |= {"__bool__", "__int__", "__float__", "__index__"}
SAMPLINGS = [
    SamplingParams(),
    SamplingParams(temperature=1, min_p=0.1, logprobs=3),
    SamplingParams(temperature=1, top_k=9, top_p=0.9, logit_bias={4: 2.0}),
    SamplingParams(repetition_penalty=1.2, frequency_penalty=0.5, answer_start=1),
]


class DeviceCalls(TorchDispatchMode):
    """Notes each launch of a Triton kernel, and each torch operation that computes or copies."""

    def __init__(self):
        super().__init__()
        self.names = []
        self.variants = set()

    def __torch_dispatch__(self, operation, types, values=(), options=None):
        options = options or {}
        with self:
            result = operation.decompose(*values, **options)
        if result is not NotImplemented:
            return result
        result = operation(*values, **options)
        name = operation.overloadpacket.__name__
        if name in ALLOCATIONS:
            return result.zero_()
        if not operation.is_view and name not in WITHOUT_WORK:
            self.names.append(name)
        return result

    def launch(self, kernel, grid, *values, **sizes):
        if not all(grid):
            return
        self.names.append(kernel.fn.__name__)
        parameters = inspect.signature(kernel.fn).parameters.values()
        specialised = tuple(map(what_triton_compiles_for, parameters, values))
        self.variants.add((kernel.fn.__name__, specialised, *sizes.items()))


def what_triton_compiles_for(parameter, value):
    if isinstance(value, torch.Tensor):
        return value.dtype, value.data_ptr() % 16 == 0
    return value if "constexpr" in str(parameter.annotation) else type(value)


class Waits(TorchFunctionMode):
    """Counts the calls that would wait for a GPU."""

    count = 0

    def __torch_function__(self, function, types, values=(), options=None):
        if getattr(function, "__name__", "") in WAITS:
            self.count += 1
        return function(*values, **options or {})


@pytest.fixture
def calls(monkeypatch):
    from pdmesh.kernels.gpu.kernels import TritonKernels

    calls = DeviceCalls()
    monkeypatch.setattr(TritonKernels, "launch", calls.launch)
    return calls


@pytest.fixture
def load(device, half, tmp_path):
    """Loads a checkpoint as it is, or with FP8 weights and an FP8 cache."""
    numbers = itertools.count()

    def load(folder, is_fp8, **settings):
        if is_fp8:
            folder, _ = quantise.save(folder, tmp_path / str(next(numbers)), "fp8-blocks")
            settings["kv_cache_dtype"] = "fp8_e4m3"
        return on_triton(folder, device, half, **settings)

    return load


def decode_step(loaded, num_sequences, samplings):
    return ModelInput(
        [
            sequence_input(loaded, index, 5, [7], sampling, history=[5, 6, 7])
            for index, sampling in zip(range(num_sequences), itertools.cycle(samplings))
        ]
    )


def count_by_layer(loaded, num_sequences, calls, monkeypatch):
    """Returns the calls in each layer, and then those that compute logits and sample."""
    ends = [0]
    finish = DecoderLayer.finish

    def finish_and_mark(*arguments):
        hidden = finish(*arguments)
        ends.append(len(calls.names))
        return hidden

    runner = ModelRunner(loaded.model, loaded.kv_memory, batched_sampling=True)
    calls.names.clear()
    with monkeypatch.context() as patch, calls:
        patch.setattr(DecoderLayer, "finish", finish_and_mark)
        runner.run(decode_step(loaded, num_sequences, SAMPLINGS[:1]))
    return [end - start for start, end in itertools.pairwise([*ends, len(calls.names)])]


@pytest.mark.parametrize("is_fp8", [False, True], ids=["half", "fp8"])
@pytest.mark.parametrize("name", LARGE_FAMILIES)
def test_a_decode_steps_device_calls_are_few_and_grow_with_neither_batch_nor_experts(
    checkpoint, tmp_path, load, calls, monkeypatch, name, is_fp8
):
    loaded = load(checkpoint(name), is_fp8)
    counts = {size: count_by_layer(loaded, size, calls, monkeypatch) for size in (1, 16, 128)}
    print(f"\n{name}, by batch size: {counts}")
    assert len(counts[1]) == len(loaded.spec.layers) + 1
    assert max(counts[1]) <= MAX_CALLS_PER_LAYER
    # A large batch fills the GPU without splitting its keys, and so saves a call.
    for larger in (16, 128):
        assert all(count <= first for count, first in zip(counts[larger], counts[1], strict=True))

    key = "num_experts" if name == "qwen3_5_moe" else "n_routed_experts"
    many_experts = families.save(tmp_path / "many", name, **{key: 32})
    assert count_by_layer(load(many_experts, is_fp8), 16, calls, monkeypatch) == counts[16]


@pytest.mark.parametrize("is_fp8", [False, True], ids=["half", "fp8"])
@pytest.mark.parametrize("name", LARGE_FAMILIES)
def test_a_decode_step_waits_for_the_device_once_however_many_requests_it_has(
    checkpoint, load, calls, name, is_fp8
):
    loaded = load(checkpoint(name), is_fp8)
    runner = ModelRunner(loaded.model, loaded.kv_memory, batched_sampling=True)
    with calls, Waits() as waits:
        outputs = runner.run(decode_step(loaded, 20, SAMPLINGS))
    assert [len(output.tokens) for output in outputs] == [1] * 20
    assert waits.count == 1
    assert "_local_scalar_dense" not in calls.names


@pytest.mark.parametrize("is_fp8", quick([False, True], True), ids=["half", "fp8"])
@pytest.mark.parametrize("name", quick(LARGE_FAMILIES, "qwen3_5_moe"))
def test_after_the_warm_up_no_step_needs_another_variant_of_any_kernel(
    checkpoint, load, calls, name, is_fp8
):
    loaded = load(checkpoint(name), is_fp8, speculative_algorithm="nextn")
    runner = ModelRunner(loaded.model, loaded.kv_memory, batched_sampling=True)
    limits = SchedulerLimits((), 100, 70, max_waiting=0, max_receiving=0, max_draft_tokens=3)
    with calls:
        WarmUp(loaded.geometry, limits, 64, tiny.VOCAB_SIZE, has_mtp_drafts=True).run(runner)
    warm = set(calls.variants)

    rng = random.Random(0)
    for num_sequences in (1, 1, 2, 2, 3, 5, 9, 17, 33, 70, 70):
        has_drafts = rng.random() < 0.5
        sequences = []
        for index in range(num_sequences):
            is_prompt = index < 2 and rng.random() < 0.3
            num_drafts = rng.randint(0, 3) if has_drafts and not is_prompt else 0
            token_ids = [7] * (rng.randint(1, 50) if is_prompt else 1 + num_drafts)
            sequence = sequence_input(loaded, index, 0 if is_prompt else 5, token_ids, SAMPLINGS[0])
            sequence.span.num_draft_tokens = num_drafts
            sequence.num_to_draft = rng.randint(0, 3) if has_drafts else 0
            sequences.append(sequence)
        with calls:
            runner.run(ModelInput(sequences, draft_steps=max(s.num_to_draft for s in sequences)))
    assert calls.variants - warm == set()
