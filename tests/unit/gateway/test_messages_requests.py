"""What a Messages API body becomes: the prompt that the model sees, or a refusal by name."""

import json
from dataclasses import replace

import pytest
from pdmesh.gateway import limits
from pdmesh.gateway.anthropic import jobs
from pdmesh.gateway.catalog import Catalog
from pdmesh.gateway.request import JsonSchema
from pdmesh.gateway.sampling_defaults import SamplingDefaults

from pdmesh.errors import Code, RequestError
from tests.support.answers import preprocessor_of, save_vocabulary

USER = {"role": "user", "content": "hello"}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOL = {"name": "f", "input_schema": SCHEMA}
FORMAT = {"type": "json_schema", "schema": SCHEMA}
CACHED = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
TOOL_USE = {"type": "tool_use", "id": "toolu_1", "name": "f", "input": {"city": "Paris"}}
RESULT = {"type": "tool_result", "tool_use_id": "toolu_1"}
REFERENCE = {"type": "tool_reference", "tool_name": "g"}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}


def text(words):
    return {"type": "text", "text": words}


def said(role, *blocks, **fields):
    return {"role": role, "content": list(blocks), **fields}


def body_of(**fields):
    return json.dumps({"model": "m", "max_tokens": 9, "messages": [USER]} | fields).encode()


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    return preprocessor_of(save_vocabulary(tmp_path_factory.mktemp("vocabulary")))


@pytest.fixture
def request_of(served):
    return lambda **fields: jobs.create(body_of(**fields), Catalog([served])).request


@pytest.fixture
def turns_of(request_of):
    def turns_of(*messages, **fields):
        chat = request_of(messages=messages, **fields).chat
        return [(message["role"], message["content"]) for message in chat.messages]

    return turns_of


def test_an_agents_conversation_becomes_the_messages_that_templates_expect(request_of):
    thought = {"type": "thinking", "thinking": "Hm.", "signature": "EqQBCgIYAhIM"}
    redacted = {"type": "redacted_thinking", "data": "EmwKAhgB"}
    messages = [
        USER,
        said("assistant", thought, redacted, text("Looking."), TOOL_USE),
        said("user", RESULT | {"content": [text("sunny"), text("warm")]}, text("Thanks.")),
    ]
    call = {"name": "f", "arguments": {"city": "Paris"}}
    chat = request_of(system=[text("Be brief."), text("Be kind.")], messages=messages).chat
    assert chat.messages == [
        {"role": "system", "content": "Be brief.\nBe kind."},
        USER,
        {
            "role": "assistant",
            "content": "Looking.",
            "reasoning_content": "Hm.",
            "tool_calls": [{"id": "toolu_1", "type": "function", "function": call}],
        },
        {"role": "tool", "content": "sunny\nwarm", "tool_call_id": "toolu_1"},
        {"role": "user", "content": "Thanks."},
    ]
    assert chat.wants_thought_apart
    assert not chat.continues_final_message


@pytest.mark.parametrize(
    ("fields", "shown"),
    [
        ({"content": "sunny", "is_error": False}, "sunny"),
        ({}, ""),
        ({"content": "no such city", "is_error": True}, "Error: no such city"),
        ({"content": "no such city", "status": "failed"}, "Error: no such city"),
    ],
)
def test_the_model_sees_a_tools_result_and_whether_it_failed(turns_of, fields, shown):
    turns = turns_of(USER, said("assistant", TOOL_USE), said("user", RESULT | fields))
    assert turns[2:] == [("tool", shown)]


def test_consecutive_messages_of_one_role_are_one_turn(turns_of):
    answers = [said("assistant", text("a")), said("assistant", text("b"))]
    turns = turns_of(USER, USER, *answers, USER)
    assert turns == [("user", "hello\nhello"), ("assistant", "a\nb"), ("user", "hello")]


def test_a_system_message_stays_in_its_place_until_it_is_cleared(turns_of):
    lasting = said("system", text("Be brief."))
    passing = said("system", text("It is late."), clear_at="next_user_message")
    answer = said("assistant", text("a"))
    turns = turns_of(USER, lasting, passing, answer, USER, passing)
    assert [content for _, content in turns] == ["hello", "Be brief.", "a", "hello", "It is late."]
    assert turns[1][0] == turns[4][0] == "system"


def test_claude_codes_billing_line_stays_out_of_the_prompt(turns_of):
    line = "x-anthropic-billing-header: cc_version=2.1.37; cch=fa690;"
    for system in ([text(line), text("Be brief.")], f"{line}\nBe brief."):
        assert turns_of(USER, system=system)[0] == ("system", "Be brief.")
    assert turns_of(said("user", text(line))) == [("user", line)]


