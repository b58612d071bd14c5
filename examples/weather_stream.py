"""Follow a run as it goes: python examples/weather_stream.py"""

import sys

from weather import agent

from perdure import AgentRuntime

with AgentRuntime() as runtime:
    for event in runtime.stream(agent, " ".join(sys.argv[1:]) or "What's the weather in SF?"):
        match event.type:
            case "tool_call":
                print(f"calling {event.tool_name}({event.args})")
            case "tool_result":
                print(f"{event.tool_name} returned {event.result!r}")
            case "text_delta":
                print(event.content, end="", flush=True)
            case "reset":
                print(" [the model call failed, and starts again]")
            case "error":
                print(f"error: {event.error}")
            case "done":
                print(f"\n{event.status}")
