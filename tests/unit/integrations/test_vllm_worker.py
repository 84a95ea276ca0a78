"""The parts of a vLLM worker that need no vLLM: its flags, its checks and its queue."""

import contextlib
from pathlib import Path
from types import SimpleNamespace

import pytest

from pdmesh.config.settings import DecodeSettings, PrefillSettings
from pdmesh.engine.request import EngineRequest, RequestKind
from pdmesh.errors import RequestError, StartupError
from pdmesh.integrations.vllm import support
from pdmesh.integrations.vllm.admission import Admission, AdmissionLimits
from pdmesh.integrations.vllm.arguments import to_arguments, to_environment
from pdmesh.integrations.vllm.messages import TICKET_ARGUMENT, Ticket
from pdmesh.sampling.params import SamplingParams


def line_of(settings_class=DecodeSettings, is_on_cpu=False, **given):
    return " ".join(to_arguments(settings_class(engine="vllm", **given), Path("/m"), is_on_cpu))


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"page_size": 64}, "--block-size 64"),
        ({"dtype": "float16"}, "--dtype float16"),
        ({"model_impl": "native"}, "--model-impl vllm"),
        ({"model_impl": "transformers"}, "--model-impl transformers"),
        ({"is_on_cpu": True, "dtype": "auto"}, "--dtype float32"),
        ({"kv_cache_dtype": "fp8_e4m3"}, "--kv-cache-dtype fp8_e4m3"),
        ({"context_length": 900}, "--max-model-len 900"),
        ({"context_length": 900, "max_total_tokens": 512}, "--max-model-len 512"),
        ({"mem_fraction_static": 0.5}, "--gpu-memory-utilization 0.5"),
        ({"tensor_parallel_size": 2, "expert_parallel_size": 2}, "--enable-expert-parallel"),
        ({"prefix_cache": False}, "--no-enable-prefix-caching"),
        ({"cuda_graphs": False}, "--enforce-eager"),
        ({"speculative_algorithm": "ngram", "speculative_num_steps": 2}, 'tokens": 2}'),
        ({"json_model_override_args": '{"a":1}'}, '--hf-overrides {"a": 1}'),
    ],
)
def test_a_setting_becomes_vllms_flag(given, words):
    assert words in line_of(**given)
    assert words not in line_of()


def test_what_was_not_given_is_left_to_vllm_and_engine_args_come_last():
    line = line_of(PrefillSettings, engine_args="--max-model-len 32k")
    assert "--block-size" not in line
    assert "kv_producer" in line
    assert line.endswith("--max-model-len 32k")


def test_only_a_decode_worker_has_vllm_slice_its_prompts_and_never_beyond_the_context():
    flag = "--long-prefill-token-threshold"
    assert f"{flag} 64 " in line_of(is_on_cpu=True)
    assert f"{flag} 100 " in line_of(context_length=100)
    assert flag not in line_of(PrefillSettings)


def test_a_worker_takes_its_gpus_from_those_that_are_visible():
    settings = DecodeSettings(engine="vllm", device="cuda:1", tensor_parallel_size=2)
    assert to_environment(settings, {})["CUDA_VISIBLE_DEVICES"] == "1,2"
    visible = {"CUDA_VISIBLE_DEVICES": "7,5,3", "OMP_NUM_THREADS": "9"}
    assert to_environment(settings, visible)["CUDA_VISIBLE_DEVICES"] == "5,3"
    assert "OMP_NUM_THREADS" not in to_environment(settings, visible)
    with pytest.raises(StartupError, match="needs 3 GPUs"):
        to_environment(settings, {"CUDA_VISIBLE_DEVICES": "7,5"})


def test_an_untested_version_is_refused_by_name_unless_it_is_allowed(caplog):
    support.check_version("0.32.1+cpu", allows_untested=False)
    with pytest.raises(StartupError, match=r"vLLM 0.320.0 is untested.*--allow-untested-engine"):
        support.check_version("0.320.0", allows_untested=False)
    support.check_version("0.36.0", allows_untested=True)
    assert "vLLM 0.36.0 is untested" in caplog.text


