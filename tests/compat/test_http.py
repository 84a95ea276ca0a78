"""The same requests go to a released and a current mesh, whose replies must lack nothing."""

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.compat.differences import lost_fields
from tests.support import tiny
from tests.support.processes import events

COMPLETIONS = "/v1/completions"
CHAT_COMPLETIONS = "/v1/chat/completions"
PUBLIC_HEADERS = ("x-request-id", "x-trace-id")
LAMP = {
    "type": "object",
    "properties": {"on": {"type": "boolean"}},
    "required": ["on"],
    "additionalProperties": False,
}
GREEDY = {"max_tokens": 6, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
STREAMED = {
    "stream": True,
    "stream_interval": 2,
    "stream_options": {"include_usage": True, "continuous_usage_stats": True},
}
PROMPT = {"prompt": tiny.prompt_of(40)}
MESSAGES = {"messages": [{"role": "user", "content": "hello"}]}
TOOL_CALL = MESSAGES | {
    "temperature": 0,
    "tools": [{"type": "function", "function": {"name": "lamp", "parameters": LAMP}}],
    "tool_choice": "required",
    "parallel_tool_calls": False,
}
REPLY = {"role": "assistant", "content": [{"text": "hi"}], "refusal": None, "own_field": 1}
REPLAYED = {"messages": [*MESSAGES["messages"], REPLY, *MESSAGES["messages"]]}
SAMPLED = {
    "model": "tiny",
    "max_tokens": 6,
    "n": 2,
    "seed": 3,
    "temperature": 0.8,
    "top_k": 20,
    "top_p": 0.9,
    "min_p": 0.01,
    "repetition_penalty": 1.1,
    "presence_penalty": 0.1,
    "frequency_penalty": 0.1,
    "logit_bias": {"7": 1},
    "stop": ["fox"],
    "stop_token_ids": [9],
    "cache_salt": "salt",
    "user": "someone",
}
SCHEMA = {"type": "json_schema", "json_schema": {"name": "lamp", "schema": LAMP}}

# By name, the path, the body of a POST, and the status that the release answers with.
REQUESTS = {
    "completion": (COMPLETIONS, PROMPT | GREEDY, 200),
    "sampled completion": (COMPLETIONS, PROMPT | SAMPLED | {"best_of": 2}, 200),
    "scored completion": (COMPLETIONS, PROMPT | GREEDY | {"echo": True, "logprobs": 0}, 200),
    "streamed completion": (COMPLETIONS, PROMPT | GREEDY | STREAMED, 200),
    "chat": (CHAT_COMPLETIONS, MESSAGES | GREEDY | {"logprobs": True, "top_logprobs": 2}, 200),
    "sampled chat": (CHAT_COMPLETIONS, MESSAGES | SAMPLED | {"store": False, "metadata": {}}, 200),
    "streamed chat": (CHAT_COMPLETIONS, MESSAGES | GREEDY | STREAMED, 200),
    "schema": (
        CHAT_COMPLETIONS,
        MESSAGES | {"response_format": SCHEMA, "max_completion_tokens": 40},
        200,
    ),
    "tool call": (CHAT_COMPLETIONS, TOOL_CALL, 200),
    "streamed tool call": (CHAT_COMPLETIONS, TOOL_CALL | STREAMED, 200),
    "replayed reply": (CHAT_COMPLETIONS, REPLAYED | GREEDY, 200),
    "bad field": (COMPLETIONS, PROMPT | {"top_p": 2}, 400),
    "prompt beyond the context": (COMPLETIONS, {"prompt": tiny.prompt_of(5000)}, 400),
    "another model": (COMPLETIONS, PROMPT | {"model": "other"}, 404),
    "tokenize": ("/tokenize", {"prompt": "the fox", "add_special_tokens": False}, 200),
    "tokenize messages": ("/tokenize", MESSAGES, 200),
    "detokenize": ("/detokenize", {"tokens": [40, 41]}, 200),
    "flush cache": ("/flush_cache", {}, 200),
    "models": ("/v1/models", None, 200),
    "model": ("/v1/models/tiny", None, 200),
    "health": ("/health", None, 200),
    "ready": ("/ready", None, 200),
    "mesh": ("/mesh", None, 200),
}


def reply_of(mesh, path, body):
    response = mesh.get(path) if body is None else mesh.post(path, **body)
    media_type = response.headers["content-type"].partition(";")[0]
    return {
        "status": response.status_code,
        "media_type": media_type,
        "headers": {name: "" for name in PUBLIC_HEADERS if name in response.headers},
        "body": list(events(response)) if media_type == "text/event-stream" else response.json(),
    }


def metric_names(mesh):
    """Each metric's name with its type, and each series' name with its labels."""
    mesh.tokens(tiny.prompt_of(50), 4)  # Some series appear with the first answer or error.
    mesh.post(**PROMPT, top_p=2)
    mesh.await_idle()
    names = set()
    for family in text_string_to_metric_families(mesh.get("/metrics").text):
        names.add(f"{family.type} {family.name}")
        for sample in family.samples:
            names.add(sample.name)
            names.update(f"{sample.name}{{{label}}}" for label in sample.labels)
    return names


@pytest.mark.parametrize("name", REQUESTS)
def test_a_route_answers_with_the_released_status_and_fields(released_mesh, current_mesh, name):
    path, body, status = REQUESTS[name]
    released = reply_of(released_mesh, path, body)
    current = reply_of(current_mesh, path, body)
    assert released["status"] == status, released
    assert current["status"] == status, current
    assert current["media_type"] == released["media_type"]
    assert lost_fields(released, current) == []
    if status != 200:
        for key in ("type", "param", "code"):
            assert current["body"]["error"][key] == released["body"]["error"][key]


def test_metrics_keep_their_released_names_types_and_labels(released_mesh, current_mesh):
    released = metric_names(released_mesh)
    assert "pdmesh_worker_pages{pool}" in released
    assert sorted(released - metric_names(current_mesh)) == []
