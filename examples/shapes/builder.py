"""The builder, a string tool and the step loop: python examples/shapes/builder.py

The model is scripted unless AGENT_LLM_MODEL names a real one. For OpenAI, a bare name will do:
`.build(api_key=os.environ["OPENAI_API_KEY"], model="gpt-4o")`.
"""

import json
import os

from perdure import Agent, string_tool
from perdure.sdk.builder import History, StepMessage
from perdure.testing import scripted

SCRIPT = scripted(
    '{"step": "INITAL", "text": "The user wants the weather in Goa."}',
    '{"step": "THINK", "text": "There is a tool for that."}',
    '{"step": "TOOL_REQUEST", "functionName": "fetchWeatherInfo", "input": "Goa"}',
    '{"step": "ANALYSE", "text": "It is warm and clear."}',
    '{"step": "OUTPUT", "text": "It is sunny and 31°C in Goa."}',
)


async def fetch_weather(city_name: str) -> str:
    # A real tool would ask a weather service here.
    return json.dumps({"cityName": city_name, "weatherInfo": "Sunny +31C"})


weather_tool = string_tool(
    name="fetchWeatherInfo",
    description="Gives the weather in a city.",
    doc="Pass only the city's name.",
    executor=fetch_weather,
)

agent = (
    Agent.builder()
    .set_instructions("You are a weather assistant. Use fetchWeatherInfo for questions about weather.")
    .tool(weather_tool)
    .build(model=os.environ.get("AGENT_LLM_MODEL") or SCRIPT)
)


def show(message: StepMessage) -> None:
    print(f"[{message.role}]", message.content)


if __name__ == "__main__":
    agent.print_system_prompt()
    agent.attach_interceptor(show)
    history: History = agent.run("What is the weather in Goa?")
    print(history[-1])
