"""Code as an agent: a pipeline of steps with durable rollback, or a single custom function."""

from temporalio import workflow

from perdure.core.definitions import FunctionDef, StepDef
from perdure.core.events import EventType
from perdure.core.loop import Stop
from perdure.core.messages import user
from perdure.core.runs import StepResult, StopReason, Value
from perdure.core.work import Outcome
from perdure.workflows.children import delegate, failure_of
from perdure.workflows.functions import dispatch, new_call, whole
from perdure.workflows.run import Halted, Run


async def custom(run: Run) -> Stop:
    assert run.agent.function
    await run.next_step()
    outcome = await _call(run, run.agent.function, {"value": run.request}, {})
    run.check()
    if outcome.status != "ok":
        return Stop(StopReason.ERROR, outcome.value.text)
    return Stop(output=await whole(run, outcome.value))


async def _call(
    run: Run,
    function: FunctionDef,
    values: dict[str, Value],
    outputs: dict[str, Value],
    *,
    shielded: bool = False,
) -> Outcome:
    """Call a function with only the parts of the run that its parameters ask for."""
    wants = function.config.get("wants", ())
    call = new_call(
        run,
        function,
        "step",
        values=values,
        outputs=outputs if "context" in wants else {},
        transcript=await run.shareable() if "messages" in wants else None,
    )
    return await dispatch(run, call, shielded=shielded)


class Pipeline:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._steps = run.agent.steps or ()
        self._results = {step.name: StepResult(name=step.name, status="skipped") for step in self._steps}
        self._done: list[tuple[StepDef, Value]] = []
        """Completed steps, each with its input."""
        self._outputs: dict[str, Value] = {}
        self._reason = StopReason.STEP_FAILED
        self._publish()

    async def go(self) -> Stop:
        run = self._run
        value = run.request
        for step in self._steps:
            await run.next_step()
            started = workflow.time()
            outcome = await self._take(step, value)
            seconds = workflow.time() - started
            if outcome.status == "ok":
                self._done.append((step, value))
                value = self._outputs[step.name] = outcome.value
                self._record(StepResult(name=step.name, status="completed", value=value, seconds=seconds))
            else:
                self._record(
                    StepResult(name=step.name, status="failed", error=outcome.value.text, seconds=seconds)
                )
                if not run.agent.continue_on_error:
                    return Stop(self._reason, self._failures())
        run.check()
        output = await whole(run, value) if self._done else None
        if failures := self._failures():
            # The pipeline was told to carry on, so what it completed stands.
            self._done.clear()
            return Stop(self._reason, failures, None if run.given.withholds_text else output)
        return Stop(output=output)

    async def roll_back(self) -> str:
        """Undo completed steps, last first, even in a halted run. Returns what could not be undone."""
        failed = []
        for step, given in reversed(self._done):
            if not step.rollback:
                continue
            values = {"value": self._outputs[step.name], "input": given}
            outcome = await _call(self._run, step.rollback, values, self._outputs, shielded=True)
            if outcome.status == "ok":
                self._record(self._results[step.name].but(status="rolled_back"))
            else:
                self._record(self._results[step.name].but(status="rollback_failed", error=outcome.value.text))
                failed.append(f"The rollback of step {step.name!r} failed: {outcome.value.text}")
        return "\n".join(failed)

    async def _take(self, step: StepDef, value: Value) -> Outcome:
        run = self._run
        try:
            if step.validator:
                verdict = await _call(run, step.validator, {"value": value}, self._outputs)
                if verdict.status != "ok" or not verdict.value.parsed:
                    why = "" if verdict.status == "ok" else f" {verdict.value.text}"
                    return Outcome(
                        status="error", value=Value(text=f"Its input did not pass validation.{why}")
                    )
            if step.function:
                return await _call(run, step.function, {"value": value}, self._outputs)
            assert step.agent
            if step is self._steps[0]:
                child = await delegate(run, step.agent, transcript=await run.shareable(), listens=True)
            else:
                value = await whole(run, value)
                child = await delegate(run, step.agent, [user(value.text)], listens=True, value=value)
        except Halted:
            return Outcome(status="error", value=Value(text="The run ended first."))
        if child.is_success:
            return Outcome(value=child.output or Value())
        if child.stop_reason in (
            StopReason.TOKEN_BUDGET,
            StopReason.COST_LIMIT,
            StopReason.COST_UNMEASURABLE,
        ):
            self._reason = child.stop_reason
        return Outcome(status="error", value=Value(text=failure_of(child)))

    def _record(self, result: StepResult) -> None:
        self._results[result.name] = result
        self._publish()
        self._run.note(EventType.STEP, name=result.name, content=result.status, error=result.error)

    def _publish(self) -> None:
        self._run.steps = tuple(self._results.values())

    def _failures(self) -> str:
        failed = (result for result in self._results.values() if result.status == "failed")
        return "\n".join(f"Step {result.name!r} failed: {result.error}" for result in failed)
