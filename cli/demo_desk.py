"""The demo's support desk. Run as a program, it is the worker that the demo kills."""

import json
import os
import sys
from pathlib import Path
from typing import Any

from perdure import Agent, AgentRuntime, ToolContext, ToolError, tool
from perdure.core.model import ModelRequest
from perdure.sdk.client.internals import connection_of, run_on
from perdure.sdk.testing.scripted_model import calls, scripted

REQUEST = "My order A7 arrived broken. Please refund it."

_ORDERS = {"A7": {"item": "teapot", "cents": 4200, "status": "delivered"}}


@tool(effect="read")
def find_order(order_id: str, context: ToolContext) -> dict[str, Any]:
    """Look up an order."""
    _record(context, "find_order")
    if order_id not in _ORDERS:
        raise ToolError(f"There is no order {order_id}.")
    return _ORDERS[order_id]


@tool(approval_required=True)
def refund(order_id: str, cents: int, context: ToolContext) -> str:
    """Pay an order back."""
    _record(context, "refund")
    return f"Paid back ${cents / 100:.2f} for order {order_id}."


def make_desk(model: str | None) -> Agent:
    """With no model, each agent follows a script. Everything else is as it would be in production."""
    billing = Agent(
        "billing",
        model
        or scripted(
            calls("find_order", order_id="A7"), calls("refund", order_id="A7", cents=4200), _billing_reports
        ),
        description="Looks up orders and pays refunds.",
        instructions="Look the order up, then refund its full price with the refund tool, once. Ask no "
        "questions. If the refund is not approved, do not try again. Report in one sentence.",
        tools=[find_order, refund],
        max_turns=6,
    )
    return Agent(
        "demo_desk",
        model or scripted(calls("transfer_to_billing"), _desk_replies),
        instructions="You are a support desk. Hand refunds to billing, once, and then tell the customer "
        "the outcome in one sentence.",
        agents=[billing],
        max_turns=4,
    )


def read_ledger(path: Path) -> list[dict[str, Any]]:
    """Every execution of a tool, written down outside Perdure."""
    return [json.loads(line) for line in path.read_text().splitlines()]


def _record(context: ToolContext, name: str) -> None:
    with Path(context.services["ledger"]).open("a") as ledger:
        print(json.dumps({"tool": name, "pid": os.getpid()}), file=ledger)


def _billing_reports(request: ModelRequest) -> str:
    return "The refund was declined." if request.messages[-1].is_error else "Order A7 is refunded."


def _desk_replies(request: ModelRequest) -> str:
    if "refunded" in request.messages[-1].content:
        return "Sorry about the teapot. Your $42.00 is on its way back."
    return "Sorry about the teapot. We cannot refund this order."


def _work(queue: str, ledger: str, model: str) -> None:
    with AgentRuntime(services={"ledger": ledger}) as runtime:
        # Unlike `serve`, this keeps the demo's tools out of the catalog, where agent files look up names.
        workers = run_on(runtime, connection_of(runtime).workers())
        run_on(runtime, workers.serve(make_desk(model).compile(), queue, served=True))
        sys.stdin.read()  # The pipe closes when the demo ends, in whatever way.


if __name__ == "__main__":
    _work(*sys.argv[1:])
