"""Checks on an agent's input, its answer or its tool calls: by function, by pattern or by model."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, TypedDict, Unpack, overload

from perdure.activities.tools.python.checks import GuardrailFunction
from perdure.activities.tools.python.fingerprints import innermost
from perdure.core.definitions import FunctionDef, GuardrailDef
from perdure.core.errors import DefinitionError, refuse_unknown
from perdure.core.model import Model
from perdure.core.problems import checking

_INLINE_FLAGS = {re.IGNORECASE: "i", re.MULTILINE: "m", re.DOTALL: "s", re.VERBOSE: "x", re.ASCII: "a"}


class GuardrailOptions(TypedDict, total=False):
    """The options that every guardrail takes. `Guardrail` describes them."""

    name: str
    position: Literal["input", "output", "tool"]
    on_fail: Literal["retry", "raise", "fix", "human"]
    max_retries: int


class Guardrail:
    """A check on input, output or tool calls, by a function that returns a bool or a `GuardrailResult`.

    The function is given the text, or a tool call's arguments. It may also take a `tool_name` parameter.

    Args:
        position: `input`, `output` (the default) or `tool`. On a tool, it always checks that tool's calls.
        on_fail: `raise` (the default) ends the run, `retry` tells the model up to `max_retries` times,
            `fix` uses the check's `fixed_output`, and `human` waits for an approval.
    """

    function: GuardrailFunction | None = None
    model: str | Model | None = None

    def __init__(self, function: Callable[..., Any], **options: Unpack[GuardrailOptions]) -> None:
        if not callable(function):
            raise DefinitionError(
                f"A guardrail is a function, a RegexGuardrail or a ModelGuardrail, not {function!r}."
            )
        self._define(innermost(function).__name__.strip("<>"), options)
        self.function = GuardrailFunction(function, self.definition.name, extras=("tool_name",))

    def _define(self, name: str, options: GuardrailOptions, **fields: Any) -> None:
        name = options.get("name") or name
        refuse_unknown(options, GuardrailOptions.__annotations__, f"Guardrail {name!r}")
        with checking(f"Guardrail {name!r}"):
            self.definition = GuardrailDef(**{**options, **fields, "name": name})


class RegexGuardrail(Guardrail):
    """A guardrail that fails text which matches a pattern or, with `mode="allow"`, which matches none.

    With `on_fail="fix"`, blocked matches are replaced by `[removed]`.
    """

    def __init__(
        self,
        patterns: str | re.Pattern[str] | Sequence[str | re.Pattern[str]],
        *,
        mode: Literal["block", "allow"] = "block",
        message: str = "",
        **options: Unpack[GuardrailOptions],
    ) -> None:
        import regex

        if isinstance(patterns, str | bytes) or not isinstance(patterns, Iterable):
            patterns = [patterns]
        texts = [_source(pattern) for pattern in patterns]
        if not texts or not all(texts) or mode not in ("block", "allow"):
            raise DefinitionError(
                'A RegexGuardrail needs `patterns`, none empty, and a `mode` of "block" or "allow".'
            )
        for text in texts:
            try:
                regex.compile(text)
            except (regex.error, TypeError) as error:
                raise DefinitionError(f"The guardrail pattern {text!r} is not valid: {error}.") from None
        config = {"patterns": texts, "mode": mode, "message": message}
        function = FunctionDef(name="regex", kind="builtin", effect="read", config=config)
        self._define("regex_guardrail", options, function=function)


class ModelGuardrail(Guardrail):
    """A guardrail in which a model judges the text against a `policy`. Only a clear pass counts."""

    def __init__(
        self,
        model: str | Model,
        policy: str,
        *,
        max_tokens: int | None = None,
        **options: Unpack[GuardrailOptions],
    ) -> None:
        if not model or not isinstance(policy, str) or not policy.strip():
            raise DefinitionError("A ModelGuardrail needs a `model`, and a `policy` that says what may pass.")
        self.model = model
        self._define("llm_guardrail", options, policy=policy, max_tokens=max_tokens)


@overload
def guardrail(function: Callable[..., Any], /, **options: Unpack[GuardrailOptions]) -> Guardrail: ...
@overload
def guardrail(**options: Unpack[GuardrailOptions]) -> Callable[[Callable[..., Any]], Guardrail]: ...
def guardrail(function: Any = None, /, **options: Unpack[GuardrailOptions]) -> Any:
    """Turn a function into a `Guardrail`. Use it as `@guardrail`, or with options as `@guardrail(...)`."""
    return Guardrail(function, **options) if function else lambda target: Guardrail(target, **options)


def _source(pattern: str | re.Pattern[str]) -> str:
    if not isinstance(pattern, re.Pattern):
        return pattern
    flags = "".join(letter for flag, letter in _INLINE_FLAGS.items() if pattern.flags & flag)
    return f"(?{flags}){pattern.pattern}" if flags else pattern.pattern
