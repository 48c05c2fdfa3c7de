"""The OpenAI Agents SDK: one question, whole, and a second one, streamed."""

import asyncio

from agents import Agent, Runner, function_tool


@function_tool
def weather(city: str) -> str:
    """Today's weather in a city."""
    return f"sun in {city}"


async def main():
    agent = Agent(name="Forecaster", instructions="Be brief.", model="small", tools=[weather])
    first = await Runner.run(agent, "How is the weather?")
    print(first.final_output)
    history = [*first.to_input_list(), {"role": "user", "content": "Once more."}]
    second = Runner.run_streamed(agent, history)
    async for _ in second.stream_events():
        pass
    print(second.final_output)


asyncio.run(main())
