"""Functions that give a verdict: users' guardrails, and the check of a typed answer."""

import json
from collections.abc import Callable
from typing import Any

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from perdure.activities.tools.function import Function, ToolContext, ToolError
from perdure.activities.tools.identity import PLAIN
from perdure.activities.tools.python import Callback
from perdure.activities.tools.signatures import problems_in
from perdure.activities.user_code import run_user
from perdure.core.base import JsonObject, digest
from perdure.core.definitions import FunctionDef, OutputDef
from perdure.core.errors import DefinitionError
from perdure.core.replies import json_in
from perdure.core.work import GuardrailResult


class GuardrailFunction(Callback):
    def __init__(self, function: Callable[..., Any], name: str) -> None:
        super().__init__(function, name, extras=("tool_name",))

    async def run(self, args: dict[str, Any], context: ToolContext) -> GuardrailResult:
        verdict = await super().run(args, context)
        if isinstance(verdict, bool):
            return GuardrailResult(passed=verdict)
        if not isinstance(verdict, GuardrailResult):
            raise ToolError(
                f"A guardrail returns True, False or a GuardrailResult, not {type(verdict).__name__}."
            )
        return verdict


class OutputCheck(Function):
    """Validates an answer with the user's own type, so that their validators count too."""

    def __init__(self, output_type: Any) -> None:
        try:
            self.adapter: TypeAdapter[Any] = TypeAdapter(output_type)
            schema = self.adapter.json_schema()
        except PydanticUserError as error:
            raise DefinitionError(
                f"`output_type` {output_type!r} has no JSON Schema ({error.message.split('. ')[0]}). "
                "Use a pydantic model, a dataclass, or a list of them."
            ) from None
        self.function = output_type
        name = getattr(output_type, "__name__", "output")
        self.definition = FunctionDef(
            name=name,
            origin="output_type",
            variant=PLAIN + digest(json.dumps(schema), length=10),
            effect="read",
        )
        self.output = OutputDef(name=name, json_schema=schema, check=self.definition)

    async def run(self, args: JsonObject, context: ToolContext) -> Any:
        return await run_user(lambda: typed_verdict(args["value"], self._problems), is_async=False)

    def _problems(self, value: Any) -> str:
        try:
            self.adapter.validate_json(json.dumps(value))
        except ValidationError as error:
            return problems_in(error)
        return ""


def typed_verdict(text: str, problems: Callable[[Any], str]) -> GuardrailResult:
    """A pass carries the answer as bare JSON."""
    try:
        value = json_in(text)
    except ValueError as error:
        # An enum or a literal is often given without its quotes.
        value = text.strip()
        if problems(value):
            return GuardrailResult(passed=False, message=str(error))
    found = problems(value)
    return GuardrailResult(passed=not found, message=found, fixed_output=None if found else json.dumps(value))
