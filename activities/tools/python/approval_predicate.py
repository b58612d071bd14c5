"""A function that decides which calls of an HTTP or MCP tool wait for a person."""

from collections.abc import Callable
from typing import Any

from perdure.activities.tools.executor import run_user
from perdure.activities.tools.function import ToolContext
from perdure.activities.tools.python.fingerprints import PLAIN, variant_of
from perdure.activities.tools.python.signatures import UNTYPED, caller_names, signature_of
from perdure.core.base import JsonObject, digest
from perdure.core.definitions import FunctionDef
from perdure.core.errors import DefinitionError


class ApprovalPredicate:
    """It takes arguments that `schema` declares by name, or all of them as one dict.

    Which parameter gets what is settled here, so no argument that a model makes up can change it.
    Without a `schema` it serves many tools, and may also take `tool_name`.
    """

    def __init__(self, function: Callable[..., Any], owner: str, schema: JsonObject | None = None) -> None:
        self._function = function
        self._signature = signature_of(function, owner, caller_names())
        self._declared: JsonObject = schema.get("properties", {}) if schema else {}
        self._names = [parameter.name for parameter in self._signature.parameters]
        self._takes_tool = schema is None and "tool_name" in self._names
        taken = (*self._declared, *["tool_name"] * self._takes_tool)
        rest = [p.name for p in self._signature.parameters if p.name not in taken and p.default is UNTYPED]
        by_name = any(name in self._declared for name in self._names)
        if not (rest or by_name) and (unknown := [name for name in self._names if name not in taken]):
            rest = unknown[:1]  # Were it left at its default, no call would ever be held.
        if len(rest) > (0 if by_name else 1):
            raise DefinitionError(
                f"approval_required of {owner} has a parameter {rest[-1]!r} that nothing would fill. It may "
                f"take {', '.join(self._declared) if schema else 'tool_name'}, or one dict of the arguments."
            )
        self._whole = rest[0] if rest else None

    async def holds(self, args: JsonObject, context: ToolContext, tool_name: str = "") -> bool:
        signature = self._signature
        values = {name: args[name] for name in self._names if name in self._declared and name in args}
        if signature.is_variadic:
            values |= {name: value for name, value in args.items() if name not in self._names}
        if self._whole:
            values[self._whole] = dict(args)
        if self._takes_tool:
            values["tool_name"] = tool_name
        return bool(
            await run_user(
                lambda: signature.call(self._function, values, context), is_async=signature.is_async
            )
        )


def with_predicate(definition: FunctionDef, gate: object) -> FunctionDef:
    """Tell apart tools that differ only in their function, such as two tenants' limits."""
    if not callable(gate):
        return definition
    variants = (definition.variant, variant_of(gate))
    is_plain = all(variant.startswith(PLAIN) for variant in variants)
    return definition.replace(variant=PLAIN * is_plain + digest(*variants, length=10))
