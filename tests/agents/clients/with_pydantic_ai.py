"""pydantic-ai, with the provider in the argument: one question, streamed, and a second, whole."""

import sys

from pydantic_ai import Agent

agent = Agent(f"{sys.argv[1]}:small", instructions="Be brief.", system_prompt="You forecast.")


@agent.tool_plain
def weather(city: str) -> str:
    """Today's weather in a city."""
    return f"sun in {city}"


async def read(context, events):
    async for _ in events:
        pass


first = agent.run_sync("How is the weather?", event_stream_handler=read)
print(first.output)
print(agent.run_sync("Once more.", message_history=first.all_messages()).output)
