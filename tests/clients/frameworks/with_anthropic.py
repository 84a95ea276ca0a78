"""Anthropic's package, with its own tool runner."""

import anthropic
from common import ASK_LAMP, ASK_WEATHER, GREET, MODEL, Lamp, get_weather, loop_outcome, report

client = anthropic.Anthropic()


def request(text):
    return {"model": MODEL, "max_tokens": 1024, "messages": [{"role": "user", "content": text}]}


def loop(stream):
    tools = [anthropic.beta_tool(get_weather)]
    runner = client.beta.messages.tool_runner(**request(ASK_WEATHER), tools=tools, stream=stream)
    return loop_outcome(runner.until_done().content[0].text)


with client.messages.stream(**request(GREET)) as stream:
    pieces = list(stream.text_stream)
typed = client.messages.parse(**request(ASK_LAMP), output_format=Lamp).parsed_output
report(messages={"pieces": pieces, "loops": [loop(False), loop(True)], "typed": typed.model_dump()})
