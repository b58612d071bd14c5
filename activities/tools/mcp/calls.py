"""Take one call of a tool to its result, or to the point where it needs a person.

A server that replies `input_required` has not finished the call. It is continued by a request with the
same arguments, the answers and the server's `requestState`, which may be a secret and is never recorded.
"""

import asyncio
import json
from typing import Any, cast

from mcp import Client, MCPError, types
from pydantic import BaseModel

from perdure.activities import backoff
from perdure.activities.questions import Dialogue, InputRequired
from perdure.activities.tools.function import ToolError
from perdure.activities.tools.mcp import tasks
from perdure.activities.tools.mcp.callers import Caller
from perdure.activities.tools.mcp.elicitation import question_for, response_for
from perdure.activities.tools.mcp.listing import all_tools
from perdure.activities.tools.mcp.mending import send, tool_result
from perdure.activities.tools.mcp.transports import Session
from perdure.core.base import Json, JsonObject
from perdure.core.questions import MAX_ROUNDS

_MAX_QUESTIONS = 20
"""In one reply."""


class Progress(BaseModel):
    """How far a call has come. It is the `state` of its `InputRequired`."""

    requests: JsonObject = {}
    """The server's open requests for input, by its own keys."""
    request_state: str | None = None
    task_id: str = ""
    answered: list[str] = []
    """The keys of a task's requests that have their responses. A poll may still show them."""
    was_refused: bool = False
    """The server turned the call away until a person has been to some pages, as it may in 2025-11-25."""


class ToolCall:
    """One call, on the worker that has it for now. Without a `dialogue` there is nobody to ask."""

    def __init__(
        self, owner: str, name: str, args: JsonObject, key: str, dialogue: Dialogue | None, *, as_task: bool
    ) -> None:
        self._owner, self._name, self._args, self._key = owner, name, args, key
        self._asker = f"The tool {name[:200]!r} of {owner}"
        self._dialogue, self._as_task = dialogue, as_task
        self._live_questions = 0
        self.progress = Progress(**json.loads(dialogue.state)) if dialogue and dialogue.state else Progress()

    @property
    def secrets(self) -> frozenset[str]:
        """What to mask in the call's errors."""
        return frozenset((self.progress.request_state or "", self.progress.task_id))

    async def run(self, session: Session, timer: asyncio.Timeout) -> types.CallToolResult | InputRequired:
        """Begin the call, or continue it with the answers."""
        answers = self._dialogue.answers if self._dialogue else ()
        asked = self.progress.requests
        responses = {
            key: response_for(asked[key], answer) for key, answer in zip(asked, answers, strict=True)
        }
        if self.progress.was_refused:
            if any(answer.action != "accept" for answer in answers):
                raise ToolError(f"{self._asker} did not run: it needs a person to open a page, and none did.")
            responses = {}
        async with session.callers.serving(caller := Caller(self._name, self._ask_now, timer)):
            try:
                return await self._rounds(session.client, caller, responses)
            except MCPError as error:
                match error.code, error.data:
                    case types.URL_ELICITATION_REQUIRED, {"elicitations": [_, *_] as pages}:
                        requests = {str(n): _link_request(page) for n, page in enumerate(pages)}
                        return self._stop_for(Progress(requests=requests, was_refused=True))
                    case types.INVALID_PARAMS, _ if responses and self.progress.requests is asked:
                        return await self._start_again(session.client, caller, responses, error)
                raise

    async def _rounds(
        self, client: Client, caller: Caller, responses: JsonObject
    ) -> types.CallToolResult | InputRequired:
        pauses = backoff.delays(0.05, 2)
        while True:
            reply = await self._next_reply(client, caller, responses)
            match reply.get("resultType"), reply.get("inputRequests") or {}, reply.get("requestState"):
                case None | "complete", _, _:
                    return tool_result(reply)
                case "input_required", dict(requests), str() | None as state if requests or state is not None:
                    news = {"requests": requests, "request_state": state, "was_refused": False}
                    self.progress = self.progress.model_copy(update=news)
                case kind, _, _:
                    raise ConnectionError(f"its reply of type {str(kind)[:50]!r} could not be read")
            if self.progress.requests:
                return self._stop_for(self.progress)
            responses = {}
            await asyncio.sleep(next(pauses))  # It asks nothing, and only wants to be called again.

    async def _next_reply(self, client: Client, caller: Caller, responses: JsonObject) -> JsonObject:
        if self.progress.task_id:
            await tasks.request(client, "tasks/update", self.progress.task_id, inputResponses=responses)
            self.progress.answered.extend(responses)
        else:
            try:
                reply = await self._send(client, responses)
            except MCPError as error:
                if error.code != types.HEADER_MISMATCH:
                    raise
                # The package learns from a listing which arguments also go in headers. Nothing ran.
                await all_tools(client, self._owner)
                reply = await self._send(client, responses)
            match reply:
                case {"task": {"taskId": str(task_id)}} if self._as_task:
                    caller.task_id = task_id
                    return await tasks.awaited(client, task_id)
                case {"resultType": "task", "taskId": str(task_id)}:
                    self.progress = Progress(task_id=task_id)
                case _:
                    return reply
        return await tasks.polled(client, self.progress.task_id, self.progress.answered)

    async def _send(self, client: Client, responses: JsonObject) -> JsonObject:
        params = types.CallToolRequestParams(
            name=self._name,
            arguments=self._args,
            input_responses=responses or None,
            request_state=self.progress.request_state,
            task=types.TaskMetadata() if self._as_task else None,
            _meta=cast(Any, {"perdure/idempotencyKey": self._key}),
        )
        return await send(client, types.CallToolRequest(params=params))

    async def _start_again(
        self, client: Client, caller: Caller, responses: JsonObject, error: MCPError
    ) -> types.CallToolResult | InputRequired:
        """The server refuses to go on, as when its state has expired. Begin anew if the call may repeat."""
        if not self._dialogue or self._dialogue.call.function.effect == "once":
            raise ToolError(
                f"{self._asker} did not finish. It refused the answer: {str(error).rstrip('.')}. "
                "It may have waited too long or restarted. A new call would ask again."
            )
        asked, self.progress = self.progress.requests, Progress()
        outcome = await self._rounds(client, caller, {})
        is_answered = isinstance(outcome, InputRequired) and self.progress.requests == asked
        return await self._rounds(client, caller, responses) if is_answered else outcome

    def _stop_for(self, progress: Progress) -> InputRequired:
        if len(progress.requests) > _MAX_QUESTIONS:
            raise ToolError(f"{self._asker} did not finish: it has over {_MAX_QUESTIONS} questions at once.")
        questions = tuple(question_for(request, self._asker) for request in progress.requests.values())
        return InputRequired(questions, json.dumps(progress.model_dump()).encode())

    async def _ask_now(self, request: JsonObject) -> JsonObject:
        """Answer a request of a server that keeps the call open meanwhile."""
        self._live_questions += 1
        if not self._dialogue or self._live_questions > MAX_ROUNDS:
            raise ToolError(f"{self._asker} may ask no more. The limit is {MAX_ROUNDS} questions a call.")
        return response_for(request, await self._dialogue.ask(question_for(request, self._asker)))


def _link_request(page: Json) -> JsonObject:
    return {"method": "elicitation/create", "params": page}
