"""What each field of an OpenAI body or a gRPC message becomes, and which are refused."""

import json
from dataclasses import replace

import pytest
from pdmesh.gateway.catalog import Catalog
from pdmesh.gateway.openai import dialects, jobs
from pdmesh.gateway.openai.requests import ChatBody, CompletionBody
from pdmesh.gateway.request import JSON_OBJECT, Choices, Grammar, JsonSchema, Regex
from pdmesh.gateway.rpc import jobs as rpc_jobs
from pdmesh.gateway.rpc.requests import read_request
from pdmesh.gateway.sampling_defaults import OPENAI_DEFAULTS, SamplingDefaults
from tokenizers import Tokenizer, processors

from pdmesh.errors import RequestError
from pdmesh.v1 import inference_pb2 as pb
from tests.support import openapi
from tests.support.answers import USER, preprocessor_of, save_vocabulary

DEFAULTS = SamplingDefaults(OPENAI_DEFAULTS)
SCHEMA = {"type": "array"}
GBNF = 'root ::= "a"'


def function(name, **fields):
    return {"type": "function", "function": {"name": name, **fields}}


TOOLS = [function("f"), function("g")]


def encoded(body):
    return json.dumps(body).encode()


def chat(**fields):
    body = ChatBody.parse(encoded({"messages": [USER], "seed": 0} | fields))
    return replace(body.to_request(DEFAULTS), id="")


def completion(**fields):
    body = CompletionBody.parse(encoded({"prompt": "a", "seed": 0} | fields))
    return replace(body.to_request(DEFAULTS), id="")


def over_grpc(**fields):
    message = pb.GenerateRequest(**{"messages": [USER], "seed": 0} | fields)
    return replace(read_request(message, "", DEFAULTS), id="", model=None)


def refused_field(read, **fields):
    with pytest.raises(RequestError) as raised:
        read(**fields)
    assert str(raised.value).startswith(f"{raised.value.field}: ")
    return raised.value.field


HARMLESS = {
    "store": True,
    "verbosity": "low",
    "prediction": {"type": "content", "content": "a"},
    "function_call": "none",
    "skip_special_tokens": True,
    "spaces_between_special_tokens": False,
    "include_stop_str_in_output": False,
    "continue_final_message": False,
    "min_tokens": 0,
    "priority": 0,
    "best_of": 1,
    "echo": False,
    "logprobs": False,
    "logit_bias": [],
    "stop": [""],
    "tools": [],
    "use_beam_search": False,
    "length_penalty": 1.0,
    "bad_words": [],
    "truncate_prompt_tokens": None,
    "structured_outputs": {"regex": None, "disable_any_whitespace": False},
    "separate_reasoning": True,
    "no_stop_trim": False,
    "rid": "a",
    "cache_prompt": False,
    "repeat_penalty": 1.0,
    "repeat_last_n": 64,
    "mirostat": 0,
    "mirostat_tau": 5.0,
    "typical_p": 1,
    "grammar": "",
    "keep_alive": "5m",
    "options": {"num_ctx": 8192, "temperature": None},
    "stream_options": {"include_obfuscation": False},
}


@pytest.mark.parametrize("read", [chat, completion])
def test_a_field_that_cannot_change_the_answer_leaves_the_request_as_it_was(read):
    for name, value in HARMLESS.items():
        assert read(**{name: value}) == read(), name
    assert read(**HARMLESS) == read()


