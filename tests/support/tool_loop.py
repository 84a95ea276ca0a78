"""A tool loop for real models, as an application would run it."""

import json

import openai

MAX_TURNS = 4
WEATHER = {"Paris": {"sky": "sunny", "celsius": 23}}
FUNCTIONS = {"get_weather": lambda city: WEATHER[city], "multiply": lambda a, b: a * b}


def _tool(name, description, **types):
    properties = {key: {"type": kind} for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": list(types)}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


TOOLS = [
    _tool("get_weather", "Get the current weather in a city.", city="string"),
    _tool("multiply", "Multiply two numbers.", a="number", b="number"),
]


def run_tool_loop(mesh, question):
    """Returns the calls that the model made, and its last answer."""
    messages = [{"role": "user", "content": question}]
    calls = []
    with openai.OpenAI(base_url=f"{mesh.url}/v1", api_key="unused") as client:
        model = client.models.list().data[0].id
        for _ in range(MAX_TURNS):
            reply = client.chat.completions.create(
                model=model, messages=messages, tools=TOOLS, temperature=0, max_tokens=64
            )
            message = reply.choices[0].message
            if not message.tool_calls:
                return calls, message.content
            messages.append(message)
            for call in message.tool_calls:
                arguments = json.loads(call.function.arguments)
                calls.append((call.function.name, arguments))
                result = json.dumps(FUNCTIONS[call.function.name](**arguments))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    raise AssertionError(f"the model never answered, and called {calls}")
