"""Ways to break the engine inside a chaos worker, to show that the checker notices."""

import os
from unittest.mock import patch

from perdure.core.approvals import Decision


def approve_everything():
    async def ask(*_, **__):
        return Decision(id="", approved=True)

    patch("perdure.workflows.approvals.PendingApprovals.ask", ask).start()


def retry_once_calls():
    from perdure.workflows.run_state import RETRY

    patch("perdure.workflows.function_calls._ONCE", RETRY).start()
    patch(
        "perdure.activities.attempts.Attempt.spent", property(lambda _: 0, lambda *_: None), create=True
    ).start()


SABOTAGES = {"approval": approve_everything, "once": retry_once_calls}


def apply():
    if name := os.environ.get("CHAOS_SABOTAGE"):
        SABOTAGES[name]()
