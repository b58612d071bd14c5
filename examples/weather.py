"""One agent with one tool: python examples/weather.py ["What's the weather in Tokyo?"]

The model is scripted unless AGENT_LLM_MODEL names a real one.
"""

import os
import sys

from perdure import Agent, AgentRuntime, tool
from perdure.testing import calls, scripted

SCRIPT = scripted(calls("get_weather", city="San Francisco"), "It is 72°F and sunny in San Francisco.")


@tool(effect="read")
def get_weather(city: str) -> dict[str, object]:
    """Get the current weather for a city."""
    return {"city": city, "temperature_f": 72, "condition": "Sunny"}


agent = Agent(
    name="weather_agent",
    model=os.environ.get("AGENT_LLM_MODEL") or SCRIPT,
    instructions="You are a helpful weather assistant.",
    tools=[get_weather],
)

if __name__ == "__main__":
    with AgentRuntime() as runtime:
        runtime.run(agent, " ".join(sys.argv[1:]) or "What's the weather in SF?").print_result()
