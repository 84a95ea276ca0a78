"""Every published template shows all of an agent's conversation, or says why it can't."""

import pytest

from pdmesh.errors import RequestError
from tests.support.conversations import FUNCTIONS, chat_of, messages_of, words_missing
from tests.support.published import FOLDER

NOT_FOR_CHATS = {
    "MiniMaxAI-MiniMax-Music3-tts",
    "Zyphra-ZONOS3-Mini-tts",
    "fireworks-ai-llama-3-firefunction-v2",
    "google-translategemma-4b-it",
    "hexgrad-Kokoro-82M-tts",
    "n4ze3m-tiny-voca-tts",
}
"""These make speech or translations, or need variables of their own."""
NAMES = sorted({path.stem for path in FOLDER.glob("*.jinja")} - NOT_FOR_CHATS) or ["qwen3"]
SHAPES = [
    "system developer user user thought+text+call+call tool tool cut_call tool text system user "
    "text thought+call tool developer user call tool",
    "developer user call+call+call tool tool tool call tool text user",
    "system user text+call tool text+call tool text user text+call tool",
    "system user call tool user call user",
    "system text user empty user text text user",
    "user system",
    "call tool",
    "system",
]
PYDANTIC_SCHEMA = {
    "type": "object",
    "$defs": {"Level": {"enum": ["low", "high"]}},
    "properties": {
        "level": {"$ref": "#/$defs/Level"},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}], "default": None},
        "tags": {"type": "array"},
        "size": {"type": ["integer", "null"]},
        "anything": True,
    },
}
ODD_FUNCTIONS = [{"name": "word902"}, {"name": "word903", "parameters": PYDANTIC_SCHEMA}]


@pytest.mark.parametrize("name", NAMES)
def test_each_text_call_result_and_tool_is_in_the_prompt(served_template, name):
    for shape in SHAPES:
        messages = messages_of(shape)
        for functions in (FUNCTIONS, ODD_FUNCTIONS, []):
            prompt = served_template(name).render(chat_of(messages, functions))
            assert not words_missing(prompt, messages, functions), shape


@pytest.mark.parametrize("name", NAMES)
def test_a_continued_answer_ends_the_prompt(served_template, name):
    for begun in ("It is", "<think>Hm, so", "<think>Hm.</think>It is"):
        messages = [*messages_of("system user call tool"), {"role": "assistant", "content": begun}]
        chat = chat_of(messages, FUNCTIONS, continues_final_message=True)
        prompt = served_template(name).render(chat)
        assert prompt.endswith(begun)
        assert not words_missing(prompt, messages, FUNCTIONS)


@pytest.mark.parametrize("name", NAMES)
def test_every_reasoning_effort_is_taken(served_template, name):
    for effort in ("none", "minimal", "low", "medium", "high", "xhigh", "max"):
        chat = chat_of(messages_of("user"), reasoning_effort=effort)
        assert "word0" in served_template(name).render(chat)


@pytest.mark.parametrize("name", sorted(NOT_FOR_CHATS))
def test_a_template_that_is_not_for_chats_says_so_at_start_up_or_in_its_refusal(
    served_template, name, caplog
):
    template = served_template(name)
    if "it leaves out the text of message" not in caplog.text:
        with pytest.raises(RequestError, match=r"the chat template refused them: ."):
            template.render(chat_of(messages_of(SHAPES[0]), FUNCTIONS))


@pytest.mark.parametrize(
    ("name", "shape", "expected"),
    [
        ("qwen3_5_think", "user cut_call tool", '<parameter=malformed_arguments>\n{"city": "word1'),
        ("qwen3", "user cut_call tool", '"arguments": {"city": "word1 é"}\n</tool_call>'),
        ("qwen3_5_think", "user text system user", "<|im_start|>user\nword2<|im_end|>"),
        ("qwen3_5_think", "system developer user", "word0\n\nword1<|im_end|>"),
        ("qwen3", "user thought+call tool", "<think>\nI should think.\n</think>"),
        (
            "mistralai-Ministral-3-14B-Reasoning-2512",
            "user thought+call tool",
            "[THINK]I should think.[/THINK][TOOL_CALLS]word900[ARGS]",
        ),
        (
            "llama3_1",
            "user call+call tool tool",
            '"word3"<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n{"name": "word900"',
        ),
        ("granite-3.1", "user call tool", 'assistant<|end_of_role|><|tool_call|>[{"name": "word9'),
        ("granite-3.1", "user call tool", "<|start_of_role|>tool<|end_of_role|>word2"),
        ("deepseekv3_v5", "user call tool", "<｜tool▁output▁begin｜>word2"),  # noqa: RUF001
        ("mistralai-Mistral-Nemo-Instruct-2407", "system user call tool", "[INST]word0\n\nword1"),
        ("mistralai-Mistral-Nemo-Instruct-2407", "system user call tool user", "[TOOL_RESULTS]"),
        ("gemma4", "developer user", "<|turn>system\nword0"),
        ("MiniMax-M3", "user call tool", '<tool_call>\n{"name": "word900"'),
    ],
)
def test_a_replay_keeps_as_much_of_the_models_own_form_as_it_can(
    served_template, name, shape, expected
):
    assert expected in served_template(name).render(chat_of(messages_of(shape), FUNCTIONS))


def test_mistrals_calls_and_results_get_matching_ids_of_nine_characters(served_template):
    messages = messages_of("user call tool")
    messages[1]["tool_calls"][0]["id"] = messages[2]["tool_call_id"] = "call_0123456789abcdef"
    template = served_template("Mistral-Small-3.2-24B-Instruct-2506")
    prompt = template.render(chat_of(messages, FUNCTIONS))
    call_id = prompt.partition("[CALL_ID]")[2].partition("[ARGS]")[0]
    assert len(call_id) == 9
    assert f"[TOOL_RESULTS]{call_id}[TOOL_CONTENT]word2" in prompt
