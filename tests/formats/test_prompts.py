"""A prompt equals transformers' own, wherever that one loses nothing of the conversation."""

import copy
import json

import pytest

from tests.formats.test_replays import NAMES
from tests.support.conversations import FUNCTIONS, chat_of, messages_of, words_missing
from tests.support.published import published_template

LOOP = "system user call tool text user call tool call tool text user"
RICH_LOOP = "system user text+call+call tool tool text user thought+text+call tool"
WITH_TOOLS = {
    "qwen2_5": RICH_LOOP,
    "qwen3": RICH_LOOP,
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": LOOP,
    "ibm-granite-granite-4.0": RICH_LOOP,
    "qwen3_coder": RICH_LOOP,
    "qwen3_5_think": RICH_LOOP,
    "qwen3_8": RICH_LOOP,
    "nemotron_3_nano": RICH_LOOP,
    "llama3_1": LOOP,
    "llama3_2": LOOP,
    "mistralai-Mistral-Nemo-Instruct-2407": LOOP,
    "Mistral-Small-3.2-24B-Instruct-2506": LOOP,
    "mistral_medium_3_5": RICH_LOOP,
    "deepseek-ai-DeepSeek-V3.2": RICH_LOOP,
    "deepseek-ai-DeepSeek-V4": RICH_LOOP,
    "granite-3.1": "user text user",  # Granite 3's templates show no calls.
    "ibm-granite-granite-3.3-2B-Instruct": "user text user",
}


@pytest.fixture
def reference_prompt(reference_tokenizer, name):
    def render(messages, functions=(), parses_arguments=True, **options):
        messages = copy.deepcopy(messages)
        for call in (call for each in messages for call in each.get("tool_calls", [])):
            if parses_arguments:
                call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        tools = [{"type": "function", "function": each} for each in functions] or None
        options.setdefault("add_generation_prompt", not options.get("continue_final_message"))
        return reference_tokenizer.apply_chat_template(
            messages, tools, chat_template=published_template(name), tokenize=False, **options
        )

    return render


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_a_tool_loop_is_rendered_as_by_transformers(served_template, reference_prompt, name):
    messages = messages_of(WITH_TOOLS[name])
    for end in range(2, len(messages) + 1):
        expected = reference_prompt(messages[:end], FUNCTIONS)
        if end == len(messages) or not words_missing(expected, messages[:end]):
            assert served_template(name).render(chat_of(messages[:end], FUNCTIONS)) == expected


@pytest.mark.parametrize("name", ["deepseekv3_v2", "deepseekv3_v5"])
def test_deepseek_gets_arguments_as_the_client_spelled_them(
    served_template, reference_prompt, name
):
    """These templates show no tools, so none are offered."""
    messages = messages_of(RICH_LOOP.replace("thought+", ""))
    messages[2]["tool_calls"][0]["function"]["arguments"] = '{"n":1.50}'
    expected = reference_prompt(messages, parses_arguments=False)
    assert served_template(name).render(chat_of(messages)) == expected


@pytest.mark.parametrize("name", WITH_TOOLS)
@pytest.mark.parametrize("begun", ["It is", "It is ", " It is\n", ""])
def test_a_message_is_continued_as_by_transformers(served_template, reference_prompt, name, begun):
    messages = [*messages_of("user text user"), {"role": "assistant", "content": begun}]
    expected = reference_prompt(messages, FUNCTIONS, continue_final_message=True)
    chat = chat_of(messages, FUNCTIONS, continues_final_message=True)
    assert served_template(name).render(chat) == expected


@pytest.mark.parametrize(
    ("name", "effort", "options"),
    [
        ("qwen3", "none", {"enable_thinking": False}),
        ("qwen3_5_nothink", "low", {"enable_thinking": True}),
        ("qwen3_8", "low", {"reasoning_effort": "low"}),
        ("qwen3_8", "high", {"reasoning_effort": "xhigh"}),
        ("qwen3_8", "none", {"enable_thinking": False}),
        ("deepseekv3_v5", "high", {"thinking": True}),
        ("ibm-granite-granite-3.3-2B-Instruct", "medium", {"thinking": True}),
        ("mistral_medium_3_5", "medium", {"reasoning_effort": "high"}),
        ("gptoss", "high", {"reasoning_effort": "high"}),
    ],
)
def test_reasoning_effort_sets_the_templates_own_variables(
    served_template, reference_prompt, name, effort, options
):
    messages = messages_of("user")
    prompt = served_template(name).render(chat_of(messages, reasoning_effort=effort))
    assert prompt == reference_prompt(messages, **options)


REFUSE_PLAIN_TEXT = {
    "CohereForAI-c4ai-command-r-plus-tool_use",
    "IFM-K2-Horizon",
    "NousResearch-Hermes-2-Pro-Llama-3-8B-tool_use",
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use",
    "idefics2",
    "idefics3",
    "llava_next",
    "meetkai-functionary-medium-v3.1",
    "qwen3_coder_v2",
    "smolvlm",
}
"""In transformers these need tools, thoughts or content in parts."""


@pytest.mark.parametrize("name", sorted(set(NAMES) - REFUSE_PLAIN_TEXT))
def test_a_plain_chat_is_rendered_as_by_transformers(served_template, reference_prompt, name):
    messages = messages_of("user text user")
    for adds_prompt in (True, False):
        prompt = served_template(name).render(chat_of(messages, adds_generation_prompt=adds_prompt))
        assert prompt == reference_prompt(messages, add_generation_prompt=adds_prompt)
