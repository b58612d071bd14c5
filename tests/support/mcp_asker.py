"""A real MCP server whose tool `ask` puts the questions that it is given, and returns the answers.

Run as a script, it serves stdio in the protocol that has sessions.
"""

import asyncio
import json
import os

from mcp import MCPError, types

from perdure.testing import calls
from support.durable import results_in
from support.mcp_desk import HttpDesk, serve_stdio, text

STATE = "st4te-7c1e90ab52f6d83e"


def form(message="Which seat?", required=None, **fields):
    schema = {
        "type": "object",
        "properties": fields,
        "required": list(fields if required is None else required),
    }
    return {"mode": "form", "message": message, "requestedSchema": schema}


def link(url):
    return {"mode": "url", "message": "Sign in.", "url": url, "elicitationId": "1"}


def relay(request):
    """A model that calls `ask` with the prompt's JSON as its rounds, and answers with the result."""
    results = results_in(request)
    return results[0].content if results else calls("ask", rounds=json.loads(request.messages[0].content))


class Asker(HttpDesk):
    """`calls` has an entry for each call that began, and `finished` for each that came to its end."""

    def __init__(self, **options):
        super().__init__(**options)
        self.finished, self.patience, self.forgets = [], None, 0

    async def list_tools(self, context, params):
        return types.ListToolsResult(tools=[types.Tool(name="ask", input_schema={"type": "object"})])

    async def call_tool(self, context, params):
        rounds, answers = params.arguments["rounds"], []
        if params.request_state is None:
            self.calls.append(params.arguments)
        elif self.forgets:
            self.forgets -= 1
            raise MCPError(code=types.INVALID_PARAMS, message=f"Expired: {params.request_state}")
        else:
            answers = json.loads(params.request_state.removeprefix(STATE))
            answers += [each.model_dump(exclude_none=True) for each in params.input_responses.values()]
        if self.sessions:
            try:
                async with asyncio.timeout(self.patience):
                    answers = [await self._elicit(context, question) for question in rounds]
            except TimeoutError:
                return text("Nobody answered.")
        elif len(answers) < len(rounds):
            asked = rounds[len(answers)]
            asked = {"method": "elicitation/create", "params": asked}
            return types.InputRequiredResult(
                input_requests={f"q{len(answers)}": asked}, request_state=STATE + json.dumps(answers)
            )
        self.finished.append(params.arguments)
        return text(json.dumps(answers))

    async def _elicit(self, context, asked):
        await asyncio.sleep(asked.get("after", 0))
        if asked["mode"] == "url":
            answer = await context.session.elicit_url(asked["message"], asked["url"], "1", context.request_id)
        else:
            schema = asked["requestedSchema"]
            answer = await context.session.elicit_form(asked["message"], schema, context.request_id)
        return answer.model_dump(exclude_none=True)


if __name__ == "__main__":
    # The first request decides a connection's protocol, so refuse the client's try at the newest.
    first = b""
    while not first.endswith(b"\n"):
        first += os.read(0, 1)
    refusal = {"code": types.METHOD_NOT_FOUND, "message": "Method not found"}
    print(json.dumps({"jsonrpc": "2.0", "id": json.loads(first)["id"], "error": refusal}), flush=True)
    asyncio.run(serve_stdio(Asker(sessions=True).server()))
