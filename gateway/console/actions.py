"""The part of the console's API that acts: start, decide, steer, cancel and fork."""

import json
import math
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from typing import Any, Literal

from fastapi import APIRouter, Request
from pydantic import BaseModel, ConfigDict, Field, StrictBool

from perdure.core import names
from perdure.core.base import Json, JsonObject
from perdure.core.errors import DefinitionError
from perdure.sdk.runtime import AsyncAgentRuntime


class _Form(BaseModel):
    model_config = ConfigDict(extra="forbid")


class _Start(_Form):
    agent: str
    prompt: str
    is_json: bool = False
    session_id: str = ""
    context: str = ""
    cost_usd: float | None = None
    idempotency_key: str = ""


class _Decision(_Form):
    id: str
    approved: StrictBool
    by: str = Field(default="", max_length=100)
    reason: str = ""
    args: str | None = None
    """JSON text, as the person typed it."""
    answer: str | None = None


class _Control(_Form):
    action: Literal["send", "pause", "resume", "stop", "cancel"]
    text: str = ""


class _Fork(_Form):
    turn: int | None = None
    prompt: str | None = None
    model: str | None = None
    instructions: str | None = None
    max_turns: int | None = None
    idempotency_key: str = ""


def add_routes(routes: APIRouter, runtime: AsyncAgentRuntime) -> None:
    @routes.post("/console/api/runs")
    async def start(form: _Start) -> JsonObject:
        handle = await runtime.start(
            form.agent,
            read_json(form.prompt, "The request") if form.is_json else form.prompt,
            stream=True,
            session_id=form.session_id.strip(),
            context=_read_object(form.context, "The context") if form.context.strip() else None,
            budget=None if form.cost_usd is None else {"cost_usd": form.cost_usd},
            idempotency_key=form.idempotency_key,
        )
        return {"id": handle.workflow_id}

    @routes.post("/console/api/decisions")
    async def decide(form: _Decision, request: Request) -> JsonObject:
        handle = runtime.handle(names.run_of(form.id))
        # The name is only what the person typed, so the record also says where it came from.
        source = ", ".join(filter(None, ("console", request.state.caller)))
        by = f"{form.by.strip()} ({source})" if form.by.strip() else source
        if not form.approved:
            await handle.reject(form.reason, form.id, by=by)
        elif form.answer is not None:
            await handle.answer(form.answer, form.id, by=by)
        else:
            args = None if form.args is None else _read_object(form.args, "The arguments")
            await handle.approve(form.id, args=args, reason=form.reason, by=by)
        return {}

    @routes.post("/console/api/runs/{run_id}/control")
    async def control(run_id: str, form: _Control) -> JsonObject:
        handle = runtime.handle(run_id)
        match form.action:
            case "send":
                await handle.send(form.text)
            case "cancel":
                await handle.cancel(form.text)
            case _:
                await {"pause": handle.pause, "resume": handle.resume, "stop": handle.stop}[form.action]()
        return {}

    @routes.post("/console/api/runs/{run_id}/fork")
    async def fork(run_id: str, form: _Fork) -> JsonObject:
        handle = await runtime.fork(run_id, stream=True, **form.model_dump())
        return {"id": handle.workflow_id}


def read_json(text: str, what: str) -> Json:
    """Parse what a person typed, refusing anything that would not reach a tool exactly as it reads."""
    try:
        return json.loads(text, object_pairs_hook=_unique, parse_float=_exact, parse_constant=_exact)
    except json.JSONDecodeError as error:
        problem = f"{error.msg} at line {error.lineno}, column {error.colno}"
    except RecursionError:
        problem = "it is nested too deeply"
    except ValueError as error:
        problem = str(error)
    raise DefinitionError(f"{what} cannot be read as JSON: {problem}.")


def _read_object(text: str, what: str) -> JsonObject:
    if not isinstance(value := read_json(text, what), dict):
        raise DefinitionError(f'{what} must be a JSON object, such as {{"name": "value"}}.')
    return value


def _unique(pairs: list[tuple[str, Any]]) -> JsonObject:
    found: JsonObject = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key[:100]!r} appears twice")
        found[key] = value
    return found


def _exact(text: str) -> float:
    number = float(text)
    with suppress(InvalidOperation):  # An exponent too large even for a decimal.
        if math.isfinite(number) and Decimal(repr(number)) == Decimal(text):
            return number
    raise ValueError(f"the number {text[:50]} would become {number}; shorten it, or put it in quotes")
