"""Methods as tools: python examples/weather_class.py

The model is scripted unless AGENT_LLM_MODEL names a real one.
"""

import operator
import os
from typing import Literal

from perdure import Agent, AgentRuntime, tool, tools_from
from perdure.testing import calls, scripted

SCRIPT = scripted(
    calls("get_weather", city="London"),
    calls("calculate", left=58, sign="-", right=32),
    "London is foggy, and 26°F above freezing.",
)
OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}


class WeatherTools:
    def __init__(self, condition: str) -> None:
        self.condition = condition

    @tool(effect="read")
    async def get_weather(self, city: str) -> dict[str, object]:
        """Get the current weather for a city."""
        return {"city": city, "temperature_f": 58, "condition": self.condition}

    @tool(effect="read")
    def calculate(self, left: float, sign: Literal["+", "-", "*", "/"], right: float) -> float:
        """Do one step of arithmetic."""
        return float(OPERATIONS[sign](left, right))


agent = Agent(
    name="weather_class",
    model=os.environ.get("AGENT_LLM_MODEL") or SCRIPT,
    tools=tools_from(WeatherTools("Foggy")),
)

if __name__ == "__main__":
    with AgentRuntime() as runtime:
        runtime.run(agent, "How far above freezing is London?").print_result()