def test_each_field_of_openais_document_is_known_or_asks_for_what_is_not_served():
    schemas = openapi.openai_components()["schemas"]

    def names(schema):
        if "$ref" in schema:
            return names(schemas[schema["$ref"].rpartition("/")[2]])
        return set(schema.get("properties", ())).union(*map(names, schema.get("allOf", ())))

    def unknown(name, body):
        return names(schemas[name]) - body.model_fields.keys() - dialects.HARMLESS.keys()

    assert unknown("CreateCompletionRequest", CompletionBody) == set()
    unserved = {"audio", "moderation", "web_search_options"}
    assert unknown("CreateChatCompletionRequest", ChatBody) == unserved


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"mirostat": 2}, "mirostat"),
        ({"use_beam_search": True}, "use_beam_search"),
        ({"bad_words": ["a"]}, "bad_words"),
        ({"truncate_prompt_tokens": 5}, "truncate_prompt_tokens"),
        ({"lora_path": "a"}, "lora_path"),
        ({"web_search_options": {}}, "web_search_options"),
        ({"functions": [{"name": "f"}]}, "functions"),
        ({"verbosity": "loud"}, "verbosity"),
        ({"repeat_penalty": 1.1, "repeat_last_n": 64}, "repeat_last_n"),
        ({"repeat_penalty": 1.1, "repetition_penalty": 1.2}, "repeat_penalty"),
        ({"options": {"top_k": 1}, "top_k": 2}, "options.top_k"),
        ({"options": {"mirostat": 1}}, "mirostat"),
        ({"options": 5}, "options"),
        ({"max_tokens": -2}, "max_tokens"),
        ({"min_tokens": 6, "max_tokens": 5}, "min_tokens"),
        ({"min_tokens": 2**70}, "min_tokens"),
        ({"min_token": 0}, "min_token"),
        ({"stream_options": {"include_usge": True}}, "stream_options.include_usge"),
        ({"structured_outputs": {"regx": "a"}}, "structured_outputs.regx"),
        ({"structured_outputs": {"choice": []}}, "structured_outputs.choice"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structured_outputs.structural_tag"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "structured_outputs"),
        ({"response_format": {"type": "json_object"}, "regex": "a"}, "regex"),
        ({"response_format": {"type": "structural_tag"}}, "response_format.type"),
        ({"response_format": {"type": "text", "schema": {}}}, "response_format"),
        ({"guided_json": "{"}, "guided_json"),
        ({"guided_json": 5}, "guided_json"),
        ({"tools": [{"type": "custom", "custom": {}}]}, "tools[0].type"),
        ({"tools": [function("f", paramters={})]}, "tools[0].function.paramters"),
        ({"tools": [function("f", defer_loading=True)]}, "tools[0].function.defer_loading"),
        ({"tools": TOOLS, "tool_choice": {"type": "allowed_tools"}}, "tool_choice"),
        ({"think": False, "reasoning_effort": "high"}, "reasoning_effort"),
        ({"thinking": {"type": "enabled", "budget_tokens": 9}}, "thinking.budget_tokens"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "continue_final_message"),
    ],
    ids=str,
)
def test_a_typo_or_a_field_that_would_change_the_answer_is_refused_by_name(fields, field):
    assert refused_field(chat, **fields) == field


@pytest.mark.parametrize(
    "fields", [{"tools": TOOLS}, {"continue_final_message": True}, {"reasoning_effort": "low"}]
)
def test_a_prompt_is_refused_with_a_field_that_needs_a_chat(fields):
    (name,) = fields
    assert refused_field(completion, **fields) == name
    fields = {"tools": [{"name": "f"}]} if name == "tools" else fields
    assert refused_field(over_grpc, messages=[], prompt="a", **fields) == name


@pytest.mark.parametrize(
    ("given", "own"),
    [
        ({"repeat_penalty": 1.2}, {"repetition_penalty": 1.2}),
        ({"repeat_penalty": 1, "repetition_penalty": 1.2}, {"repetition_penalty": 1.2}),
        ({"n_predict": 5}, {"max_tokens": 5}),
        ({"n_predict": -1, "max_tokens": 5}, {"max_tokens": 5}),
        ({"options": {"num_predict": 5, "top_k": 3}}, {"max_tokens": 5, "top_k": 3}),
        ({"no_stop_trim": True}, {"include_stop_str_in_output": True}),
        ({"extra_key": "a"}, {"cache_salt": "a"}),
        ({"top_p": 0}, {"top_k": 1}),
        ({"stop": ["", "a"]}, {"stop": "a"}),
        ({"think": False}, {"reasoning_effort": "none"}),
        ({"think": "high"}, {"reasoning_effort": "high"}),
        ({"enable_thinking": True, "reasoning_effort": "low"}, {"reasoning_effort": "low"}),
        ({"reasoning": {"effort": "low", "summary": "auto"}}, {"reasoning_effort": "low"}),
        ({"thinking": {"type": "adaptive"}}, {"reasoning_effort": "medium"}),
        ({"tools": [function("f") | {"cache_control": {}}]}, {"tools": [function("f")]}),
    ],
    ids=str,
)
def test_another_servers_way_to_say_something_means_the_same(given, own):
    assert chat(**given) == chat(**own) != chat()


