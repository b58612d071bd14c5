"""Recover from the user's Agent objects what an AgentConfig includes but a compiled definition drops.

That is the position of MCP servers among the tools, and the full settings of a router agent.
"""

from typing import Any

from perdure.activities.tools.function import Toolset
from perdure.core.base import flatten
from perdure.core.definitions import AgentDef, ToolDef


class Originals:
    """Maps each definition in a tree to the Agent it came from. It is empty if given only a definition."""

    def __init__(self, definition: AgentDef, agent: object) -> None:
        self._agents: dict[int, object] = {}
        if agent is not definition:
            self._pair(definition, agent)

    def tools(self, definition: AgentDef) -> list[ToolDef]:
        """Tools and toolsets, in the order that they were written."""
        ordered, given = list(definition.tools), self._listed(definition, "tools")
        places = (place for place, item in enumerate(given) if isinstance(item, Toolset))
        for toolset in definition.toolsets:
            ordered.insert(next(places, len(ordered)), toolset)
        return ordered

    def router(self, definition: AgentDef) -> Any:
        """The `router` that the user gave this agent, or None if there is none or it is unknown."""
        return getattr(self._agents.get(id(definition)), "router", None)

    def _pair(self, definition: AgentDef, agent: object) -> None:
        self._agents[id(definition)] = agent
        for member, given in zip(definition.agents, self._listed(definition, "agents"), strict=False):
            self._pair(member, given)
        for tool, given in zip(self.tools(definition), self._listed(definition, "tools"), strict=False):
            if tool.agent and not isinstance(given, ToolDef):
                self._pair(tool.agent, getattr(given, "agent", given))

    def _listed(self, definition: AgentDef, field: str) -> list[object]:
        return list(flatten(getattr(self._agents.get(id(definition)), field, None)))