@pytest.mark.parametrize(("prefill", "is_continued"), [("It is (", True), ("", False), ([], False)])
def test_a_final_assistant_message_is_continued_unless_empty(request_of, prefill, is_continued):
    chat = request_of(messages=[USER, {"role": "assistant", "content": prefill}]).chat
    assert chat.continues_final_message == is_continued
    assert chat.messages[-1]["content"] == (prefill or "hello")


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        (None, ("auto", None, True)),
        ({"type": "auto", "disable_parallel_tool_use": True}, ("auto", None, False)),
        ({"type": "any"}, ("required", None, True)),
        ({"type": "tool", "name": "f"}, ("required", "f", True)),
        ({"type": "none"}, ("none", None, True)),
    ],
)
def test_each_tool_choice_has_its_mode(request_of, choice, expected):
    tools = request_of(tools=[TOOL], tool_choice=choice).tools
    assert (tools.mode, tools.named, tools.is_parallel) == expected


def test_a_deferred_tool_is_offered_once_a_result_refers_to_it_or_it_is_chosen(request_of):
    tools = [TOOL, *(TOOL | {"name": name, "defer_loading": True} for name in "gh")]

    def offered(**fields):
        return [tool.name for tool in request_of(tools=tools, **fields).tools.offered]

    found = [USER, said("assistant", TOOL_USE), said("user", RESULT | {"content": [REFERENCE]})]
    assert offered() == ["f"]
    assert offered(messages=found) == ["f", "g"]
    assert offered(tool_choice={"type": "tool", "name": "h"}) == ["f", "h"]


def test_a_tool_keeps_its_schema_strictness_and_examples(request_of):
    spec = TOOL | {"description": "Looks.", "strict": True, "input_examples": [{"city": "Köln"}]}
    (tool,) = request_of(tools=[spec]).tools.offered
    assert (tool.parameters, tool.is_strict) == (SCHEMA, True)
    assert tool.description == 'Looks.\nExample inputs: [{"city": "Köln"}]'


@pytest.mark.parametrize(
    ("fields", "effort"),
    [
        ({}, None),
        ({"thinking": {"type": "adaptive"}}, "high"),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, "low"),
        ({"thinking": {"type": "enabled", "budget_tokens": 4096}}, "medium"),
        ({"thinking": {"type": "enabled", "budget_tokens": 31999}}, "high"),
        ({"thinking": {"type": "adaptive"}, "output_config": {"effort": "low"}}, "low"),
        ({"thinking": {"type": "disabled"}, "output_config": {"effort": "max"}}, "none"),
        ({"messages": [USER, {"role": "system", "output_config": {"effort": "low"}}]}, "low"),
    ],
)
def test_thinking_and_effort_choose_the_reasoning_effort(request_of, fields, effort):
    assert request_of(**fields).chat.reasoning_effort == effort


@pytest.mark.parametrize(
    "fields", [{"output_config": {"format": FORMAT}}, {"output_format": FORMAT}]
)
def test_a_format_under_either_name_is_enforced(request_of, fields):
    assert request_of(**fields).constraint == JsonSchema(SCHEMA, is_strict=True)


def test_sampling_that_is_left_out_comes_from_the_models_defaults(served):
    defaults = SamplingDefaults({"temperature": 0.6, "top_k": 20, "top_p": 0.9})
    catalog = Catalog([replace(served, sampling_defaults=defaults)])
    sampling = jobs.create(body_of(temperature=0, top_k=5), catalog).request.sampling
    assert (sampling.temperature, sampling.top_k, sampling.top_p) == (0, 5, 0.9)


@pytest.mark.parametrize(("room", "max_tokens"), [(10, 9), (9, 9), (8, 8), (1, 1)])
def test_max_tokens_is_lowered_to_what_the_context_leaves(served, room, max_tokens):
    num_tokens = jobs.count_tokens(body_of(), Catalog([served]))["input_tokens"]
    catalog = Catalog([replace(served, served_context_length=num_tokens + room)])
    request = jobs.create(body_of(), catalog).request
    assert catalog.prepare(request).request.max_tokens == max_tokens


def test_a_prompt_that_fills_the_context_is_refused_in_anthropics_words_but_counted(served):
    catalog = Catalog([replace(served, served_context_length=20)])
    body = body_of(system="z" * 30)
    with pytest.raises(RequestError, match="prompt is too long"):
        catalog.prepare(jobs.create(body, catalog).request)
    assert jobs.count_tokens(body, catalog)["input_tokens"] > 30


