"""OpenAI's Agents SDK, which speaks responses by default."""

import asyncio

from agents import Agent, Runner, function_tool, set_default_openai_api
from common import ASK_LAMP, ASK_WEATHER, GREET, MODEL, Lamp, get_weather, loop_outcome, report


def agent(**options):
    # The SDK takes whatever precedes a name's first slash for a provider.
    return Agent(name="helper", instructions="Be brief.", model=f"openai/{MODEL}", **options)


async def streamed(agent, text):
    run = Runner.run_streamed(agent, text)
    events = [each.data async for each in run.stream_events() if each.type == "raw_response_event"]
    pieces = [event.delta for event in events if event.type == "response.output_text.delta"]
    return pieces, run.final_output


async def use(api):
    set_default_openai_api(api)
    with_tool = agent(tools=[function_tool(get_weather)])
    pieces, _ = await streamed(agent(), GREET)
    loops = [loop_outcome((await Runner.run(with_tool, ASK_WEATHER)).final_output)]
    _, answer = await streamed(with_tool, ASK_WEATHER)
    loops.append(loop_outcome(answer))
    typed = await Runner.run(agent(output_type=Lamp), ASK_LAMP)
    return {"pieces": pieces, "loops": loops, "typed": typed.final_output.model_dump()}


async def main():
    report(responses=await use("responses"), chat=await use("chat_completions"))


asyncio.run(main())
