"""The smallest shape, a model in a loop: python examples/shapes/plain_loop.py

The model is scripted unless AGENT_LLM_MODEL names a real one.
"""

import os

from perdure import Agent, AgentRuntime, Budget
from perdure.testing import scripted

agent = Agent(
    name="wiring_check",
    model=os.environ.get("AGENT_LLM_MODEL") or scripted("The agent's wiring is healthy."),
    description="Proves that a run goes from end to end.",
)

if __name__ == "__main__":
    with AgentRuntime() as runtime:
        result = runtime.run(
            agent,
            [{"role": "user", "content": "Confirm that the runtime is wired."}],
            budget=Budget(tokens=4_096, seconds=30),
            context={"tenant": "acme", "project": "docs"},
        )
    print(result.status)
    print(result.output)
