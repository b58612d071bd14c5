"""Keys and headers that are functions of the run's context. They are looked up at each call."""

from collections.abc import Callable, Mapping
from typing import Any

from perdure.activities.tools.executor import run_user
from perdure.activities.tools.function import ToolContext, ToolError
from perdure.activities.tools.python.signatures import declared_by, is_async
from perdure.core.errors import DefinitionError

Lookup = Callable[[ToolContext], Any]
"""A function, plain or async, that takes a `ToolContext`."""


def checked_lookup(function: Lookup, owner: str) -> Lookup:
    """Refuse a function that cannot be given a context."""
    try:
        declared_by(function).bind(None)
    except TypeError:
        raise DefinitionError(
            f"{owner} is a function, so it must take one argument: a ToolContext."
        ) from None
    return function


async def look_up(function: Lookup, context: ToolContext) -> Any:
    """Call the function off the worker's loop."""
    return await run_user(lambda: function(context), is_async=is_async(function))


async def look_up_headers(function: Lookup, context: ToolContext, owner: str) -> dict[str, str]:
    """The function's headers. Raises `ToolError` for anything else, and never quotes a value."""
    try:
        headers = await look_up(function, context)
    except ToolError:
        raise
    except Exception as error:  # Nothing was sent, so the outcome is not in doubt.
        raise ConnectionError(f"The headers function of {owner} raised {error!r}") from error
    if not isinstance(headers, Mapping) or not all(isinstance(x, str) for x in (*headers, *headers.values())):
        raise ToolError(f"The headers function of {owner} must return a dict of names and text.")
    return dict(headers)
