"""A conversation is reshaped as far as its template needs, and nothing of it is lost."""

import functools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pdmesh.gateway.openai.messages import ChatFields
from pdmesh.gateway.request import Chat, Request
from pdmesh.gateway.text.chat_template import ChatSettings, ChatTemplate
from pdmesh.gateway.text.messages import template_call, template_message

from pdmesh.errors import RequestError
from pdmesh.openai_shapes import RequestMessage
from pdmesh.sampling.params import SamplingParams
from tests.support.answers import (
    USER,
    Parts,
    outputs_of,
    parts_of,
    preprocessor_of,
    save_vocabulary,
)
from tests.support.conversations import FUNCTIONS, chat_of, messages_of, words_missing

TURN = "[{{ m.role }}:{{ m.content }}]"
PLAIN = f"{{% for m in messages %}}{TURN}{{% endfor %}}"
OPENING = "{% if add_generation_prompt %}[assistant:{% endif %}"
ALTERNATING = (
    "{% for m in messages %}{% if m.role != loop.cycle('user', 'assistant') %}"
    f"{{{{ raise_exception('roles must alternate') }}}}{{% endif %}}{TURN}{{% endfor %}}"
)
FIRST_SYSTEM_ONLY = (
    f"{{% for m in messages %}}{{% if loop.first or m.role != 'system' %}}{TURN}{{% endif %}}"
    "{% endfor %}"
)
ONE_CALL = (
    "{% for tool in tools %}{{ tool.function.name + tool.function.description }}{% endfor %}"
    "{% for m in messages %}{% if m.tool_calls %}{% set call = m.tool_calls[0].function %}"
    f"<tool_call>{{{{ call.name + call.arguments }}}}{{% else %}}{TURN}{{% endif %}}{{% endfor %}}"
)
SWITCHED = PLAIN + "{{ enable_thinking }}"
GRADED = (
    "{% if reasoning_effort | default('low') not in ['low', 'high'] %}"
    "{{ raise_exception('no such effort') }}{% endif %}" + PLAIN + "{{ reasoning_effort }}"
)
KINDS = [
    *("system", "developer", "user", "text", "empty", "thought+text", "call", "call tool"),
    *("text+call+call tool tool", "thought+cut_call tool"),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_vocabulary(tmp_path_factory.mktemp("vocabulary"))


@pytest.fixture(scope="module")
def render(folder):
    load = functools.cache(lambda source: ChatTemplate(folder, ChatSettings(chat_template=source)))
    return lambda source, chat: load(source).render(chat)


@settings(max_examples=100, deadline=None)
@given(
    source=st.sampled_from([PLAIN, ALTERNATING, FIRST_SYSTEM_ONLY, ONE_CALL]),
    kinds=st.lists(st.sampled_from(KINDS), min_size=1, max_size=8),
    functions=st.sampled_from([[], FUNCTIONS, [{"name": "word902"}]]),
)
def test_any_conversation_is_shown_whole(render, source, kinds, functions):
    messages = messages_of(" ".join(kinds))
    assert not words_missing(render(source, chat_of(messages, functions)), messages, functions)


@pytest.mark.parametrize(
    ("source", "shape", "expected"),
    [
        (PLAIN, "developer user user", "[system:word0][user:word1][user:word2]"),
        (PLAIN + "{# 'developer' #}", "developer user", "[developer:word0][user:word1]"),
        (ALTERNATING, "system user user", "[user:word0\n\nword1\n\nword2]"),
        (ALTERNATING, "text user", "[user: ][assistant:word0][user:word1]"),
        (FIRST_SYSTEM_ONLY, "system system user", "[system:word0\n\nword1][user:word2]"),
        (FIRST_SYSTEM_ONLY, "user text system", "[user:word0][assistant:word1][user:word2]"),
        (
            PLAIN + "{# <think></think> #}",
            "thought+text",
            "[assistant:<think>I should think.</think>word0]",
        ),
        (PLAIN + "{{ messages[0].thinking }}", "thought+text", "[assistant:word0]I should think."),
        (PLAIN + "{{ messages[0].reasoning }}", "thought+text", "[assistant:word0]I should think."),
    ],
)
def test_roles_and_thoughts_change_only_where_the_template_needs_it(
    render, source, shape, expected
):
    assert render(source, chat_of(messages_of(shape))) == expected


def test_each_of_several_calls_is_followed_by_its_own_result(render):
    user, calls, first, second = messages_of("user text+call+call tool tool")
    call = '<tool_call>word900{"city": "word%d é", "days": 2}'
    expected = f"[user:word0][assistant:word1]{call % 2}[tool:word4]{call % 3}[tool:word5]"
    assert render(ONE_CALL, chat_of([user, calls, second, first])) == expected


def test_a_tool_is_shown_with_the_clients_keys_in_the_clients_order(render):
    function = {"name": "f", "strict": False, "parameters": {}, "description": "Does it."}
    tools = [{"type": "function", "function": function}]
    chat = ChatFields.model_validate({"tools": tools}).to_chat([RequestMessage(**USER)])
    assert json.dumps(tools) in render("<tool_call>{{ tools | tojson }}" + PLAIN, chat)


def test_earlier_calls_are_shown_when_no_tool_may_be_called(render):
    messages = messages_of("user call tool")
    prompt = render(PLAIN, chat_of(messages, FUNCTIONS, "none"))
    assert words_missing(prompt, messages, FUNCTIONS) == {"word901"}


def test_a_result_gets_its_tools_name_where_the_template_needs_one(render):
    source = ONE_CALL.replace(TURN, "{{ m.name + '=' if m.role == 'tool' }}{{ m.content }}")
    source = source.replace("+ call.arguments", "+ (call.arguments | tojson)")
    assert "word900=word2" in render(source, chat_of(messages_of("user call tool"), FUNCTIONS))


@pytest.mark.parametrize(
    ("text", "arguments"), [("", {}), (" ", {}), ('{"a": 1', '{"a": 1'), ("[1]", "[1]")]
)
def test_arguments_that_are_no_json_object_are_kept(text, arguments):
    assert template_call("1", "f", text)["function"]["arguments"] == arguments


def test_only_an_assistant_has_calls():
    with pytest.raises(RequestError, match="a user message can't have tool calls"):
        template_message("user", "a", tool_calls=[template_call("1", "f", "")])


def test_a_message_that_no_form_shows_is_refused_by_its_place(render):
    source = PLAIN.replace("in messages", "in messages[-3:]")
    with pytest.raises(RequestError, match=r"leaves out the text of message 0 \(user\)"):
        render(source, chat_of(messages_of("user text user text user")))


def test_a_part_that_is_left_out_is_found_among_many_like_rounds(render):
    messages = messages_of("user text " * 9 + "user text system " + "user text " * 9 + "user")
    assert not words_missing(render(FIRST_SYSTEM_ONLY, chat_of(messages)), messages, [])


def test_a_template_that_never_shows_history_is_served_with_a_warning(render, caplog):
    assert render("{{ messages[-1].content }}", chat_of(messages_of("user text user"))) == "word2"
    assert "leaves out the text of message 0" in caplog.text


@pytest.mark.parametrize(
    ("source", "effort", "options", "ending"),
    [
        (PLAIN, "high", {}, ""),
        (PLAIN, None, {"enable_thinking": False, "thinking": False}, ""),
        (SWITCHED, None, {}, ""),
        (SWITCHED, "none", {}, "False"),
        (SWITCHED, "low", {}, "True"),
        (SWITCHED, "low", {"enable_thinking": False}, "False"),
        (SWITCHED, None, {"thinking": False}, "False"),
        (GRADED, "low", {}, "low"),
        (GRADED, "medium", {}, "high"),
        (GRADED, "none", {}, "low"),
        (GRADED, "high", {"reasoning_effort": "low"}, "low"),
    ],
)
def test_thinking_is_set_by_the_names_that_the_template_reads(
    render, source, effort, options, ending
):
    chat = Chat([USER], template_options=options, reasoning_effort=effort)
    assert render(source, chat) == "[user:hello]" + ending


@pytest.mark.parametrize(
    ("source", "options"),
    [
        (PLAIN, {"enable_thinking": True}),
        (PLAIN + "<think>", {"enable_thinking": False}),
        (GRADED + "<think>", {"enable_thinking": False}),
        (SWITCHED, {"enable_thinkng": False}),
    ],
)
def test_a_variable_that_would_have_no_effect_is_refused_by_name(render, source, options):
    with pytest.raises(RequestError, match=f"takes no {min(options)}"):
        render(source, Chat([USER], template_options=options))


def continued(begun, **fields):
    messages = [USER, {"role": "assistant", "content": begun, **fields}]
    return Chat(messages, continues_final_message=True)


def test_a_prompt_ends_where_the_chat_says(render):
    source = PLAIN + OPENING
    assert render(source, Chat([USER])) == "[user:hello][assistant:"
    assert render(source, Chat([USER], adds_generation_prompt=False)) == "[user:hello]"
    assert render(source, continued("It ")) == "[user:hello][assistant:It "
    trimming = source.replace("m.content", "m.content | trim")
    assert render(trimming, continued("It ")) == "[user:hello][assistant:It"


def test_a_continued_thought_survives_a_template_that_drops_thoughts(render):
    source = PLAIN.replace("m.content", "m.content.split('</think>')[-1]") + OPENING + "<think>"
    begun = "<think>Hm.</think>It"
    assert render(source, continued(begun)) == f"[user:hello][assistant:{begun}"


def test_a_message_with_calls_cannot_be_continued(render):
    with pytest.raises(RequestError, match="continue_final_message: the final message ends with"):
        render(PLAIN, continued("It", tool_calls=[template_call("1", "f", "")]))


@pytest.mark.parametrize(
    ("before", "begun", "rest", "expected"),
    [
        ("", "It is", " so <think>.", Parts(text=" so <think>.")),
        ("", "<think>Hm,", " so.</think>\nYes", Parts(" so.", "Yes")),
        ("", "<think>Hm.</think>It", " is", Parts(text=" is")),
        ("", "", "<think>Hm.</think>Yes", Parts("Hm.", "Yes")),
        ("<think>", "Hm,", " so.</think>Yes", Parts(" so.", "Yes")),
        ("<think></think>", "It", " is", Parts(text=" is")),
    ],
)
def test_a_continued_answer_is_read_from_where_it_stands(folder, before, begun, rest, expected):
    """`before` is what the template itself writes before an answer."""
    source = PLAIN.replace(":", f":{{{{ '{before}' if m.role == 'assistant' }}}}")
    model = preprocessor_of(folder, chat_template=source, reasoning_parser="qwen3")
    request = Request("", None, [continued(begun)], SamplingParams())
    assert parts_of(outputs_of(model, request, model.tokenizer.encode(rest))) == expected
