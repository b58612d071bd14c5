"""Code as an agent: a pipeline of steps, or a single custom function."""

from temporalio import workflow

from perdure.core.activity_io import Call
from perdure.core.base import JsonObject
from perdure.core.call_log import call_digest
from perdure.core.conditions import TurnFacts
from perdure.core.definitions import Condition, FunctionDef, StepDef, ToolDef
from perdure.core.events import EventType
from perdure.core.messages import Message, user
from perdure.core.runs import RunOutcome, StepResult, StopReason, Value
from perdure.core.turns import Stop
from perdure.workflows.approvals import PendingApprovals, refusal
from perdure.workflows.children import failure_of, halt_if_overspent, run_child
from perdure.workflows.function_calls import (
    argument_problem,
    condition_holds,
    dispatch,
    load_value,
    log_call,
    new_call,
)
from perdure.workflows.run_state import Halted, Run
from perdure.workflows.strategies.rollback import NOT_RUN, Rollback

_FINAL = (StopReason.TOKEN_BUDGET, StopReason.COST_LIMIT, StopReason.COST_UNMEASURABLE, StopReason.REJECTED)
"""A step that ends for one of these reasons ends its pipeline for the same one, whatever its settings."""


class _Failed(Exception):
    """A step failed. `child` is the id of its run, if the step is an agent."""

    def __init__(self, error: str, reason: StopReason = StopReason.ERROR, child: str = "") -> None:
        self.error, self.reason, self.child = error, reason, child


async def custom(run: Run, approvals: PendingApprovals) -> Stop:
    """Run an agent that is a single function, in the same way as a pipeline step."""
    await run.next_step()
    step = StepDef(name=run.agent.name, function=run.agent.function)
    try:
        _, output = await _StepFunctions(run, approvals, step, {}).run(run.request)
    except _Failed as failed:
        return Stop(failed.reason, failed.error)
    run.check()
    return Stop(output=await load_value(run, output))


class _StepFunctions:
    """Runs a step's validator and function. An approved input runs at most once, exactly as approved."""

    def __init__(
        self, run: Run, approvals: PendingApprovals, step: StepDef, outputs: dict[str, Value]
    ) -> None:
        self._run, self._approvals, self._step, self._outputs = run, approvals, step, outputs

    async def validate(self, value: Value) -> None:
        if self._step.validator:
            verdict = await dispatch(self._run, await self._call(self._step.validator, value))
            if verdict.status != "ok" or not verdict.value.parsed:
                why = "" if verdict.status == "ok" else f" {verdict.value.text}"
                raise _Failed(f"Its input did not pass validation.{why}")

    async def run(self, value: Value) -> tuple[Value, Value]:
        """Returns the input that the function got, and its output."""
        function = self._step.function
        assert function
        asked, by = self._digest(value), None
        call = await self._call(function, value, asked)
        outcome = await dispatch(self._run, call.replace(gated=bool(function.config.get("gated"))))
        if outcome.status == "needs_approval":
            value, by = await self._approved(value)
            call = await self._call(function.replace(effect="once", retries=0), value, self._digest(value))
            outcome = await dispatch(self._run, call.replace(approved_by=by))
        if by is not None or outcome.status == "unknown" or asked in self._run.state.call_log.calls:
            log_call(self._run, self._digest(value), asked, outcome, call.key, by)
        if outcome.status != "ok":
            raise _Failed(NOT_RUN if outcome.not_run == "run_ended" else outcome.value.text)
        return value, outcome.value

    def _digest(self, value: Value) -> str:
        """Identifies this step with this input, in the log of calls. A stored key ends in the hash."""
        given = value.stored.key.rpartition("/")[2] if value.stored else value.text
        return call_digest(ToolDef(name=self._step.name, function=self._step.function), {"input": given})

    async def _approved(self, value: Value) -> tuple[Value, str]:
        assert self._step.function
        shown = {"input": (await load_value(self._run, value)).parsed}
        expiry = self._step.function.config.get("approval_timeout_seconds")
        earlier = self._run.state.call_log.calls.get(self._digest(value))
        decision = await self._approvals.ask(
            expiry,
            check_edit=self._edit_problem,
            tool_name=self._step.name,
            args=shown,
            prompt=earlier.warning if earlier else "",
            is_repeat=bool(earlier),
        )
        if not decision.approved:
            raise _Failed(refusal(decision), StopReason.REJECTED)
        if decision.args is not None and decision.args != shown:
            is_checked = self._run.input.is_strict
            value = Value.of(decision.args["input"]) if is_checked else await self._edited(decision.args)
        await self._run.ready()
        return value, decision.by

    async def _edited(self, args: JsonObject) -> Value:
        """The input in an approver's arguments, once it has passed the step's validator."""
        if list(args) != ["input"]:
            raise _Failed('the approver\'s `args` must have the one key "input".')
        await self.validate(value := Value.of(args["input"]))
        return value

    async def _edit_problem(self, args: JsonObject) -> str:
        assert self._step.function
        try:
            values = {"value": await self._edited(args)}
        except _Failed as failed:
            return failed.error
        return await argument_problem(self._run, self._step.function, values=values) or ""

    async def _call(self, function: FunctionDef, value: Value, logged_as: str = "") -> Call:
        """A call with only the parts of the run that the function's parameters ask for."""
        wants = function.config.get("wants", ())
        return new_call(
            self._run,
            function,
            "step",
            key=self._run.state.call_log.key_for(logged_as),
            values={"value": value},
            refuses_masks=self._run.state.call_log.has_masks,
            outputs=self._outputs if "context" in wants else {},
            transcript=await self._run.transcript_for_child() if "messages" in wants else None,
        )


