"""Ways to look into a run, and scripts that outlast compaction and continue-as-new."""

import asyncio
import threading
import uuid

from perdure.sdk.client.internals import connection_of, run_on
from perdure.testing import calls, says


def unique(name):
    return f"{name}-{uuid.uuid4().hex[:8]}"


def client_of(runtime):
    return run_on(runtime, connection_of(runtime).connect()).client


def recorded_bytes(recording):
    """All that Temporal and the payload store hold of a run."""
    events = sum(event.ByteSize() for history in recording.histories for event in history.events)
    return events + sum(map(len, recording.payloads.values()))


def recorded(recording, kind):
    """The attributes of every history event of a kind, such as `activity_task_started`."""
    field = f"{kind}_event_attributes"
    every = (event for history in recording.histories for event in history.events)
    return [getattr(event, field) for event in every if event.HasField(field)]


def results_in(request):
    return [message for message in request.messages if message.role == "tool"]


def counting(tool_name, turns):
    """A script that calls a tool with n = 0, 1, 2, ... and then answers with what it has seen."""

    def step(request):
        seen = len(results_in(request))
        return calls(tool_name, n=seen) if seen < turns else says(f"saw {seen}")

    return step


def is_paired(messages):
    """Whether each call is followed at once by its one result, and no result stands alone."""
    due = []
    for message in messages:
        if message.role == "tool":
            if not due or due.pop(0) != message.call_id:
                return False
        elif due:
            return False
        else:
            due = [call.id for call in message.calls]
    return not due


class Gate:
    """Holds an async tool or a scripted turn until the test opens it."""

    def __init__(self):
        self.reached, self.opened, self.cancelled = threading.Event(), threading.Event(), threading.Event()

    async def hold(self):
        self.reached.set()
        try:
            while not self.opened.is_set():
                await asyncio.sleep(0.02)
        except asyncio.CancelledError:
            self.cancelled.set()
            raise

    def wait(self):
        assert self.reached.wait(60)

    def open(self):
        self.opened.set()
