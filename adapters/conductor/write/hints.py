"""Describe a Python tool as Conductor's Python client does, which knows only the plainest types."""

import inspect
import typing
from typing import Any

from perdure.activities.tools.python.signatures import UNTYPED, arguments_model, docs_of
from perdure.activities.tools.python.tool import FunctionTool
from perdure.core.base import JsonObject
from perdure.core.errors import DefinitionError

_SCALARS = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}


def as_client_describes(tool: FunctionTool[..., Any]) -> tuple[str, JsonObject]:
    """A tool's description and input schema, as the client infers them. Explicit ones are kept."""
    prose, notes = docs_of(tool.function)
    description, schema = tool.tool.description, tool.tool.input_schema
    if description == prose and notes:
        description = inspect.getdoc(tool.function) or prose
    try:
        if schema != arguments_model(tool.signature, notes, tool.name)[1]:
            return description, schema
    except DefinitionError:
        return description, schema
    parameters = tool.signature.parameters
    plain = {"type": "object", "properties": {p.name: schema_of(p.annotation) for p in parameters}}
    required = [parameter.name for parameter in parameters if parameter.default is UNTYPED]
    return description, plain | ({"required": required} if required else {})


def schema_of(hint: Any) -> JsonObject:
    """The client's JSON Schema for a type hint, which is `{}` for any type that it does not know."""
    origin, args = typing.get_origin(hint) or hint, typing.get_args(hint)
    if origin is typing.Annotated:
        return schema_of(args[0])
    if origin is typing.Union:
        others = [arg for arg in args if arg is not type(None)]
        return schema_of(others[0]) if len(others) == 1 else {}
    if origin is list:
        return {"type": "array", "items": schema_of(args[0]) if args else {}}
    if origin is dict:
        return {"type": "object", "additionalProperties": schema_of(args[1]) if len(args) > 1 else {}}
    return {"type": _SCALARS[hint]} if isinstance(hint, type) and hint in _SCALARS else {}