@pytest.mark.parametrize(
    "fields",
    [
        {"metadata": {"user_id": "u"}, "service_tier": "auto", "speed": "standard", **CACHED},
        {"inference_geo": "us", "diagnostics": {"previous_message_id": None}},
        {"container": None, "mcp_servers": [], "thinking": None, "stop_sequences": None},
        {"context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}},
        {"system": "", "stop_sequences": [""], "output_config": {}},
        {"messages": [said("user", text("hello") | CACHED | {"citations": None, "index": 0})]},
        {"tools": [TOOL | CACHED | {"type": "custom", "defer_loading": False, "strict": None}]},
        {"tools": [TOOL | {"allowed_callers": ["direct"], "eager_input_streaming": True}]},
    ],
    ids=str,
)
def test_a_field_that_cannot_change_the_answer_changes_nothing(request_of, fields):
    plain = request_of(tools=[TOOL])
    given = request_of(**{"tools": [TOOL]} | fields)
    assert replace(given, id=plain.id, sampling=plain.sampling) == plain


def in_turn(role, block):
    return {"messages": [USER, said(role, block), USER]}


@pytest.mark.parametrize(
    ("fields", "field", "words"),
    [
        (in_turn("user", IMAGE), "messages[1].content[0]", "'image' is not supported"),
        (in_turn("user", {"type": "document"}), "messages[1].content[0]", "'document'"),
        (in_turn("user", {"type": "x" * 9999}), "messages[1].content[0]", "'xxx"),
        (in_turn("user", {"type": []}), "messages[1].content[0]", "must be a block"),
        (in_turn("user", TOOL_USE), "messages[1].content[0]", "only text, tool_result"),
        (in_turn("user", text(5)), "messages[1].content[0].text", "string"),
        (
            in_turn("user", RESULT | {"content": [IMAGE]}),
            "messages[1].content[0].content[0]",
            "'image'",
        ),
        (in_turn("user", RESULT | {"status": "running"}), "messages[1].content[0].status", "fail"),
        (in_turn("assistant", {"type": "server_tool_use"}), "messages[1].content[0]", "server"),
        (
            in_turn("assistant", {"type": "thinking", "signature": "pdmesh:é"}),
            "messages[1].content[0]",
            "signature",
        ),
        (in_turn("tool", text("a")), "messages[1]", "user, assistant or system"),
        ({"messages": []}, "messages", "at least 1"),
        ({"messages": [said("assistant")]}, "messages", "no content"),
        ({"messages": [USER, said("assistant", TOOL_USE)]}, "messages", "tool_result"),
        ({"system": [IMAGE]}, "system[0]", "'image'"),
        ({"tools": [{"type": "web_search_20250305", "name": "s"}]}, "tools[0].type", "web_search"),
        (in_turn("user", RESULT | {"content": [REFERENCE]}), "messages", "'g' is not in tools"),
        ({"tools": [TOOL | {"allowed_callers": []}]}, "tools[0].allowed_callers", "direct"),
        ({"tools": [TOOL | {"stirct": True}]}, "tools[0].stirct", "not supported"),
        ({"tools": [TOOL] * (limits.MAX_TOOLS + 1)}, "tools", "at most"),
        ({"tools": [TOOL], "tool_choice": {"type": "tool"}}, "tool_choice", "name"),
        ({"tool_choice": {"type": "any"}}, "tool_choice", "not in tools"),
        ({"tool_choice": "auto"}, "tool_choice", "must be an object"),
        ({"container": "container_1"}, "container", "not supported"),
        ({"mcp_servers": [{"type": "url"}]}, "mcp_servers", "not supported"),
        ({"thread": {"type": "create"}}, "thread", "nothing is stored"),
        (
            {"context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}},
            "context_management.edits",
            "only edit",
        ),
        ({"output_config": {"task_budget": {}}}, "output_config.task_budget", "not supported"),
        ({"output_config": {"format": FORMAT}, "output_format": FORMAT}, "output_format", "one"),
        (
            {"output_config": {"format": FORMAT}, "messages": [USER, said("assistant", text("{"))]},
            "output_config.format",
            "last message",
        ),
        ({"max_tokens": -2}, "max_tokens", "0"),
        ({"temperature": -1}, "temperature", "0 or more"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "",
)
def test_what_cannot_be_served_is_refused_by_name(request_of, fields, field, words):
    with pytest.raises(RequestError, match=words) as refusal:
        request_of(**fields)
    assert (refusal.value.code, refusal.value.field) == (Code.INVALID, field)
    assert len(str(refusal.value)) < 300


@pytest.mark.parametrize("job", [jobs.create, jobs.count_tokens])
def test_a_body_past_the_gateways_limits_is_refused(served, job):
    with pytest.raises(RequestError, match=f"over {limits.MAX_CONTAINERS} lists and objects"):
        job(body_of(messages=[USER] * limits.MAX_CONTAINERS), Catalog([served]))
