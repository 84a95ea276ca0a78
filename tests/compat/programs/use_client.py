"""Usage: use_client.py ADDRESS PROMPT_JSON NUM_TOKENS

Calls a gateway through each of pdmesh.client's methods, and prints the results as JSON.
"""

import asyncio
import json
import sys

import pdmesh.client

ADDRESS = sys.argv[1]
PROMPT = json.loads(sys.argv[2])
GREEDY = {"max_tokens": int(sys.argv[3]), "temperature": 0, "ignore_eos": True}
CHAT = [{"role": "user", "content": "hello"}]
LAMP = {
    "type": "object",
    "properties": {"on": {"type": "boolean"}},
    "required": ["on"],
    "additionalProperties": False,
}


def token_ids(answer):
    return [token.id for token in answer.tokens]


def error_of(client, **options):
    try:
        client.generate(PROMPT, **options)
    except pdmesh.client.PdmeshError as error:
        return [type(error).__name__, error.field]
    return None


def use_blocking_client():
    with pdmesh.client.Client(ADDRESS, timeout_s=60) as client:
        answer = client.generate(PROMPT, **GREEDY)
        scored = client.generate(PROMPT, echo=True, logprobs=1, **GREEDY)
        batch = client.generate_all([PROMPT, PROMPT], n=2, **GREEDY)
        with client.stream(PROMPT, **GREEDY) as stream:
            streamed = [piece.token.id for piece in stream if piece.HasField("token")]
        tools = [{"name": "lamp", "parameters": LAMP}]
        (call,) = client.generate(CHAT, tools=tools, tool_choice="lamp").tool_calls
        return {
            "tokens": token_ids(answer),
            "finish_reason": answer.finish_reason,
            "usage": [answer.usage.prompt_tokens, answer.usage.completion_tokens],
            "echoed": [token.id for token in scored.prompt],
            "has_logprobs": all(token.logprob < 0 for token in scored.tokens),
            "batch": list(map(token_ids, batch)),
            "streamed": streamed,
            "chat": client.generate(CHAT, **GREEDY).text,
            "schema_keys": list(json.loads(client.generate(CHAT, json_schema=LAMP).text)),
            "tool_call": [call.name, list(json.loads(call.arguments))],
            "round_trip": client.detokenize(client.tokenize("the lazy dog")),
            "models": [[model.id, model.context_length] for model in client.models()],
            "bad_field": error_of(client, top_p=2),
            "other_model": error_of(client, model="other")[0],
        }


async def use_asynchronous_client():
    async with pdmesh.client.AsyncClient(ADDRESS, timeout_s=60) as client:
        return {"asynchronous": token_ids(await client.generate(PROMPT, **GREEDY))}


print(pdmesh.__file__)
print(json.dumps(use_blocking_client() | asyncio.run(use_asynchronous_client())))
