"""Two built agents, each with its own tools and history: python examples/shapes/builder_agents.py

The models are scripted unless AGENT_LLM_MODEL names a real one.
"""

import os
import shlex
import subprocess
from pathlib import Path

from perdure import Agent, string_tool
from perdure.testing import scripted

MODEL = os.environ.get("AGENT_LLM_MODEL")
FILES = {path.name: path for path in Path(__file__).parent.glob("*.py")}


def exec_cli(command: str) -> str:
    """Run a command and give its output."""
    return subprocess.run(shlex.split(command), capture_output=True, text=True, timeout=60).stdout


def read_file(name: str) -> str:
    """Read one of the examples, by its file name."""
    return FILES[name].read_text()


def asking(tool: str, text: str, answer: str):
    request = f'{{"step": "TOOL_REQUEST", "functionName": "{tool}", "input": "{text}"}}'
    return MODEL or scripted(request, f'{{"step": "OUTPUT", "text": "{answer}"}}')


coder = (
    Agent.builder()
    .set_instructions("You are a coding agent. Use exec_cli only for what read_file cannot do.")
    .tool(string_tool(exec_cli, approval_required=True))  # Decide with `perdure approvals`.
    .tool(read_file)
    .build(model=asking("read_file", "pipeline.py", "It has two steps."))
)
forecaster = (
    Agent.builder()
    .set_instructions("You only answer questions about weather.")
    .tool(name="weather", description="Gives the weather in a city.", executor=lambda city: "Sunny")
    .build(model=asking("weather", "Goa", "It is sunny."))
)

if __name__ == "__main__":
    for agent, query in ((coder, "How many steps has pipeline.py?"), (forecaster, "How is Goa?")):
        history = agent.run(query)
        print(f"{history.output} ({len(history)} messages)")
