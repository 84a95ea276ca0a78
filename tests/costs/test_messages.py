"""What the costliest bodies of the Messages API cost."""

import pytest
from pdmesh.gateway.limits import MAX_KEYS

from tests.support.costs import MAX_REFUSAL_CPU_S
from tests.support.gateway_costs import gateway_cpu_s, start_background_process

USER = {"role": "user", "content": "a b c"}
ANSWER = {"role": "assistant", "content": "a b c"}
USE = {"type": "tool_use", "id": "a", "name": "f", "input": {}}
RESULT = {"type": "tool_result", "tool_use_id": "a"}
EXCHANGE = [{"role": "assistant", "content": [USE]}, {"role": "user", "content": [RESULT]}]
TEXT = {"type": "text", "text": "a b c"}

CONVERSATIONS = {
    "turns": [USER, ANSWER] * (MAX_KEYS // 4 - 9) + [USER],
    "one tool loop": [USER, *EXCHANGE * (MAX_KEYS // 10 - 9)],
    "blocks": [{"role": "user", "content": [TEXT] * (MAX_KEYS // 2 - 9)}],
}


@pytest.mark.parametrize("name", CONVERSATIONS)
def test_a_conversation_just_under_the_limits_is_refused_for_bounded_cpu_time(mesh, name):
    start_background_process(mesh)
    with gateway_cpu_s(mesh) as spent:
        response = mesh.post("/v1/messages", messages=CONVERSATIONS[name], max_tokens=1)
    assert "context" in response.json()["error"]["message"]
    assert spent.total_cpu_s < MAX_REFUSAL_CPU_S
