"""The one loop: a model turn, its tool calls, and round again until there is an answer.

Plain agents, handoff teams, supervisors and swarm members all run here. `perdure.core.loop`
makes the decisions, and this module carries them out.
"""

from perdure.core import loop
from perdure.core.conditions import Facts
from perdure.core.definitions import FunctionDef, ToolDef
from perdure.core.loop import Stop, Transfer
from perdure.core.messages import Message, user
from perdure.core.runs import StopReason, Value
from perdure.core.task_tools import task_tools
from perdure.core.work import Turn
from perdure.workflows.approvals import Desk
from perdure.workflows.children import delegate, failure_of
from perdure.workflows.functions import consult, judge, notify
from perdure.workflows.guardrails import Again, check_output
from perdure.workflows.models import take_turn
from perdure.workflows.run import Run, together
from perdure.workflows.supervisor import Supervisor
from perdure.workflows.tools import ToolTurn

_MISTAKES_IN_A_ROW = 2


class Loop:
    def __init__(self, run: Run, desk: Desk) -> None:
        self._run, self._desk = run, desk
        self._supervisor = Supervisor(run) if run.agent.shape == "supervisor" else None
        self._targets = loop.transfer_targets(run.agent, run.given.peers)
        self._tools: dict[str, ToolDef] = {}

    async def go(self) -> Stop:
        run = self._run
        await self._prepare()
        if run.is_fresh and run.agent.first_calls:
            # A conversation may hold these calls already, so their ids are made new.
            calls = tuple(call.but(id=f"{call.id}_{len(run.log)}") for call in run.agent.first_calls)
            if stop := await self._act(Message(role="assistant", agent=run.agent.name, calls=calls)):
                return stop
        while True:
            await run.next_step()
            if stop := loop.out_of_turns(run.agent, run.state.turns):
                return stop
            await run.afford()
            run.log.add([*(self._supervisor.notices() if self._supervisor else ()), *run.take_inbox()])
            await notify(run, "before_model")
            turn = await take_turn(run)
            await notify(run, "after_model", turn.message.content)
            if stop := await (self._act(turn.message) if turn.message.calls else self._conclude(turn)):
                return stop
            await run.roll_over_if_full()

    async def _prepare(self) -> None:
        run, agent = self._run, self._run.agent
        own = (*agent.tools, *(task_tools(agent) if self._supervisor else ()))
        if run.is_fresh and agent.toolsets:
            listings = await together(self._listed(toolset) for toolset in agent.toolsets)
            listed = (tool for listing in listings for tool in listing)
            taken = (*(tool.name for tool in own), *self._targets, loop.READ_RESULT.name)
            run.update(discovered=loop.with_legal_names(listed, taken))
        self._tools = {tool.name: tool for tool in (*own, *run.state.discovered)}
        run.frame = loop.frame_for(
            agent, await instructions_of(run), self._tools.values(), self._targets.values()
        )

    async def _listed(self, toolset: ToolDef) -> list[ToolDef]:
        assert toolset.function
        listing = await consult(self._run, toolset.function, "toolset")
        return [ToolDef.model_validate(tool).but(guardrails=toolset.guardrails) for tool in listing]

    async def _act(self, reply: Message) -> Stop | None:
        run = self._run
        turn = ToolTurn(run, self._desk, self._supervisor)
        try:
            # Results that no further turn could read are not worth their side effects.
            await run.afford()
            await run.ready()
            actions, counts = loop.plan(reply.calls, self._tools, self._targets, run.state.tool_counts)
            run.update(tool_counts=counts, repairing=False, mistakes=0)
            await notify(run, "before_tool", reply.content)
            await turn.carry_out(actions)
            for action in actions:
                if isinstance(action, loop.Refuse) and action.call.name in self._targets:
                    turn.results[action.call.id] = turn.results[action.call.id].but(is_handoff=True)
            for action in actions:
                if isinstance(action, Transfer):
                    result = await self._hand_over(reply, turn.results, action)
                    turn.results[action.call.id] = result.but(is_handoff=True)
        finally:
            run.log.add([*loop.whole_turn(reply, turn.results), *turn.notes])
        await notify(run, "after_tool")
        if watched := [result for result in turn.results.values() if result.name in run.given.watched]:
            run.update(results=(*run.state.results, *watched))
        if run.transfer_to:
            notes = (
                str(call.args.get("message") or "") for call in reply.calls if call.name in self._targets
            )
            return await self._final(reply.content or next(notes), Stop())
        if await self._should_end(reply.content, list(turn.results.values())):
            return await self._final(reply.content, Stop(StopReason.TERMINATION))
        return None

    async def _hand_over(self, reply: Message, results: dict[str, Message], transfer: Transfer) -> Message:
        run = self._run
        if any(peer.name == transfer.target for peer in run.given.peers):
            run.transfer_to = transfer.target
            return loop.result_for(transfer.call, Value(text=f"{transfer.target} speaks next."))
        member = next(member for member in run.agent.agents if member.name == transfer.target)
        run.log.add(run.take_inbox())
        shared = await run.shareable()
        seen = shared.but(tail=(*shared.tail, *loop.turn_for_member(reply, results, transfer)))
        outcome = await delegate(run, member, transcript=seen, listens=True)
        value = outcome.output if outcome.is_success else Value(text=failure_of(outcome))
        return loop.result_for(
            transfer.call, value or Value(), is_error=not outcome.is_success, child=outcome.run_id
        )

    async def _conclude(self, turn: Turn) -> Stop | None:
        """Deal with a reply that calls nothing. It is the answer unless something sends it back."""
        run, reply = self._run, turn.message
        unchecked = reply.but(blocked=run.given.withholds_text)
        if turn.finish != "stop":
            run.log.add([unchecked])
            if turn.finish == "content_filter":
                return Stop(StopReason.CONTENT_FILTER, "The provider's content filter stopped the answer.")
            partial = None if unchecked.blocked else Value(text=reply.content)
            return Stop(
                StopReason.MAX_TOKENS,
                "The answer was cut off at the output limit. Raise max_tokens.",
                partial,
            )
        run.update(mistakes=run.state.mistakes + 1 if turn.mistake else 0)
        if run.state.mistakes > _MISTAKES_IN_A_ROW:
            run.log.add([unchecked])
            return Stop(
                StopReason.MODEL_MISTAKE, f"The model kept breaking the step protocol. {turn.mistake}"
            )
        if turn.mistake or turn.unfinished:
            run.log.add([unchecked, *([user(turn.mistake)] if turn.mistake else [])])
            return None
        if missing := [t.name for t in run.agent.tools if t.required and t.name not in run.state.tool_counts]:
            run.log.add([unchecked, user(f"Before you answer, you must call: {', '.join(missing)}.")])
            return None
        try:
            checked = await check_output(run, self._desk, Value(text=reply.content), may_retry=True)
        except BaseException:
            run.log.add([unchecked])
            raise
        if isinstance(checked, Again):
            run.log.add([unchecked, user(checked.feedback)])
            run.update(repairing=checked.only_format)
            return None
        mended = run.given.withholds_text and checked.text != reply.content
        run.log.add([reply.but(content=checked.text, native={}) if mended else reply])
        run.update(repairing=False)
        has_news = run.state.inbox or (self._supervisor and self._supervisor.holds_answer())
        if has_news and not loop.out_of_turns(run.agent, run.state.turns):
            return None
        return Stop(output=checked)

    async def _should_end(self, text: str, results: list[Message]) -> bool:
        run = self._run
        facts = Facts(text, len(run.log) - run.state.start, run.state.usage, results)
        return await judge(run, run.agent.termination, facts)

    async def _final(self, text: str, stop: Stop) -> Stop:
        """End on text that came with tool calls, which still has to pass the output checks."""
        if not text:
            return stop
        checked = await check_output(self._run, self._desk, Value(text=text), may_retry=False, typed=False)
        assert isinstance(checked, Value)
        return Stop(stop.reason, output=checked)


async def instructions_of(run: Run) -> str:
    """The agent's instructions. A function is asked once, when the run begins."""
    instructions = run.agent.instructions
    if not isinstance(instructions, FunctionDef):
        return instructions
    if run.state.instructions is None:
        run.update(instructions=Value.of(await consult(run, instructions, "instructions") or "").text)
    return run.state.instructions or ""
