"""Every shape, built to be half done when its worker is killed. All that they do goes in a ledger.

Work stops at `hold` until the ledger's `go` file exists.
"""

import os
import time
from pathlib import Path

from perdure import Agent, Pipeline, Step, ToolContext, define_agent, tool
from perdure.testing import ScriptedModel, calls
from support.processes import Ledger
from support.shapes import HOLDERS, around, echo


def record(run_id, what):
    Ledger(os.environ["SHAPES_LEDGER"]).add([run_id.partition(".")[0], what])


class Recorded(ScriptedModel):
    async def complete(self, request, on_text):
        reply = await super().complete(request, on_text)
        record(request.run_id, f"{request.run_id} turn {len(request.messages)}")
        return reply


def pay(context: ToolContext) -> str:
    record(context.run_id, "pay")
    return "paid"


def hold(context: ToolContext) -> str:
    record(context.run_id, f"hold {context.idempotency_key}")
    while not Path(os.environ["SHAPES_LEDGER"]).with_name("go").exists():
        time.sleep(0.1)
    return "released"


def unpay(context: ToolContext) -> None:
    record(context.run_id, "unpay")


def decline() -> None:
    raise ValueError("declined")


member = Agent("member", Recorded(calls("pay"), calls("hold"), echo), tools=[pay, tool(hold, effect="write")])
payer, holder = define_agent(pay), define_agent(hold)

AGENTS = {
    **{shape: around(shape, member, script=Recorded) for shape in HOLDERS},
    "custom": holder,
    "code_steps": Pipeline("code_steps", steps=[pay, hold]),
    "second_member": payer >> holder,
    "one_branch": Agent("one_branch", agents=[payer, holder], strategy="parallel"),
    "second_speaker": Agent("second_speaker", agents=[payer, holder], strategy="round_robin", max_turns=2),
    "rollback": Pipeline(
        "rollback", steps=[Step(str.upper, rollback=hold), Step(pay, rollback=unpay), decline]
    ),
}
