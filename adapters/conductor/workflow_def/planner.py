"""Turn an agent into a Conductor WorkflowDef.

An agent becomes Conductor's own tasks if every one of its settings can be expressed that way. Any other
agent becomes one SIMPLE task that carries its whole config, so that no setting is lost.
"""

import json
import math

from perdure.adapters.conductor.schema import present
from perdure.adapters.conductor.workflow_def import blocks, teams
from perdure.adapters.conductor.workflow_def.blocks import Task, output, task
from perdure.adapters.conductor.workflow_def.loop import LoopPlan
from perdure.adapters.conductor.write.agents import Compilable, Writer
from perdure.core import limits
from perdure.core.base import JsonObject
from perdure.core.definitions import AgentDef, without
from perdure.core.errors import DefinitionError
from perdure.core.turns import as_peer

AGENT_TASK = "perdure_agent"
MAX_COPIES = 2 * limits.MAX_AGENTS
"""The limit on workflows in a plan. Handoff teams embed their first member twice, so nesting doubles it."""

_KNOWN = {"name", "description", "model", "instructions", "tools", "strategy", "maxTurns", "timeoutSeconds"}
_KNOWN |= {"external", "temperature", "maxTokens", "reasoningEffort", "metadata"}
_KNOWN_OF_TOOLS = {"name", "description", "inputSchema", "outputSchema", "toolType", "config"}
_KNOWN_OF_TOOLS |= {"approvalRequired", "timeoutSeconds"}


def to_workflow_def(agent: AgentDef | Compilable) -> JsonObject:
    """The agent as a Conductor workflow definition. It holds no credential that was written literally."""
    writer = Writer(agent, with_credentials=False)
    if _copies(writer.definition) > MAX_COPIES:
        raise DefinitionError(
            f"The plan of agent {writer.definition.name!r} would hold more than {MAX_COPIES} workflows. "
            "Nest fewer handoff teams in `agents`."
        )
    # Through JSON, so that no two places in the result share an object.
    plan: JsonObject = json.loads(json.dumps(_Planner(writer).workflow(writer.definition)))
    return plan


class _Planner:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer

    def workflow(self, agent: AgentDef) -> JsonObject:
        tasks, outputs = self._body(agent)
        description = agent.description or f"Agent workflow for {agent.name}"
        definition = blocks.workflow(agent.name, description, tasks, outputs)
        if agent.timeout_seconds:
            definition |= {"timeoutSeconds": math.ceil(agent.timeout_seconds), "timeoutPolicy": "TIME_OUT_WF"}
        if "rejectionReason" in outputs:
            definition["variables"] = {"rejectionReason": None}
        found = sorted({each for below in agent.walk() for each in _capabilities(below)})
        return definition | {"metadata": blocks.literal(agent.metadata) | {"agent_capabilities": found}}

    def _body(self, agent: AgentDef) -> tuple[list[Task], JsonObject]:
        try:
            config = self._writer.alone(agent)
            if not _has_known_form(agent, config):
                return _one_task(agent, agentConfig=config | present(agents=self._configs(agent)))
        except DefinitionError:
            return _one_task(
                agent, definition=json.loads(without(agent, "variant", "credentials", "captured").encoded())
            )
        if agent.shape == "loop":
            return LoopPlan(config).build()
        members = list(map(self.workflow, agent.agents))
        if agent.traits.hands_off:
            return teams.handoff(config, members, list(map(as_peer, agent.agents)))
        return (teams.sequential if agent.shape == "sequential" else teams.parallel)(config, members)

    def _configs(self, agent: AgentDef) -> list[JsonObject]:
        return list(map(self._writer.agent, agent.agents))


def _has_known_form(agent: AgentDef, config: JsonObject) -> bool:
    """Whether Conductor's own tasks can express every setting of this agent."""
    if config.keys() - _KNOWN:
        return False
    if agent.shape == "loop":
        return all(map(_is_known_tool, config.get("tools", ())))
    return (
        agent.shape in ("handoff", "sequential", "parallel")
        and "tools" not in config
        and not any(member.gate or member.name == teams.DONE for member in agent.agents)
    )


def _is_known_tool(tool: JsonObject) -> bool:
    kinds = ("worker", "http") if tool.get("approvalRequired") else ("worker", "http", "mcp")
    needs_secrets = tool["toolType"] == "worker" and "config" in tool
    return tool["toolType"] in kinds and tool.keys() <= _KNOWN_OF_TOOLS and not needs_secrets


def _one_task(agent: AgentDef, **carried: JsonObject) -> tuple[list[Task], JsonObject]:
    whole = task(
        f"{blocks.identifier(agent.name)}_agent", "SIMPLE", blocks.run_inputs() | blocks.literal(carried)
    )
    return [whole | {"name": AGENT_TASK}], {"result": output(whole)}


def _capabilities(agent: AgentDef) -> list[str]:
    found = ["tool-calling"] if agent.tools or agent.toolsets else []
    found += [f"multi-agent-{agent.strategy}"] if agent.agents else []
    return found or ["simple"]


def _copies(agent: AgentDef) -> int:
    """How many agent workflows the plan would hold, counting duplicates."""
    counts = list(map(_copies, agent.agents))
    return 1 + sum(counts) + (counts[0] if agent.traits.hands_off else 0)
