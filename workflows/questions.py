"""Put the questions that a tool asks in the middle of a call to a person, as approvals of kind `question`."""

from contextlib import suppress
from dataclasses import dataclass

from temporalio import workflow

from perdure.core import forms, names
from perdure.core.activity_io import Call, CallResult
from perdure.core.events import EventType
from perdure.core.messages import Message, notice
from perdure.core.questions import MAX_ROUNDS, Answer, Continuation, LiveQuestion, Question
from perdure.workflows.approvals import Expiry, PendingApprovals
from perdure.workflows.function_calls import dispatch
from perdure.workflows.run_state import Halted, Run, together


@dataclass
class _OpenCall:
    call: Call
    timeout_seconds: float | None
    notes: list[Message]
    latest: LiveQuestion | None = None
    """Its question that counts. An earlier one is from a lost worker, or was given up by its server."""
    asking: int = 0


class Questions:
    """Runs the tool calls of one run, and asks their questions."""

    def __init__(self, run: Run, approvals: PendingApprovals) -> None:
        self._run, self._approvals = run, approvals
        self._open: dict[str, _OpenCall] = {}
        """By call id."""
        workflow.set_update_handler(names.ASK_UPDATE, self._ask_live)

    async def carry_out(self, call: Call, timeout_seconds: float | None, notes: list[Message]) -> CallResult:
        """As `dispatch`, but continue a call that needs input. A person's remarks are added to `notes`."""
        self._open[call.call_id] = current = _OpenCall(call, timeout_seconds, notes)
        try:
            outcome = await self._rounds(current)
        finally:
            del self._open[call.call_id]
            current.latest = None
        if current.asking:
            await workflow.wait_condition(lambda: not current.asking)
        return outcome

    async def _rounds(self, current: _OpenCall) -> CallResult:
        call = current.call
        outcome = await dispatch(self._run, call)
        for _ in range(MAX_ROUNDS):
            if not outcome.saved:
                return outcome
            try:
                answers = await together(self._ask(current, question) for question in outcome.questions)
                await self._run.ready()
                more = Continuation(answers=tuple(answers), state=outcome.saved)
                outcome = await dispatch(self._run, call.replace(continuation=more, issued=workflow.time()))
            except Halted:
                return self._unfinished(call, "the run ended while it waited for an answer")
        if not outcome.saved:
            return outcome
        return self._unfinished(call, f"it still had questions after {MAX_ROUNDS} rounds of them")

    def _unfinished(self, call: Call, why: str) -> CallResult:
        outcome = CallResult.of(call, "error", f"Error: the call began and did not finish, since {why}.")
        about = {"tool_name": call.tool_name, "call_id": call.call_id}
        self._run.emit_event(EventType.TOOL_RESULT, result=outcome.value.text, is_error=True, **about)
        return outcome

    async def _ask_live(self, question: LiveQuestion) -> Answer:
        """Answer a call that waits on its worker. The question is withdrawn if the call ends first."""
        answer = Answer(action="cancel")
        if current := self._open.get(question.call_id):
            current.latest = question
            current.asking += 1
            with suppress(Halted):
                given = await self._ask(current, question)
                await self._run.until(lambda: not self._run.state.paused or current.latest is not question)
                answer = given
            current.asking -= 1
        return answer

    async def _ask(self, current: _OpenCall, question: Question) -> Answer:
        def is_moot() -> bool:
            return isinstance(question, LiveQuestion) and current.latest is not question

        call = current.call
        decision = await self._approvals.ask(
            current.timeout_seconds,
            is_moot=is_moot,
            kind="question",
            tool_name=call.tool_name,
            args=call.args,
            call_id=call.call_id,
            prompt=question.prompt,
            options=forms.options(question.form),
            form=question.form,
        )
        if is_moot() or isinstance(decision, Expiry):
            return Answer(action="cancel")
        values = forms.filled(question.form, decision.answer, decision.args) if decision.approved else None
        if values is not None:
            return Answer(action="accept", content=values)
        said = f"A person declined a question of {call.tool_name} ({call.call_id}). {decision.reason}"
        current.notes.append(notice(said.strip()))
        return Answer(action="decline")
