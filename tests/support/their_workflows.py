"""A user's own workflows, which Temporal's default sandbox imports afresh for each run."""

from dataclasses import dataclass

from temporalio import workflow

from perdure.temporal import AgentResult, run_agent


@dataclass
class Ticket:
    agent: str
    text: str


@workflow.defn
class HandleTicket:
    @workflow.run
    async def run(self, ticket: Ticket) -> AgentResult:
        assert workflow.unsafe.in_sandbox()
        return await run_agent(
            ticket.agent, ticket.text, context={"tenant": "acme"}, budget={"tokens": 1_000}
        )
