"""Take one turn's tool calls through guardrails and approval to their results.

An approved call is dispatched with effect `once` and with the arguments that the approval
showed, or those that the approver put in their place. Nothing changes them after that.
"""

import json
from collections.abc import Sequence

from perdure.core.activity_io import GuardrailResult, merged
from perdure.core.approvals import Decision
from perdure.core.base import JsonObject
from perdure.core.definitions import ToolDef
from perdure.core.events import EventType
from perdure.core.messages import Message, ToolCall, user
from perdure.core.runs import Status, StopReason, Value
from perdure.core.task_tools import NAMES as TASK_TOOLS
from perdure.core.turns import Action, Refuse, Stop, Use, not_run, result_for
from perdure.workflows.approvals import PendingApprovals, refusal
from perdure.workflows.children import failure_of, run_child
from perdure.workflows.function_calls import builtin, call_required, dispatch, new_call
from perdure.workflows.guardrails import RetryFeedback, check_call
from perdure.workflows.run_state import Run, together
from perdure.workflows.supervisor import Supervisor


class ToolTurn:
    """The tool calls of one model reply, and their results."""

    def __init__(self, run: Run, approvals: PendingApprovals, supervisor: Supervisor | None) -> None:
        self._run, self._approvals, self._supervisor = run, approvals, supervisor
        self._launches = 0
        self.results: dict[str, Message] = {}
        """By call id. Whatever has finished is here, even if the run is halted part way."""
        self.notes: list[Message] = []
        """What approvers said or changed, for the model to read after the results."""

    async def carry_out(self, actions: Sequence[Action]) -> None:
        """Record the refused calls and run the others concurrently. Handoffs are left to the caller."""
        for action in actions:
            if isinstance(action, Refuse):
                self.record(not_run(action.call, action.why))
        uses = [action for action in actions if isinstance(action, Use)]
        self._launches = sum(bool(use.tool.agent) or use.tool.name == "create_task" for use in uses)
        if self._run.agent.approval_scope == "turn" and any(use.tool.approval_required for use in uses):
            await self._run_with_one_approval(uses)
        elif uses:
            await together(self._run_call(use) for use in uses)

    def record(self, result: Message) -> None:
        """Keep a result that no activity produced, and emit its event, since history would not show it."""
        self.results[result.call_id] = result
        self._run.emit_event(
            EventType.TOOL_RESULT,
            tool_name=result.name,
            call_id=result.call_id,
            result=result.content,
            is_error=result.is_error,
            not_run=result.not_run,
        )

    async def _run_call(self, use: Use) -> None:
        if not (screened := await self._screen(use, use.call.args)):
            return
        args, concern = screened
        if await self._attempt(use, args, gated=use.tool.approval_required or bool(concern)):
            return
        decision = await self._approvals.ask(
            use.tool.approval_timeout_seconds,
            tool_name=use.tool.name,
            args=args,
            call_id=use.call.id,
            prompt=concern,
        )
        await self._apply_decision(use, args, decision)

    async def _run_with_one_approval(self, uses: Sequence[Use]) -> None:
        held: list[tuple[Use, JsonObject]] = []
        concerns: list[str] = []
        for use in uses:
            screened = await self._screen(use, use.call.args)
            if screened and not await self._attempt(use, screened[0], gated=True):
                held.append((use, screened[0]))
                concerns.append(screened[1])
        if not held:
            return
        calls = tuple(ToolCall(id=use.call.id, name=use.call.name, args=args) for use, args in held)
        shown = next(
            (call for call, (use, _) in zip(calls, held, strict=True) if use.tool.approval_required), calls[0]
        )
        decision = await self._approvals.ask(
            min(filter(None, (use.tool.approval_timeout_seconds for use, _ in held)), default=None),
            tool_name=shown.name,
            args=shown.args,
            call_id=shown.id,
            calls=calls,
            prompt=" ".join(filter(None, concerns)),
        )
        await together(self._apply_decision(use, args, decision) for use, args in held)
        if decision.reason:
            self.notes.append(user(f"Feedback from the reviewer: {decision.reason}"))

    async def _apply_decision(self, use: Use, args: JsonObject, decision: Decision) -> None:
        if not decision.approved:
            self.record(not_run(use.call, refusal(decision)))
            if self._run.agent.approval_scope == "turn":
                raise self._run.halt(Stop(StopReason.REJECTED, decision.reason))
            return
        if decision.args is not None and decision.args != args:
            args = decision.args
            edited = json.dumps(args, ensure_ascii=False)
            self.notes.append(
                user(f"The approver changed the arguments of {use.call.name} ({use.call.id}) to {edited}")
            )
            if not await self._screen(use, args, approved=True):
                return
        await self._run.ready()
        if not await self._attempt(use, args, approved_by=decision.by):
            self.record(not_run(use.call, "the worker did not accept the approval."))

    async def _screen(
        self, use: Use, args: JsonObject, *, approved: bool = False
    ) -> tuple[JsonObject, str] | None:
        """Check a call. Returns its arguments and any reason to ask for approval, or None if refused."""
        checked = await check_call(self._run, use.tool, args, approved=approved)
        problem = (
            checked.feedback
            if isinstance(checked, RetryFeedback)
            else await self._schema_problem(use.tool, checked[0])
        )
        if isinstance(checked, RetryFeedback) or problem:
            self.record(not_run(use.call, problem))
            return None
        return checked

    async def _schema_problem(self, tool: ToolDef, args: JsonObject) -> str:
        """Check arguments against the schema, for the tools that no worker's function checks."""
        if not (tool.agent or tool.asks_person or (tool.function and tool.function.kind == "remote")):
            return ""
        check = builtin("check_args", schema=tool.input_schema)
        return GuardrailResult.model_validate(
            await call_required(self._run, check, "guardrail", args={"value": args})
        ).message

    async def _attempt(
        self, use: Use, args: JsonObject, *, gated: bool = False, approved_by: str | None = None
    ) -> bool:
        """Give the call its result, or return False if it needs approval first."""
        run, call, function = self._run, use.call, use.tool.function
        if not function or function.kind == "remote":
            if gated:
                return False
            if not function:
                self.record(await self._in_workflow(use, args, approved=approved_by is not None))
                return True
        if approved_by is not None:
            function = function.replace(effect="once", retries=0)
        work = new_call(
            run,
            function,
            "tool",
            args=args,
            call_id=call.id,
            tool_name=call.name,
            gated=gated,
            approved_by=approved_by,
            state=run.state.tool_state if function.kind == "remote" else {},
        )
        outcome = await dispatch(run, work)
        if outcome.state:
            run.update(tool_state=merged(run.state.tool_state, outcome.state))
        if outcome.is_final:
            result = result_for(call, outcome.value, is_error=outcome.status != "ok")
            self.results[call.id] = result.replace(
                not_run=outcome.not_run, ran_with=None if args == call.args else args
            )
        return outcome.is_final

    async def _in_workflow(self, use: Use, args: JsonObject, *, approved: bool) -> Message:
        """Run a tool that has no function: a question to a person, an agent, or a supervisor's task tool."""
        call, tool = use.call.replace(args=args), use.tool
        if tool.asks_person:
            decision = await self._approvals.ask(
                tool.approval_timeout_seconds,
                kind="question",
                tool_name=tool.name,
                args=args,
                call_id=call.id,
                prompt=str(args.get("question", "")),
                options=tuple(map(str, args["options"])) if isinstance(args.get("options"), list) else (),
            )
            answer = (
                decision.answer if decision.approved else f"No answer was given. {decision.reason}".strip()
            )
            return result_for(call, Value(text=answer or ""), is_error=not decision.approved)
        # Children launched in this turn and the parent itself share what is left equally.
        ways = self._launches + 1
        self._launches -= bool(tool.agent) or tool.name == "create_task"
        if tool.agent:
            request = args["request"] if list(args) == ["request"] else args
            for _ in range(1 if approved else 1 + tool.reruns):
                outcome = await run_child(self._run, tool.agent, [user(Value.of(request).text)], ways=ways)
                reason = outcome.stop_reason
                if reason.status in (Status.COMPLETED, Status.CANCELLED) or reason is StopReason.REJECTED:
                    break
            if tool.is_vital and not outcome.is_success:
                raise self._run.halt(Stop(reason, failure_of(outcome)))
            value = outcome.output if outcome.is_success else Value(text=failure_of(outcome))
            return result_for(call, value or Value(), is_error=not outcome.is_success, child=outcome.run_id)
        assert self._supervisor and tool.name in TASK_TOOLS
        return await self._supervisor.handle(call, ways)
