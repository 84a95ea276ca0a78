"""Programs that were written for the released Python client keep working."""

import json

from tests.compat.differences import lost_entries
from tests.compat.versions import CURRENT, RELEASED
from tests.support import tiny


def test_the_client_keeps_its_released_names_and_signatures():
    released = RELEASED.run_program("describe_client.py")
    assert released["Client.generate_all(n): default"] == "1"
    assert lost_entries(released, CURRENT.run_program("describe_client.py")) == []


def test_the_released_client_works_against_the_current_gateway(current_mesh, reference):
    address = current_mesh.get("/mesh").json()["grpc"]
    prompt = tiny.prompt_of(20)
    expected = reference.greedy(prompt, 8)
    assert RELEASED.run_program("use_client.py", address, json.dumps(prompt), 8) == {
        "tokens": expected,
        "finish_reason": "length",
        "usage": [20, 8],
        "echoed": prompt,
        "has_logprobs": True,
        "batch": [expected] * 4,
        "streamed": expected,
        "chat": reference.reply("hello", 8),
        "schema_keys": ["on"],
        "tool_call": ["lamp", ["on"]],
        "round_trip": "the lazy dog",
        "models": [["tiny", 4096]],
        "bad_field": ["InvalidRequestError", "top_p"],
        "other_model": "NotFoundError",
        "asynchronous": expected,
    }
