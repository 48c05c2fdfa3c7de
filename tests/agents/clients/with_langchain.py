"""LangChain, with the API in the argument: one question, streamed, and a second one, whole."""

import sys

from langchain.agents import create_agent
from langchain.chat_models import init_chat_model


def weather(city: str) -> str:
    """Today's weather in a city."""
    return f"sun in {city}"


provider = "anthropic" if sys.argv[1] == "messages" else "openai"
options = {"use_responses_api": True} if sys.argv[1] == "responses" else {}
model = init_chat_model(f"{provider}:small", **options)
agent = create_agent(model, [weather], system_prompt="Be brief.")

question = {"messages": [("user", "How is the weather?")]}
steps = agent.stream(question, stream_mode=["messages", "values"])
history = [state for mode, state in steps if mode == "values"][-1]["messages"]
print(history[-1].text)
print(agent.invoke({"messages": [*history, ("user", "Once more.")]})["messages"][-1].text)
