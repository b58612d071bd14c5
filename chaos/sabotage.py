"""Ways to break the engine inside a chaos worker, to show that the checker notices."""

import asyncio
import os
from contextlib import suppress
from unittest.mock import patch

from workload import APPS, TENANTS

from perdure import Endpoint, ToolContext
from perdure.activities.tools.function import OutcomeUnknown
from perdure.activities.tools.python.tool import FunctionTool
from perdure.core.approvals import Decision


def approve_everything():
    async def ask(*_, **__):
        return Decision(id="", approved=True)

    patch("perdure.workflows.approvals.PendingApprovals.ask", ask).start()


def retry_once_calls():
    from perdure.workflows.run_state import RETRY

    patch("perdure.workflows.function_calls._ONCE", RETRY).start()
    patch("perdure.activities.function_calls._is_spent", lambda *_: False).start()


def abort_calls():
    run = FunctionTool.run

    async def run_briefly(*args):
        with suppress(TimeoutError):
            return await asyncio.wait_for(run(*args), 0.1)
        raise OutcomeUnknown("It was cut off.")

    patch.object(FunctionTool, "run", run_briefly).start()


def overlap_calls():
    run = FunctionTool.run

    async def run_twice(*args):
        return (await asyncio.gather(run(*args), run(*args)))[0]

    patch.object(FunctionTool, "run", run_twice).start()


def pay_twice():
    complete = Endpoint.complete

    async def complete_twice(endpoint, request, on_text):
        await complete(endpoint, request, lambda _: None)
        return await complete(endpoint, request, on_text)

    patch.object(Endpoint, "complete", complete_twice).start()


def confuse_tenants():
    patch.object(ToolContext, "tenant", TENANTS[0]).start()


def confuse_applications():
    """Serve the other application's queue with this one's code."""
    os.environ["PERDURE_APP"] = APPS[1 - APPS.index(os.environ["PERDURE_APP"])]


SABOTAGES = {
    "approval": approve_everything,
    "once": retry_once_calls,
    "abort": abort_calls,
    "overlap": overlap_calls,
    "usage": pay_twice,
    "tenant": confuse_tenants,
    "application": confuse_applications,
}


def apply():
    for name in os.environ.get("CHAOS_SABOTAGE", "").split():
        SABOTAGES[name]()
