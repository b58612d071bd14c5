"""Undo what a pipeline completed, and what the pipelines below it completed, last first.

A nested pipeline that succeeded has ended by the time an outer one fails, so the outer one
calls the rollbacks that the nested one's step results name.
"""

from collections.abc import Sequence

from perdure.core.events import EventType
from perdure.core.runs import RunOutcome, StepResult, Value
from perdure.workflows.function_calls import dispatch, new_call
from perdure.workflows.run_state import Run

NOT_RUN = "The run ended first."


class Rollback:
    """One pass of undoing steps. It goes on after a failure, and collects the errors in `failures`."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._attempts = 0
        self.failures: list[str] = []

    async def undo(
        self, steps: Sequence[StepResult], children: Sequence[RunOutcome], path: str = ""
    ) -> tuple[tuple[StepResult, ...], tuple[RunOutcome, ...]]:
        """Roll back one run, and return its steps and its children as they stand afterwards."""
        below = {child.run_id: child for child in children}
        if not steps:
            for child in reversed(children):
                below[child.run_id] = await self._below(child, f"{path}{child.agent}/")
        outputs = {step.name: step.value for step in steps if step.value is not None}
        undone: list[StepResult] = []
        for step in reversed(steps):
            name = path + step.name
            if step.rollback and step.status == "completed":
                step = await self._call(step, outputs, name)
            elif step.child and not step.rollback:
                attempts, failures = self._attempts, len(self.failures)
                below[step.child] = await self._below(below[step.child], f"{name}/")
                if step.status == "completed" and self._attempts > attempts:
                    step = self._ended(step, name, "\n".join(self.failures[failures:]))
            elif self._run.halted and step.error not in ("", NOT_RUN):
                # A halted run's error says only why it halted, so name the steps whose effects may remain.
                self._report(name, step.error, undoing=step.status == "rollback_failed")
            undone.insert(0, step)
        return tuple(undone), tuple(below.values())

    async def _below(self, child: RunOutcome, path: str) -> RunOutcome:
        steps, children = await self.undo(child.steps, child.children, path)
        return child.replace(steps=steps, children=children)

    async def _call(self, step: StepResult, outputs: dict[str, Value], name: str) -> StepResult:
        assert step.rollback
        self._attempts += 1
        call = new_call(
            self._run,
            step.rollback,
            "step",
            values={"value": step.value or Value(), "input": step.input or Value()},
            outputs=outputs if "context" in step.rollback.config.get("wants", ()) else {},
            refuses_masks=self._run.state.call_log.has_masks,
            shielded=True,
        )
        outcome = await dispatch(self._run, call)
        error = "" if outcome.status == "ok" else outcome.value.text or "It gave no reason."
        if error:
            self._report(name, error)
            self._run.note_problem("failed_rollback", f"Step {name!r} could not be undone.")
        return self._ended(step, name, error)

    def _ended(self, step: StepResult, name: str, error: str) -> StepResult:
        step = step.replace(status="rollback_failed" if error else "rolled_back", error=error)
        self._run.emit_event(EventType.STEP, name=name, content=step.status, error=error)
        return step

    def _report(self, name: str, error: str, *, undoing: bool = True) -> None:
        self.failures.append(f"{'The rollback of step' if undoing else 'Step'} {name!r} failed: {error}")