class Pipeline:
    """Runs an agent's steps in order, giving each the output of the one before."""

    def __init__(self, run: Run, approvals: PendingApprovals) -> None:
        self._run, self._approvals = run, approvals
        self._steps = run.agent.steps or ()
        self._outputs: dict[str, Value] = {}
        self._reason = StopReason.STEP_FAILED
        self._skip_rollback = False
        self._results: tuple[Message, ...] = ()
        """The latest step's tool results, for rules."""
        # The effects of a fork's kept steps belong to the run that was forked, so it never undoes them.
        kept = run.input.fork.steps if run.input.fork else ()
        run.steps = (
            *(result.replace(rollback=None, input=None, child="") for result in kept),
            *(StepResult(name=step.name, status="skipped") for step in self._steps[len(kept) :]),
        )

    async def run(self) -> Stop:
        """Run the steps that have no result yet, recording each in `Run.steps`."""
        run = self._run
        value, reason = run.request, StopReason.END_TURN
        for index, step in enumerate(self._steps):
            if run.steps[index].status != "skipped":
                value = self._outputs[step.name] = run.steps[index].value or Value()
                continue
            await run.next_step()
            halt_if_overspent(run)
            started = workflow.time()
            result = (await self._take(step, value)).replace(seconds=workflow.time() - started)
            run.steps = (*run.steps[:index], result, *run.steps[index + 1 :])
            run.emit_event(EventType.STEP, name=step.name, content=result.status, error=result.error)
            if result.value is not None:
                value = self._outputs[step.name] = result.value
                if await self._should_end(step, value):
                    reason = StopReason.TERMINATION
                    break
            elif self._reason in _FINAL or not run.agent.continue_on_error:
                return Stop(self._reason, self._failures())
        run.check()
        output = await load_value(run, value) if self._outputs else None
        if failures := self._failures():
            # With `continue_on_error`, completed steps are not rolled back.
            self._skip_rollback = True
            return Stop(self._reason, failures, None if run.input.withholds_text else output)
        return Stop(reason, output=output)

    async def roll_back(self) -> str:
        """Undo completed steps, last first, even in a halted run. Returns what could not be undone."""
        if self._skip_rollback:
            return ""
        run, rollback = self._run, Rollback(self._run)
        run.steps, children = await rollback.undo(run.steps, run.state.children)
        run.update(children=children)
        return "\n".join(rollback.failures)

    def _rules(self, step: StepDef) -> list[Condition]:
        return list(filter(None, (step.agent.gate if step.agent else None, self._run.agent.termination)))

    async def _should_end(self, step: StepDef, output: Value) -> bool:
        run = self._run
        for rule in self._rules(step):
            text = (await load_value(run, output)).text
            if await condition_holds(
                run, rule, TurnFacts(text, len(self._outputs), run.state.usage, self._results)
            ):
                return True
        return False

    async def _take(self, step: StepDef, value: Value) -> StepResult:
        code, child = _StepFunctions(self._run, self._approvals, step, dict(self._outputs)), ""
        self._results = ()
        try:
            await code.validate(value)
            if step.function:
                value, output = await code.run(value)
            else:
                outcome = await self._delegate(step, value)
                child, output = outcome.run_id, outcome.output or Value()
                self._results = outcome.results
        except Halted:
            return StepResult(name=step.name, status="failed", error=NOT_RUN)
        except _Failed as failed:
            self._reason = failed.reason if failed.reason in _FINAL else self._reason
            return StepResult(name=step.name, status="failed", error=failed.error, child=failed.child)
        result = StepResult(name=step.name, status="completed", value=output, child=child)
        return result.replace(rollback=step.rollback, input=value) if step.rollback else result

    async def _delegate(self, step: StepDef, value: Value) -> RunOutcome:
        """Run an agent step. It gets the previous output, or the whole conversation if there is none yet."""
        run, rules = self._run, self._rules(step)
        assert step.agent
        if self._outputs:
            value = await load_value(run, value)
            outcome = await run_child(
                run, step.agent, [user(value.text)], listens=True, value=value, rules=rules
            )
        else:
            shared = await run.transcript_for_child()
            outcome = await run_child(run, step.agent, transcript=shared, listens=True, rules=rules)
        if not outcome.is_success:
            raise _Failed(failure_of(outcome), outcome.stop_reason, outcome.run_id)
        return outcome

    def _failures(self) -> str:
        failed = (result for result in self._run.steps if result.status == "failed")
        return "\n".join(f"Step {result.name!r} failed: {result.error}" for result in failed)
