"""Tasks under one budget, with a tenant and a live service: python examples/shapes/supervisor.py

The models are scripted unless AGENT_LLM_MODEL names a real one.
"""

import os

from perdure import Agent, AgentRuntime, Budget, ToolContext, tool
from perdure.testing import calls, scripted

MODEL = os.environ.get("AGENT_LLM_MODEL")


@tool(effect="read")
def sales_in(region: str, context: ToolContext) -> int:
    """Units sold in a region: north or south."""
    return context.services["sales"][context.context["tenant"]][region.lower()]


analyst = Agent(
    "analyst",
    MODEL
    or scripted(
        lambda request: calls("sales_in", region=request.messages[-1].content),
        lambda request: f"{request.messages[-1].content} units",
    ),
    description="Reports the sales of one region.",
    tools=[sales_in],
)
lead = Agent(
    "lead",
    MODEL
    or scripted(
        calls("create_task", agent="analyst", prompt="north", background=True)
        + calls("create_task", agent="analyst", prompt="south"),
        calls("wait_for_task", task_id="task-1"),
        "The north sold more.",
    ),
    instructions="Give each region to an analyst, then compare them.",
    agents=[analyst],
    strategy="supervisor",
)

if __name__ == "__main__":
    with AgentRuntime(services={"sales": {"acme": {"north": 120, "south": 80}}}) as runtime:
        result = runtime.run(
            lead, "Compare north and south.", budget=Budget(tokens=50_000), context={"tenant": "acme"}
        )
    print([task.output for task in result.children])
    print(f"{result.output} ({result.usage.total_tokens} tokens in all)")
