"""A whole mesh renders replayed conversations with the template that its setting names."""

import openai
import pytest

from tests.support.conversations import FUNCTIONS, messages_of, words_missing
from tests.support.processes import Up
from tests.support.published import published_template

TOOLS = [{"type": "function", "function": each} for each in FUNCTIONS[:1]]
AWKWARD = "developer user text+call+call tool tool cut_call tool text system user"


@pytest.fixture(scope="module")
def llama(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("template") / "llama.jinja"
    path.write_text(published_template("llama3_1"))
    with Up(model, workers__served_model_name="m", gateway__chat_template=str(path)) as mesh:
        path.unlink()
        yield mesh


def prompt_of(mesh, **fields):
    tokens = mesh.post("/tokenize", **fields).json()["tokens"]
    return mesh.post("/detokenize", tokens=tokens).json()["prompt"]


@pytest.mark.parametrize("padding", [0, 100_000], ids=["in the gateway", "in the background"])
def test_an_awkward_conversation_reaches_the_prompt_whole(llama, padding):
    messages = messages_of(AWKWARD)
    messages[-1]["content"] += " " * padding  # The template trims it.
    prompt = prompt_of(llama, messages=messages, tools=TOOLS)
    assert prompt.count("<|start_header_id|>ipython") == 3
    assert not words_missing(prompt, messages, TOOLS)


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_continued_chat_is_answered_as_its_prompt_is(llama, is_streamed):
    client = openai.OpenAI(base_url=f"{llama.url}/v1", api_key="none")
    messages = messages_of(f"{AWKWARD} text")
    fields = {"continue_final_message": True, "chat_template_kwargs": {"enable_thinking": False}}
    prompt = prompt_of(llama, messages=messages, **fields)
    assert prompt.endswith(messages[-1]["content"])
    request = {"model": "m", "max_tokens": 8, "temperature": 0}
    expected = client.completions.create(prompt=prompt, **request).choices[0].text
    reply = client.chat.completions.create(
        messages=messages, stream=is_streamed, extra_body=fields, **request
    )
    parts = [each.choices[0].delta for each in reply] if is_streamed else [reply.choices[0].message]
    assert "".join(part.content or "" for part in parts) == expected != ""
