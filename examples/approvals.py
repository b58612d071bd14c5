"""A refund that waits for a person.

    python examples/approvals.py               # asks here
    perdure gateway examples/approvals.py      # or start runs and approve them in the console

The model is scripted unless AGENT_LLM_MODEL names a real one.
"""

import os

from perdure import Agent, AgentRuntime, ToolContext, tool
from perdure.testing import calls, scripted

SCRIPT = scripted(
    calls("find_order", order_id="A7"),
    calls("refund", order_id="A7", cents=4200),
    lambda request: f"About order A7: {request.messages[-1].content}",
)


@tool(effect="read")
def find_order(order_id: str) -> dict[str, object]:
    """Look up an order."""
    return {"id": order_id, "item": "kettle", "cents": 4200, "state": "arrived broken"}


@tool(approval_required=True)
def refund(order_id: str, cents: int, context: ToolContext) -> str:
    """Pay an order back."""
    # A real tool passes context.idempotency_key to its payment provider.
    return f"Refunded {cents} cents, approved by {context.approved_by}."


support = Agent(
    name="support",
    model=os.environ.get("AGENT_LLM_MODEL") or SCRIPT,
    instructions="Look an order up before you refund it.",
    tools=[find_order, refund],
)

if __name__ == "__main__":
    with AgentRuntime() as runtime:
        stream = runtime.stream(support, "Order A7 arrived broken. Please refund it.")
        for event in stream:
            if event.type == "waiting":
                if input(f"Allow {event.tool_name}({event.args})? [y/N] ").strip().lower() in ("y", "yes"):
                    stream.handle.approve()
                else:
                    stream.handle.reject("The reviewer said no.")
        stream.handle.wait().print_result()
