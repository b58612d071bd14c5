"""The function in `approval_required=`, which decides whether a call waits for a person."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, Self

from perdure.activities.tools.function import ToolContext
from perdure.activities.tools.python.signatures import UNTYPED, caller_names, signature_of
from perdure.core.errors import DefinitionError

_ALL_ARGUMENTS = ("args", "arguments", "_")


class ApprovalPredicate:
    """Binds a predicate's parameters in one way for Python, HTTP and MCP tools and for steps.

    A parameter takes the declared argument of its name. Failing that, `args` takes a dict of all
    arguments and `tool_name` the tool's name. No argument that a model makes up can fill a parameter.
    """

    def __init__(self, function: Callable[..., Any], owner: str) -> None:
        self._function, self._owner = function, owner
        self._signature = signature_of(function, owner, caller_names())

    def checked(self, declared: Collection[str]) -> Self:
        """Refuse a misspelt parameter, which would leave every call unapproved.

        Only a later parameter with a default may have a name of its own.
        """
        for index, parameter in enumerate(self._signature.parameters):
            is_optional = index and parameter.default is not UNTYPED
            if not (is_optional or parameter.name in (*declared, *_ALL_ARGUMENTS, "tool_name")):
                raise DefinitionError(
                    f"{self._owner}: `approval_required` takes {parameter.name!r}, which is not one of its "
                    f"parameters ({', '.join(declared)[:500]}). Use those, or `args` for a dict of them all."
                )
        return self

    async def holds(
        self, args: Mapping[str, Any], declared: Collection[str], context: ToolContext, tool_name: str
    ) -> bool:
        """Whether the call must wait. It must if it lacks an argument that the predicate needs."""
        signature, names = self._signature, [parameter.name for parameter in self._signature.parameters]
        offered = {**{name: dict(args) for name in _ALL_ARGUMENTS}, "tool_name": tool_name}
        values = {name: offered[name] for name in names if name in offered and name not in declared}
        for name, value in args.items():
            if name in declared if name in names else signature.is_variadic:
                values[name] = value
        lacks_one = any(p.default is UNTYPED and p.name not in values for p in signature.parameters)
        return lacks_one or bool(await signature.run(self._function, values, context))


def checked_approval(setting: bool | Callable[..., Any], owner: str) -> bool | Callable[..., Any]:
    """A value of `approval_required`. Text such as "no" is refused, as it would count as true."""
    if not (isinstance(setting, bool) or callable(setting)):
        raise DefinitionError(f"{owner}: `approval_required` must be True, False or a function.")
    return setting
