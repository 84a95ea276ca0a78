"""LangChain's chat models, and its agent."""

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
from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic
from langchain_openai import ChatOpenAI


def use(model):
    agent = create_agent(model, tools=[get_weather])
    question = {"messages": [{"role": "user", "content": ASK_WEATHER}]}
    loops = [loop_outcome(agent.invoke(question)["messages"][-1].text)]
    # The mode `messages` makes the agent stream from the model.
    events = agent.stream(question, stream_mode=["messages", "values"])
    states = [state for mode, state in events if mode == "values"]
    loops.append(loop_outcome(states[-1]["messages"][-1].text))
    return {
        "pieces": [chunk.text for chunk in model.stream(GREET)],
        "loops": loops,
        "typed": model.with_structured_output(Lamp).invoke(ASK_LAMP).model_dump(),
        "overflows": [
            error_of(lambda: model.invoke(TOO_LONG)),
            error_of(lambda: list(model.stream(TOO_LONG))),
        ],
    }


report(
    chat=use(ChatOpenAI(model=MODEL)),
    responses=use(ChatOpenAI(model=MODEL, use_responses_api=True)),
    messages=use(ChatAnthropic(model=MODEL)),
)
