"""The agent of the long measurements. Its model is over HTTP, as one in process keeps every request."""

from notes import note

from perdure import Agent, tool


@tool(effect="write")
def look_up(order: str) -> str:
    return order.ljust(4096)


@tool(approval_required=True)
def refund(order: str) -> str:
    note("refund", order=order)
    return "refunded"


desk = Agent("desk", "openai/desk", tools=[look_up, refund], max_repeats=None)


def served():
    return [desk]
