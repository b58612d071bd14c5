"""A tiny workflow that sends text through every channel a payload can take, and ways to wait."""

import asyncio
import socket
import time
import uuid
from datetime import timedelta

from temporalio import activity, workflow
from temporalio.common import RetryPolicy, SearchAttributeKey
from temporalio.exceptions import ActivityError, ApplicationError
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

STEP = {"start_to_close_timeout": timedelta(seconds=60), "retry_policy": RetryPolicy(maximum_attempts=1)}


@activity.defn
async def shout(text: str) -> str:
    activity.heartbeat(text + "?")
    return text.upper()


@activity.defn
async def complain(text: str) -> None:
    activity.heartbeat(text)
    raise ValueError(f"outer {text}") from KeyError(f"inner {text}")


@workflow.defn
class Relay:
    def __init__(self):
        self.heard = None

    @workflow.run
    async def run(self, mode: str, text: str) -> str:
        if mode == "child":
            return await workflow.execute_child_workflow(
                Relay.run, args=["shout", text + "!"], id=f"{workflow.info().workflow_id}.child"
            )
        if mode == "wait":
            workflow.upsert_search_attributes([SearchAttributeKey.for_bool("PerdureWaiting").value_set(True)])
            await workflow.wait_condition(lambda: self.heard is not None)
            return self.heard
        if mode == "fail":
            workflow.upsert_memo({"note": text})
            try:
                await workflow.execute_activity(complain, text, summary=text, **STEP)
            except ActivityError as error:
                raise ApplicationError(f"gave up on {text}", text) from error
        return await workflow.execute_activity(shout, text, **STEP)

    @workflow.signal
    def tell(self, text: str) -> None:
        self.heard = text


def relay_worker(client, task_queue=None):
    return Worker(
        client,
        task_queue=task_queue or uuid.uuid4().hex,
        workflows=[Relay],
        activities=[shout, complain],
        workflow_runner=UnsandboxedWorkflowRunner(),
        sticky_queue_schedule_to_start_timeout=timedelta(seconds=1),
    )


async def start(worker, mode, text, **options):
    options.setdefault("id", uuid.uuid4().hex)
    return await worker.client.start_workflow(
        Relay.run, args=[mode, text], task_queue=worker.task_queue, **options
    )


async def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while True:
        value = condition()
        if value := (await value if asyncio.iscoroutine(value) else value):
            return value
        assert time.monotonic() < deadline, "the condition never held"
        await asyncio.sleep(0.03)


def free_ports(count):
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [listener.getsockname()[1] for listener in listeners]
    for listener in listeners:
        listener.close()
    return ports