def test_max_tokens_of_minus_one_leaves_the_rest_of_the_context():
    assert (completion().max_tokens, completion(max_tokens=-1).max_tokens) == (16, None)


@pytest.mark.parametrize(
    ("field", "value", "constraint"),
    [
        ("structured_outputs", {"json": SCHEMA}, JsonSchema(SCHEMA)),
        ("structured_outputs", {"json": json.dumps(SCHEMA)}, JsonSchema(SCHEMA)),
        ("structured_outputs", {"json_object": True}, JSON_OBJECT),
        ("structured_outputs", {"choice": ["a", "b"]}, Choices(["a", "b"])),
        ("structured_outputs", {"regex": "a+"}, Regex("a+")),
        ("structured_outputs", {"grammar": GBNF}, Grammar(GBNF)),
        ("guided_json", SCHEMA, JsonSchema(SCHEMA)),
        ("guided_choice", ["a"], Choices(["a"])),
        ("guided_regex", "a+", Regex("a+")),
        ("guided_grammar", GBNF, Grammar(GBNF)),
        ("json_schema", json.dumps(SCHEMA), JsonSchema(SCHEMA)),
        ("regex", "a+", Regex("a+")),
        ("ebnf", GBNF, Grammar(GBNF)),
        ("grammar", GBNF, Grammar(GBNF)),
        ("format", "json", JSON_OBJECT),
        ("response_format", {"type": "json_object", "schema": SCHEMA}, JsonSchema(SCHEMA)),
        (
            "response_format",
            {"type": "json_schema", "json_schema": {"schema": SCHEMA, "strict": True}},
            JsonSchema(SCHEMA, is_strict=True),
        ),
    ],
)
def test_a_constraint_is_read_under_each_servers_name(field, value, constraint):
    for request in (chat(**{field: value}), completion(**{field: value})):
        assert (request.constraint_field, request.constraint) == (field, constraint)


@pytest.mark.parametrize(
    "fields",
    [
        {"min_tokens": 3},
        {"include_stop_str_in_output": True},
        {"skip_special_tokens": False},
        {"add_special_tokens": True},
        {"add_generation_prompt": False},
        {"continue_final_message": True},
        {"reasoning_effort": "high"},
        {"top_p": 0},
        {"stop": ["", "a"]},
        {"structured_outputs": {"json": json.dumps(SCHEMA)}},
        {"structured_outputs": {"json_object": True}},
        {"structured_outputs": {"choice": ["a", "b"]}},
        {"structured_outputs": {"regex": "a+"}},
        {"structured_outputs": {"grammar": GBNF}},
    ],
    ids=str,
)
def test_a_parameter_has_the_same_effect_over_http_and_grpc(fields):
    expected = chat(**fields)
    assert expected != chat()
    assert replace(over_grpc(**fields), constraint_field=expected.constraint_field) == expected


def test_a_grpc_schema_is_strict_only_when_asked():
    assert over_grpc(json_schema="{}").constraint == JsonSchema({})
    assert over_grpc(json_schema="{}", strict_schema=True).constraint == JsonSchema({}, True)


def test_allowed_tools_narrow_what_may_be_called_and_must_be_offered():
    def choice(name):
        allowed = {"mode": "required", "tools": [function(name)]}
        return {"type": "allowed_tools", "allowed_tools": allowed}

    tools = chat(tools=TOOLS, tool_choice=choice("g")).tools
    assert ([tool.name for tool in tools.callable], len(tools.offered)) == (["g"], 2)
    assert tools.is_forced
    message = {"tools": [{"name": "f"}, {"name": "g"}], "allowed_tools": ["g"]}
    assert over_grpc(**message, tool_choice="required").tools == tools
    assert refused_field(over_grpc, **message, tool_choice="f") == "tool_choice"
    assert refused_field(chat, tools=TOOLS, tool_choice=choice("h")) == "tool_choice"


