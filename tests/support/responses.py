"""Checks a Responses stream against itself, and makes replies comparable."""

import json

OWN_FIELDS = {"id", "call_id", "item_id", "created_at", "completed_at"}
"""These differ between two replies to the same request."""
WEATHER_TOOL = {
    "type": "function",
    "name": "get_weather",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
}


def parse_events(data):
    return list(_events(data.splitlines()))


def streamed_events(mesh, **body):
    return _events(mesh.post("/v1/responses", stream=True, **body).iter_lines(chunk_size=None))


def _events(lines):
    """Yields the data of each event, which must be named for its type."""
    for name, data, blank in zip(*[iter(lines)] * 3, strict=True):
        event = json.loads(data.removeprefix(b"data: "))
        assert (name.decode(), blank) == (f"event: {event['type']}", b"")
        yield event


def without_ids(value):
    if isinstance(value, list):
        return list(map(without_ids, value))
    if isinstance(value, dict):
        return {key: without_ids(each) for key, each in value.items() if key not in OWN_FIELDS}
    return value


def final_response(events):
    """Builds the output from the deltas as a client does, and checks every event that sums up."""
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    created, in_progress, *middle, last = json.loads(json.dumps(events))
    assert (created["type"], in_progress["type"]) == ("response.created", "response.in_progress")
    assert (created["response"]["status"], created["response"]["output"]) == ("in_progress", [])
    items = []
    for event in middle:
        if event["type"] == "response.output_item.added":
            assert all(item["status"] != "in_progress" for item in items)
            items.append(event["item"])
        assert event["output_index"] == len(items) - 1
        assert items[-1]["status"] == "in_progress"
        _apply(event, items[-1])
    response = last["response"]
    assert last["type"] == f"response.{response['status']}"
    assert (response["id"], response["output"]) == (created["response"]["id"], items)
    return response


def _apply(event, item):
    _, subject, stage = event["type"].split(".")
    if subject == "output_item":
        item["status"] = event["item"]["status"]
        assert event["item"] == item
        return
    assert event["item_id"] == item["id"]
    if subject == "function_call_arguments":
        item["arguments"] += event.get("delta", "")
        assert stage == "delta" or event["arguments"] == item["arguments"]
        return
    key = "summary" if "summary" in subject else "content"
    if stage == "added":
        item[key].append(event["part"])
    part = item[key][event[f"{key}_index"]]
    if stage == "delta":
        part["text"] += event["delta"]
        part.get("logprobs", []).extend(event.get("logprobs", []))
    elif "part" in event:
        assert event["part"] == part
    else:
        assert (event["text"], event.get("logprobs")) == (part["text"], part.get("logprobs"))
