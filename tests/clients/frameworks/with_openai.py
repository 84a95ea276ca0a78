"""OpenAI's package, over chat completions and responses."""

import json

import openai
from common import ASK_LAMP, ASK_WEATHER, GREET, MODEL, Lamp, get_weather, loop_outcome, report
from pydantic import BaseModel

client = openai.OpenAI()


class Place(BaseModel):
    city: str


TOOLS = [openai.pydantic_function_tool(Place, name="get_weather")]


def user(text):
    return [{"role": "user", "content": text}]


def chat_loop(ask):
    messages = user(ASK_WEATHER)
    while (message := ask(messages).choices[0].message).tool_calls:
        messages.append(message)
        for call in message.tool_calls:
            result = get_weather(call.function.parsed_arguments.city)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return loop_outcome(message.content)


def chat():
    completions = client.chat.completions

    def whole(messages):
        return completions.parse(model=MODEL, messages=messages, tools=TOOLS)

    def streamed(messages):
        with completions.stream(model=MODEL, messages=messages, tools=TOOLS) as stream:
            return stream.get_final_completion()

    chunks = completions.create(model=MODEL, messages=user(GREET), stream=True)
    typed = completions.parse(model=MODEL, messages=user(ASK_LAMP), response_format=Lamp)
    return {
        "pieces": [chunk.choices[0].delta.content or "" for chunk in chunks],
        "loops": [chat_loop(whole), chat_loop(streamed)],
        "typed": typed.choices[0].message.parsed.model_dump(),
    }


def responses_loop(ask):
    items = user(ASK_WEATHER)
    while True:
        response = ask(items)
        items += response.output
        calls = [item for item in response.output if item.type == "function_call"]
        if not calls:
            return loop_outcome(response.output_text)
        for call in calls:
            result = get_weather(**json.loads(call.arguments))
            items.append(
                {"type": "function_call_output", "call_id": call.call_id, "output": result}
            )


def responses():
    def whole(items):
        return client.responses.parse(model=MODEL, input=items, tools=TOOLS)

    def streamed(items):
        with client.responses.stream(model=MODEL, input=items, tools=TOOLS) as stream:
            return stream.get_final_response()

    events = client.responses.create(model=MODEL, input=GREET, stream=True)
    typed = client.responses.parse(model=MODEL, input=ASK_LAMP, text_format=Lamp)
    return {
        "pieces": [event.delta for event in events if event.type == "response.output_text.delta"],
        "loops": [responses_loop(whole), responses_loop(streamed)],
        "typed": typed.output_parsed.model_dump(),
    }


report(chat=chat(), responses=responses())
