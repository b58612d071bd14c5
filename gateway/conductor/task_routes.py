"""The routes through which clients' workers take tasks and report on them."""

from typing import Annotated

from fastapi import APIRouter, Body, Path, Query, Request, Response
from fastapi.responses import PlainTextResponse

from perdure.core.errors import NotFoundError
from perdure.gateway.conductor.schemas import Task, TaskDef, TaskUpdate
from perdure.gateway.conductor.service import Gateway

_LONGEST_POLL_SECONDS = 30
_LARGEST_BATCH = 100

TaskName = Annotated[str, Path(min_length=1, max_length=500)]

router = APIRouter(prefix="/api", tags=["Worker tasks"])


@router.get("/tasks/poll/batch/{name:path}", response_model_exclude_none=True)
async def poll(
    name: TaskName,
    request: Request,
    service: Gateway,
    count: Annotated[int, Query(ge=0)] = 1,
    timeout: Annotated[int, Query(ge=0, description="Milliseconds to wait for a task.")] = 100,
    domain: str = "",
) -> list[Task]:
    """Take up to `count` calls of one function. Report on each within its `responseTimeoutSeconds`."""
    seconds = min(timeout, 1000 * _LONGEST_POLL_SECONDS) / 1000
    return await service.bridge.poll(
        name, domain, min(count, _LARGEST_BATCH), seconds, request.is_disconnected
    )


@router.get("/tasks/poll/{name:path}", response_model=Task, response_model_exclude_none=True)
async def poll_one(name: TaskName, request: Request, service: Gateway, domain: str = "") -> Task | Response:
    """Take one call, or get 204."""
    tasks = await poll(name, request, service, domain=domain)
    return tasks[0] if tasks else Response(status_code=204)


# If the empty answer claimed to be JSON, the npm client would read it as a next task, and log an error.
@router.post("/tasks/update-v2", status_code=204, response_class=Response)
async def update(body: TaskUpdate, service: Gateway) -> None:
    """Give a task's result or failure, or extend its lease. Repeating an update is harmless."""
    await service.bridge.update(body)


@router.post("/tasks", response_class=PlainTextResponse)
async def update_v1(body: TaskUpdate, service: Gateway) -> str:
    """As `update-v2`, and answers with the task's id."""
    await service.bridge.update(body)
    return body.task_id


@router.put("/metadata/taskdefs", response_class=Response)
async def register_one(body: TaskDef, service: Gateway) -> None:
    """Set a function's retries and lease. An approved call is never retried, whatever this says."""
    await service.bridge.task_defs.put(body)


@router.post("/metadata/taskdefs", response_class=Response)
async def register(body: Annotated[list[TaskDef], Body(max_length=1_000)], service: Gateway) -> None:
    for task_def in {each.name: each for each in body}.values():
        await service.bridge.task_defs.put(task_def)


@router.get("/metadata/taskdefs/{name:path}")
async def task_def(name: TaskName, service: Gateway) -> TaskDef:
    if not (found := await service.bridge.task_defs.get(name, fresh=True)):
        raise NotFoundError(f"No task definition is named {name[:100]!r}.")
    return found
