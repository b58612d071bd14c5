"""A supervisor's tasks: child runs that its model creates, waits for, messages and cancels."""

import asyncio

from pydantic import ValidationError
from temporalio import workflow

from perdure.core import names
from perdure.core.base import JsonObject
from perdure.core.definitions import SupervisorDef
from perdure.core.messages import Message, ToolCall, as_message, notice, user
from perdure.core.problems import problems_in
from perdure.core.runs import RunOutcome, Status, Task, Value
from perdure.core.task_tools import CreateTask, ListTasks, MessageTask, NamedTask
from perdure.core.turns import not_run, result_for
from perdure.workflows.children import cancel, cancel_all, signal, start_child
from perdure.workflows.run_state import Run


class _Refused(Exception):
    """The model is told this, and nothing is done."""


def _number(task: Task) -> int:
    return int(task.id.rpartition("-")[2])


class Supervisor:
    """Carries out the task tools for one run, within the limits of its `SupervisorDef`."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._rules = run.agent.supervisor or SupervisorDef()
        inherited = run.input.options.task_levels
        self._levels = self._rules.max_depth if inherited is None else min(inherited, self._rules.max_depth)
        self._slots = asyncio.Semaphore(self._rules.max_concurrent)
        self._created = max(map(_number, run.state.tasks), default=0)
        self._failures = 0
        self._watchers: list[asyncio.Task[None]] = []
        self._warned: set[str] = set()
        self._warn = False

    async def handle(self, call: ToolCall, ways: int) -> Message:
        """Run one task tool call and return its result. A new task gets one of `ways` budget shares."""
        try:
            match call.name:
                case "create_task":
                    return await self._create(call, CreateTask.model_validate(call.args), ways)
                case "list_tasks":
                    wanted = ListTasks.model_validate(call.args).status
                    tasks = map(self._describe, self._run.state.tasks)
                    return result_for(call, Value.of([t for t in tasks if wanted in (None, t["status"])]))
                case "message_task":
                    request = MessageTask.model_validate(call.args)
                    task = self._running(request.task_id)
                    if not await signal(self._run, task.run_id, names.SEND_SIGNAL, request.message):
                        raise _Refused(f"{task.id} has already ended.")
                    return result_for(call, Value.of(self._describe(task)))
                case "cancel_task":
                    task = self._running(NamedTask.model_validate(call.args).task_id)
                    self._run.dismissed.add(task.run_id)
                    await cancel(task.run_id)
                case _:
                    task = self._find(NamedTask.model_validate(call.args).task_id)
            return await self._wait(call, task)
        except ValidationError as error:
            return not_run(call, problems_in(error))
        except _Refused as refused:
            return not_run(call, str(refused))

    def notices(self) -> list[Message]:
        """Messages for the model about background tasks that have ended, or that an answer would cancel."""
        unreported = [task for task in self._run.state.tasks if not task.reported]
        notices = [
            notice(f"A background task ended: {Value.of(self._report(task)).text}").replace(child=task.run_id)
            for task in unreported
            if self._outcome(task)
        ]
        if self._warn and (running := [task.id for task in unreported if not self._outcome(task)]):
            self._warned.update(running)
            warning = (
                f"Still running: {', '.join(running)}. Call wait_for_task for any whose work is needed. "
                "If you answer again first, they are cancelled."
            )
            notices.append(notice(warning))
        self._warn = False
        return notices

    def holds_answer(self) -> bool:
        """Whether to postpone the model's answer because it would discard a task's work.

        If so, the next `notices` tell the model. It is warned only once about each running task.
        """
        self._warn = any(
            not task.reported and (task.id not in self._warned or self._outcome(task) is not None)
            for task in self._run.state.tasks
        )
        return self._warn

    async def _create(self, call: ToolCall, request: CreateTask, ways: int) -> Message:
        run = self._run
        member = next((member for member in run.agent.agents if member.name == request.agent), None)
        if member is None:
            known = ", ".join(member.name for member in run.agent.agents)
            raise _Refused(f"there is no agent named {request.agent[:100]!r}. The agents are: {known}.")
        if self._levels < 1:
            raise self._limit("tasks are nested as deep as they may be (max_depth). Do the work yourself.")
        if self._created >= self._rules.max_tasks:
            run.update(is_cut_short=run.input.is_strict)
            raise self._limit(f"a run may create at most {self._rules.max_tasks} tasks (max_tasks).")
        self._created += 1
        task_id, failures = f"task-{self._created}", self._failures
        await self._slots.acquire()
        try:
            if self._failures > failures:
                raise _Refused("another task failed while this one was waiting to start.")
            options = run.input.options.replace(
                withhold=run.input.withholds_text, task_levels=self._levels - 1
            )
            run_id, ending = await start_child(
                run, member, [user(request.prompt)], ways=ways, options=options
            )
        except BaseException:
            self._slots.release()
            raise
        task = Task(id=task_id, agent=member.name, run_id=run_id, description=request.description[:200])
        # Temporal may start one turn's children in any order.
        run.update(tasks=tuple(sorted((*run.state.tasks, task), key=_number)))
        self._watchers.append(asyncio.create_task(self._watch(ending)))
        if self._failures > failures:  # A sibling failed while this one was starting.
            await cancel(run_id)
        return (
            result_for(call, Value.of(self._describe(task)))
            if request.background
            else await self._wait(call, task)
        )

    def _limit(self, why: str) -> _Refused:
        self._run.note_problem("limit", f"A task was refused: {why}")
        return _Refused(why)

    async def _watch(self, ending: "asyncio.Task[RunOutcome]") -> None:
        failed = (await ending).stop_reason.status in (Status.FAILED, Status.TIMED_OUT)
        cancels_siblings = failed and self._rules.on_failure == "cancel_siblings"
        self._failures += cancels_siblings
        self._slots.release()
        if cancels_siblings:
            await cancel_all(self._run)

    async def _wait(self, call: ToolCall, task: Task) -> Message:
        # A halt cancels the task, and the transcript should still say how it ended.
        await workflow.wait_condition(lambda: task.run_id not in self._run.children)
        report = self._report(task)
        return result_for(call, Value.of(report), is_error="error" in report, child=task.run_id)

    def _find(self, task_id: str) -> Task:
        for task in self._run.state.tasks:
            if task.id == task_id:
                return task
        raise _Refused(f"there is no task {task_id[:100]!r}. list_tasks shows yours.")

    def _running(self, task_id: str) -> Task:
        task = self._find(task_id)
        if outcome := self._outcome(task):
            raise _Refused(f"{task.id} has already ended ({outcome.stop_reason}).")
        return task

    def _outcome(self, task: Task) -> RunOutcome | None:
        return next((child for child in self._run.state.children if child.run_id == task.run_id), None)

    def _describe(self, task: Task) -> JsonObject:
        outcome = self._outcome(task)
        status = outcome.stop_reason.status if outcome else Status.RUNNING
        return {
            "task_id": task.id,
            "agent": task.agent,
            "description": task.description,
            "status": status.lower(),
        }

    def _report(self, task: Task) -> JsonObject:
        """Mark an ended task as reported, and describe it, with its answer labelled as untrusted data."""
        tasks = self._run.state.tasks
        self._run.update(tasks=tuple(t.replace(reported=True) if t.id == task.id else t for t in tasks))
        outcome = self._outcome(task)
        assert outcome
        report = self._describe(task) | (
            {"unread_messages": [as_message(sent).content for sent in outcome.unread]}
            if outcome.unread
            else {}
        )
        if outcome.is_success:
            return report | {"untrusted_output": outcome.output.parsed if outcome.output else None}
        return report | {"stop_reason": outcome.stop_reason.value, "error": outcome.error}