def assistant(**fields):
    return chat(messages=[USER, {"role": "assistant"} | fields])


CALL = {"id": "1"} | function("f", arguments='{"a": 1}')


def test_a_reply_is_taken_back_with_what_clients_add_to_it():
    additions = {
        "content": None,
        "refusal": None,
        "annotations": [],
        "audio": None,
        "function_call": None,
        "parsed": {"a": 1},
        "images": [],
        "provider_specific_fields": {"refusal": None},
    }
    called = function("f", arguments={"a": 1}, parsed_arguments={"a": 1})
    calls = [called | {"id": "1", "index": 0, "type": None}]
    assert assistant(**additions, tool_calls=calls) == assistant(tool_calls=[CALL])
    assert assistant(content=None, refusal="No.") == assistant(content="No.")
    assert assistant(content=[{"type": "refusal", "refusal": "No."}]) == assistant(content="No.")
    assert assistant(content="The", prefix=True).chat.continues_final_message


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning": "Hm."},
        {"thinking": "Hm."},
        {"reasoning": "Hm.", "reasoning_content": "Hm."},
        {"content": [{"type": "thinking", "thinking": "Hm.", "signature": ""}, "Hi"]},
        {"content": [{"type": "reasoning", "text": "Hm."}, {"type": "text", "text": "Hi"}]},
        {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}, "Hi"]},
    ],
)
def test_an_earlier_thought_reaches_the_template_once_however_it_is_sent(fields):
    message = assistant(**{"content": "Hi"} | fields).chat.messages[-1]
    assert message == {"role": "assistant", "content": "Hi", "reasoning_content": "Hm."}


@pytest.mark.parametrize(
    "fields",
    [
        {"audio": {"id": "a"}},
        {"images": ["a"]},
        {"function_call": {"name": "f", "arguments": ""}},
        {"tools": TOOLS},
        {"content": [{"type": "image_url", "image_url": {"url": "a"}}]},
        {"content": [{"type": "thinking", "thinking": "Hm."}], "role": "user"},
    ],
)
def test_a_part_of_a_message_that_the_model_cannot_be_shown_is_refused_by_name(fields):
    assert refused_field(assistant, **fields) == f"messages[1].{next(iter(fields))}"


@pytest.fixture(scope="module")
def catalog(tmp_path_factory):
    """Its tokenizer begins every text with `<s>`."""
    folder = save_vocabulary(tmp_path_factory.mktemp("bos"), markers=["<s>"])
    library = Tokenizer.from_file(str(folder / "tokenizer.json"))
    start = [("<s>", library.token_to_id("<s>"))]
    library.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=start)
    library.save(str(folder / "tokenizer.json"))
    return Catalog([preprocessor_of(folder)])


def tokenize(catalog, **body):
    return jobs.tokenize(encoded(body), catalog)["tokens"]


@pytest.mark.parametrize(
    "fields",
    [
        {"add_generation_prompt": False},
        {"continue_final_message": True},
        {"add_special_tokens": True},
    ],
    ids=str,
)
def test_tokenizing_a_chat_gives_the_prompt_that_it_would_be_answered_from(catalog, fields):
    (expected,) = catalog.prepare(chat(**fields)).prompts
    assert list(expected) != tokenize(catalog, messages=[USER])
    assert tokenize(catalog, messages=[USER], **fields, temperature=0.5) == list(expected)
    message = pb.TokenizeRequest(messages=[USER], **fields).SerializeToString()
    reply = pb.TokenizeResponse.FromString(rpc_jobs.tokenize(message, catalog))
    assert reply.token_ids == list(expected)


def test_a_text_gets_special_tokens_unless_it_comes_as_llama_server_takes_it(catalog):
    start, *plain = tokenize(catalog, prompt="a", add_generation_prompt=True)
    assert tokenize(catalog, prompt="a", add_special_tokens=False) == plain
    assert tokenize(catalog, content="a") == plain
    assert tokenize(catalog, content="a", add_special=True) == [start, *plain]
    for skips, text in ((False, "<s>a"), (True, "a")):
        body = {"tokens": [start, *plain], "skip_special_tokens": skips}
        assert jobs.detokenize(encoded(body), catalog) == {"prompt": text}
