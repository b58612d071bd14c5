"""What a config shows and a definition forgets, taken from the agents that the user wrote.

That is the place of MCP servers among the tools, and the rest of a router agent's settings.
"""

from typing import Any

from perdure.activities.tools.function import Toolset
from perdure.core.base import flatten
from perdure.core.definitions import AgentDef, ToolDef


class Originals:
    """Given a bare definition in place of an agent, it knows nothing more."""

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
