"""Pydantic AI, whose `openai:` models speak responses."""

import asyncio

from common import ASK_LAMP, ASK_WEATHER, GREET, MODEL, Lamp, get_weather, loop_outcome, report
from pydantic_ai import Agent


async def use(provider):
    model = f"{provider}:{MODEL}"
    async with Agent(model).run_stream(GREET) as run:
        pieces = [piece async for piece in run.stream_text(delta=True, debounce_by=None)]
    with_tool = Agent(model, instructions="Be brief.", tools=[get_weather])
    loops = [loop_outcome((await with_tool.run(ASK_WEATHER)).output)]
    async with with_tool.run_stream_events(ASK_WEATHER) as stream:
        events = [event async for event in stream]
    loops.append(loop_outcome(events[-1].result.output))
    typed = await Agent(model, output_type=Lamp).run(ASK_LAMP)
    return {"pieces": pieces, "loops": loops, "typed": typed.output.model_dump()}


async def main():
    report(
        responses=await use("openai"),
        chat=await use("openai-chat"),
        messages=await use("anthropic"),
    )


asyncio.run(main())
