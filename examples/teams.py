"""Three ways for agents to work together: python examples/teams.py

The models are scripted unless AGENT_LLM_MODEL names a real one.
"""

import os

from perdure import Agent, AgentRuntime
from perdure.testing import calls, scripted

MODEL = os.environ.get("AGENT_LLM_MODEL")

researcher = Agent(
    "researcher", MODEL or scripted("Tides follow the moon, twice a day."), instructions="List the facts."
)
writer = Agent(
    "writer", MODEL or scripted("Twice a day the moon pulls the sea ashore."), instructions="Write one line."
)

desk = Agent(
    "desk",
    MODEL or scripted(calls("transfer_to_writer"), lambda request: request.messages[-1].content),
    instructions="Hand the request to whoever suits it.",
    agents=[researcher, writer],
)
pipeline = researcher >> writer
panel = Agent("panel", agents=[researcher, writer], strategy="parallel")

if __name__ == "__main__":
    with AgentRuntime() as runtime:
        for team in (desk, pipeline, panel):
            result = runtime.run(team, "Explain tides.")
            print(f"{team.strategy}, by {' and '.join(result.sub_results)}:\n{result.output}\n")
