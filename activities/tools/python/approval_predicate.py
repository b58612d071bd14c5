"""The function in `approval_required=`, which decides whether a call waits for a person."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from perdure.activities.tools.function import ToolContext
from perdure.activities.tools.python.callback import converted
from perdure.activities.tools.python.fingerprints import PLAIN, variant_of
from perdure.activities.tools.python.signatures import UNTYPED, caller_names, signature_of
from perdure.core.base import Json, digest
from perdure.core.definitions import FunctionDef
from perdure.core.errors import DefinitionError

_ALL_ARGUMENTS = ("args", "arguments", "_")


class ApprovalPredicate:
    """Binds a predicate's parameters in one way for Python, HTTP and MCP tools and for steps.

    A parameter takes the `declared` argument of its name. Failing that, `args` takes a dict of all
    arguments and `tool_name` the tool's name. Any other is refused unless it is a later one with a
    default: a misspelt name would leave every call unapproved. No argument that a model makes up
    can fill a parameter. A step declares nothing: its one input goes to the first parameter.
    """

    def __init__(self, function: Callable[..., Any], owner: str, declared: Collection[str] | None) -> None:
        self._function = function
        self._signature = signature_of(function, owner, caller_names())
        taken = self._signature.parameters
        self._declared = [p.name for p in taken[:1]] if declared is None else declared
        for parameter in taken:
            is_optional = parameter.default is not UNTYPED and parameter is not taken[0]
            if not (is_optional or parameter.name in (*self._declared, *_ALL_ARGUMENTS, "tool_name")):
                known = ", ".join(self._declared) or "none is declared"
                raise DefinitionError(
                    f"{owner}: `approval_required` takes {parameter.name!r}, which is not one of its "
                    f"parameters ({known}). Use their names, or `args` for a dict of them all."
                )

    def bind_input(self, value: Json) -> dict[str, Any]:
        """A step's input as the arguments for `holds`, in the type that the predicate names."""
        return {p.name: converted(p.annotation, value) for p in self._signature.parameters[:1]}

    async def holds(self, args: Mapping[str, Any], context: ToolContext, tool_name: str) -> bool:
        """Whether the call with these arguments must wait."""
        signature, names = self._signature, [parameter.name for parameter in self._signature.parameters]
        offered = {**{name: dict(args) for name in _ALL_ARGUMENTS}, "tool_name": tool_name}
        values = {name: offered[name] for name in names if name in offered and name not in self._declared}
        for name, value in args.items():
            if name in self._declared if name in names else signature.is_variadic:
                values[name] = value
        return bool(await signature.run(self._function, values, context))


def checked_approval(setting: bool | Callable[..., Any], owner: str) -> bool | Callable[..., Any]:
    """A value of `approval_required`. Text such as "no" is refused, as it would count as true."""
    if not (isinstance(setting, bool) or callable(setting)):
        raise DefinitionError(f"{owner}: `approval_required` must be True, False or a function.")
    return setting


def with_predicate(definition: FunctionDef, gate: object) -> FunctionDef:
    """Add the predicate's fingerprint to the variant, to tell apart tools that differ only in it."""
    if not callable(gate):
        return definition
    variants = (definition.variant, variant_of(gate))
    is_plain = all(variant.startswith(PLAIN) for variant in variants)
    return definition.replace(variant=PLAIN * is_plain + digest(*variants, length=10))
