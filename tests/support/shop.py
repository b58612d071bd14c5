"""A small support agent whose tools say when they ran."""

from perdure import Agent, tool
from perdure.testing import calls, says, scripted


class Shop:
    def __init__(self, order="2 mugs"):
        self.ran, self.order = [], order

    def tools(self, approval=False):
        @tool(effect="read")
        def find_order(order_id: str) -> dict:
            """Look up an order."""
            self.ran.append("find_order")
            return {"id": order_id, "items": self.order}

        @tool(approval_required=approval)
        def refund(order_id: str, cents: int) -> str:
            """Pay an order back."""
            self.ran.append("refund")
            return f"Paid {cents}."

        return [find_order, refund]

    def agent(self, name="support", approval=False, **fields):
        model = scripted(
            calls("find_order", order_id="A7"), calls("refund", order_id="A7", cents=500), says("Refunded.")
        )
        return Agent(
            name, **{"model": model, "instructions": "Help.", "tools": self.tools(approval), **fields}
        )
