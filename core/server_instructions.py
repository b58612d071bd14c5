"""Add to an agent's instructions what its MCP servers say about using their tools."""

from collections.abc import Iterable
from itertools import groupby

from perdure.core.definitions import ToolDef

_NAMED_TOOLS = 8


def with_server_instructions(instructions: str, listed: Iterable[ToolDef]) -> str:
    """The agent's instructions, then each server's, once, with the names that its tools have here."""
    tools_of: dict[str, list[str]] = {}
    for _, group in groupby(listed, _server_of):
        tools = list(group)
        for text in filter(None, (tool.instructions for tool in tools)):
            tools_of.setdefault(text, []).extend(tool.name for tool in tools)
    for text, names in tools_of.items():
        named = ", ".join(names[:_NAMED_TOOLS]) + " and others" * (len(names) > _NAMED_TOOLS)
        instructions += (
            f"\n\nThe server that provides {named} gives these notes on using its tools. "
            f"Your other instructions come first.\n<server_notes>\n{text}\n</server_notes>"
        )
    return instructions


def _server_of(tool: ToolDef) -> tuple[str, ...]:
    return (tool.function.name, tool.function.origin, tool.function.variant) if tool.function else ()