def test_only_a_ticket_with_the_secret_opens():
    ticket = Ticket("key", RequestKind.SENT, 100, 32)
    sealed = ticket.sealed(b"secret")
    assert Ticket.opened({TICKET_ARGUMENT: sealed}, b"secret") == ticket
    for forged in (sealed.decode(), ticket.sealed(b"guess!"), b"", [1]):
        assert Ticket.opened({TICKET_ARGUMENT: forged}, b"secret") is None
    assert Ticket.opened(None, b"secret") is None


class Queue(contextlib.ExitStack):
    def __init__(self, **limits):
        super().__init__()
        defaults = {"max_running": 8, "max_waiting": 9, "max_receiving": 2}
        defaults |= {"pool_tokens": 100, "chunk_tokens": 999}
        self.admission = Admission(AdmissionLimits(**defaults | limits))

    def add(self, kind, num_tokens=1, num_cached=0, **fields):
        progress = SimpleNamespace(
            request=EngineRequest([1] * num_tokens, SamplingParams(), 1, kind, **fields),
            state="waiting",
            prompt_tokens_pending=0 if kind is RequestKind.RECEIVED else num_tokens,
            num_new_tokens=0,
        )
        return self.enter_context(self.admission.queued(progress, num_cached))

    def order_of_turns(self, places):
        """Computes each prompt as soon as it has its turn."""
        order = []
        while len(order) < len(places):
            (place,) = (each for each in places if each.has_turn.is_set() and each not in order)
            order.append(place)
            place.progress.prompt_tokens_pending = 0
            self.admission.let_pass()
        return [places.index(place) for place in order]


def test_only_so_many_requests_wait_for_handoffs_and_a_resumed_one_goes_first():
    with Queue() as queue:
        places = [queue.add(RequestKind.RECEIVED) for _ in range(3)]
        places.append(queue.add(RequestKind.RECEIVED, is_resumed=True))
        places.append(queue.add(RequestKind.LOCAL))
        assert [place.has_turn.is_set() for place in places] == [True, True, False, False, True]
        queue.admission.on_received(places[0])
        assert [place.has_turn.is_set() for place in places[2:4]] == [False, True]


def test_prompts_that_vllm_has_no_room_for_yet_wait_in_a_fair_order():
    with Queue(chunk_tokens=1) as queue:
        places = [
            queue.add(RequestKind.SENT, 50),
            queue.add(RequestKind.SENT, 40),
            queue.add(RequestKind.SENT, 10),
            queue.add(RequestKind.SENT, 90, num_cached=80),
            queue.add(RequestKind.SENT, 60, priority=-1),
            queue.add(RequestKind.SENT, 99, tenant="another"),
        ]
        assert queue.order_of_turns(places) == [0, 4, 5, 2, 3, 1]


def test_one_decode_worker_holds_half_of_the_pool_or_one_prompt_of_any_size():
    with Queue() as queue:
        asked = [("a", 90), ("a", 1), ("b", 30), ("b", 20), ("b", 1)]
        places = [queue.add(RequestKind.SENT, size, peer=peer) for peer, size in asked]
        assert [place.has_turn.is_set() for place in places] == [True, False, True, True, False]


def test_a_full_queue_refuses_only_new_requests_of_a_tenant_that_has_its_share():
    with Queue(max_waiting=2) as queue:
        for fields in ({}, {}, {"is_resumed": True}, {"tenant": "another"}):
            queue.add(RequestKind.LOCAL, **fields)
        with pytest.raises(RequestError, match="max_queued_requests"):
            queue.add(RequestKind.LOCAL)


def test_the_engine_may_be_written_as_vllm_writes_its_name():
    assert DecodeSettings(engine="vLLM") == DecodeSettings(engine="vllm")
