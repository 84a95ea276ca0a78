"""SmolLM2-135M-Instruct through real processes, against transformers in float32."""

import openai
import pytest

from pdmesh.config.settings import DEFAULT_MODEL
from tests.support.needs import TRANSPORTS, need_transport
from tests.support.parity import check_parity
from tests.support.processes import FAULTY, Cluster, Up

pytestmark = pytest.mark.timeout(600)

COUNT = 24


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_greedy_tokens_equal_transformers_alone_and_16_at_once(reference, prompts, transport):
    need_transport(transport)
    with Up(DEFAULT_MODEL, "--transport", transport) as mesh:
        check_parity(mesh, reference, transport, prompts, COUNT)


def test_corrupted_kv_bytes_fail_the_comparison_with_transformers(reference, prompts, tmp_path):
    with Cluster(DEFAULT_MODEL) as mesh:
        mesh.bootstrap()
        mesh.gateway()
        mesh.worker("prefill-0", transport="auto")
        mesh.worker("decode-0", transport="auto", program=FAULTY, env={"FAULTS": str(tmp_path)})
        mesh.await_paired("decode-0", "prefill-0")
        assert mesh.tokens(prompts[8], COUNT) == reference.greedy(prompts[8], COUNT)
        (tmp_path / "spoil").touch()
        assert mesh.tokens(prompts[8], COUNT) != reference.greedy(prompts[8], COUNT)


def test_a_chat_through_the_openai_package_ends_where_transformers_does(reference):
    chat = [{"role": "user", "content": "What is the capital of France? 🇫🇷 Answer briefly."}]
    prompt = reference.tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    answer = reference.greedy(prompt, 60)
    answer = answer[: answer.index(reference.tokenizer.eos_token_id)]
    with Up(DEFAULT_MODEL) as mesh, openai.OpenAI(base_url=mesh.url + "/v1", api_key="-") as client:
        reply = client.chat.completions.create(model=DEFAULT_MODEL, messages=chat, temperature=0)
    assert reply.choices[0].message.content == reference.tokenizer.decode(answer)
    assert (reply.choices[0].finish_reason, reply.usage.prompt_tokens) == ("stop", len(prompt))
