"""litellm's `completion`, through each of its providers that fits."""

import json
from functools import partial

import litellm
from common import (
    ASK_LAMP,
    ASK_WEATHER,
    GREET,
    MODEL,
    TOO_LONG,
    Lamp,
    error_of,
    get_weather,
    loop_outcome,
    report,
)

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "get_weather", "parameters": PARAMETERS}}]


def user(text):
    return [{"role": "user", "content": text}]


def loop(complete, stream):
    messages = user(ASK_WEATHER)
    while True:
        reply = complete(messages, tools=TOOLS, stream=stream)
        if stream:
            reply = litellm.stream_chunk_builder(list(reply))
        # Over responses, the text and the calls of a whole reply are separate choices.
        messages += [choice.message for choice in reply.choices]
        if not messages[-1].tool_calls:
            return loop_outcome(messages[-1].content)
        for call in messages[-1].tool_calls:
            result = get_weather(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


def use(provider):
    complete = partial(litellm.completion, f"{provider}/{MODEL}")
    chunks = complete(user(GREET), stream=True)
    typed = complete(user(ASK_LAMP), response_format=Lamp)
    return {
        "pieces": [chunk.choices[0].delta.content or "" for chunk in chunks],
        "loops": [loop(complete, stream=False), loop(complete, stream=True)],
        "typed": json.loads(typed.choices[0].message.content),
        "overflows": [
            error_of(lambda: complete(user(TOO_LONG))),
            error_of(lambda: list(complete(user(TOO_LONG), stream=True))),
        ],
    }


report(chat=use("openai"), responses=use("openai/responses"), messages=use("anthropic"))
