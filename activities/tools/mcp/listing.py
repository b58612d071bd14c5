"""Read a server's tools from all pages of its list."""

from mcp import Client, MCPError, types

from perdure.activities.tools.function import ToolError

MAX_PAGES = 1_000
MAX_LISTED = 10_000


async def all_tools(client: Client, owner: str) -> list[types.Tool]:
    """Follow the cursors until there is none.

    An empty string is a cursor like any other. Some servers mean the end by it, and then refuse it or
    start again, so the list also ends there if nothing new follows.
    """
    tools: dict[str, types.Tool] = {}
    cursor, followed = None, set[str | None]()
    while len(followed) < MAX_PAGES and len(tools) <= MAX_LISTED:
        followed.add(cursor)
        try:
            page = await client.list_tools(cursor=cursor)
        except MCPError as error:
            if cursor == "" and error.code == types.INVALID_PARAMS:
                return list(tools.values())
            raise
        known = len(tools)
        tools.update((tool.name, tool) for tool in page.tools)
        is_loop = len(tools) == known and page.next_cursor in followed
        if page.next_cursor is None or (is_loop and cursor == ""):
            return list(tools.values())
        if is_loop:
            break
        cursor = page.next_cursor
    raise ToolError(
        f"The list of {owner} does not end: it goes round in a circle, "
        f"or passes {MAX_PAGES:,} pages or {MAX_LISTED:,} tools."
    )
