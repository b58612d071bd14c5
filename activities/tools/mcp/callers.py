"""Bring an `elicitation/create` request to the call that caused it.

Before protocol 2026-07-28, a server asks while its call stays open. Runs share a session, so a question
must never reach another call's run. Over HTTP it usually arrives on its call's own stream. Over stdio
nothing says whose it is, and the call is found by elimination. A tool that has asked in that way then has
one call at work at a time, while any number may wait for a person. Elimination errs if a call asks twice
at once, or after it was abandoned, so it is not used where that call could be another tenant's.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar, copy_context

from cachetools import TTLCache
from mcp import types
from mcp.client.session import ClientRequestContext

from perdure.activities.tools.function import ToolError, current_context
from perdure.activities.tools.time_limit import current_limit
from perdure.core.base import JsonObject

_RELATED_TASK = "io.modelcontextprotocol/related-task"
_ABANDONED_SECONDS = 600
_UNPLACED = "The client cannot tell which of its calls this request belongs to. Call the tool again."


class Caller:
    """One call that is open on a session. `ask` turns a request into its response."""

    def __init__(self, tool: str, ask: Callable[[JsonObject], Awaitable[JsonObject]], timer: asyncio.Timeout):
        self.tool, self.task_id = tool, ""
        self.tenant = context.tenant if (context := current_context.get(None)) else ""
        self.is_abandoned = False
        """It ended with no reply, so the server may still be at work on it."""
        self.asking = asyncio.Lock()
        self._ask, self._timer, self._context = ask, timer, copy_context()

    async def ask(self, request: JsonObject) -> JsonObject:
        """Ask in the call's own context, which a request from the session's reader does not have."""
        asking = self._context.run(asyncio.ensure_future, self._ask(request))
        try:
            # Awaited directly, its own `CancelledError` would escape the package's scope and end the session.
            await asyncio.wait([asking])
        finally:
            asking.cancel()
        return asking.result()

    @contextmanager
    def untimed(self, is_open: Callable[[], bool]) -> Iterator[None]:
        """Stop the call's clock. From then on it is its only one, since the engine's cannot be resumed."""
        if limit := self._context.get(current_limit):
            limit.close()
        now = asyncio.get_running_loop().time
        left = (self._timer.when() or 0) - now()
        self._timer.reschedule(None)
        try:
            yield
        finally:
            if is_open():
                self._timer.reschedule(now() + left)


_current: ContextVar[Caller | None] = ContextVar("perdure_mcp_caller", default=None)
"""The package reads each HTTP response in the context of its request."""


class Callers:
    """The calls that are open on one session."""

    def __init__(self) -> None:
        self._open: set[Caller] = set()
        self._working: set[Caller] = set()
        """Those that wait for the server, and not for a person or for their turn."""
        self._asking_tools: set[str] = set()
        self._abandoned: TTLCache[str, bool] = TTLCache(1_000, _ABANDONED_SECONDS)
        """The tenants of calls that the server may still be at work on."""
        self._unplaced = 0
        self._changed = asyncio.Event()

    @asynccontextmanager
    async def serving(self, caller: Caller) -> AsyncIterator[None]:
        """Take the server's requests for a call while it is open."""
        if not self._has_turn(caller):
            with caller.untimed(lambda: True):
                await self._until(lambda: self._has_turn(caller))
        self._open.add(caller)
        self._working.add(caller)
        token = _current.set(caller)
        try:
            yield
        except asyncio.CancelledError:
            caller.is_abandoned = self._abandoned[caller.tenant] = True
            raise
        finally:
            _current.reset(token)
            self._open.discard(caller)
            self._rest(caller)

    async def elicit(
        self, context: ClientRequestContext, params: types.ElicitRequestParams
    ) -> types.ElicitResult | types.ErrorData:
        """The package's callback for `elicitation/create`."""
        given = params.model_dump(by_alias=True, mode="json", exclude_none=True)
        task_id = given.get("_meta", {}).get(_RELATED_TASK, {}).get("taskId")
        of_task = next((each for each in self._open if each.task_id == task_id), None)
        caller = _current.get() or of_task or await self._by_elimination()
        if not caller:
            return types.ErrorData(code=types.INVALID_REQUEST, message=_UNPLACED)
        async with caller.asking:
            if caller not in self._open:
                return types.ElicitResult(action="cancel")
            with caller.untimed(lambda: caller in self._open):
                self._rest(caller)
                try:
                    response = await caller.ask({"method": "elicitation/create", "params": given})
                    await self._until(lambda: self._has_turn(caller))
                except ToolError as error:
                    return types.ErrorData(code=types.INVALID_PARAMS, message=str(error))
                finally:
                    self._working |= {caller} & self._open
        return types.ElicitResult.model_validate(response)

    async def _by_elimination(self) -> Caller | None:
        """The one call that is left when the others have ended, since the asker cannot end unanswered."""
        suspects = set(self._working or self._open)
        among = self._working if self._working else self._open

        def is_settled() -> bool:
            return len(suspects & among) <= self._unplaced or any(each.is_abandoned for each in suspects)

        self._unplaced += 1
        try:
            await self._until(is_settled)
        finally:
            self._unplaced -= 1
        left = suspects & among
        self._asking_tools.update(each.tool for each in left)
        tenants = {*self._abandoned, *(each.tenant for each in suspects & self._open)}
        tenants.update(each.tenant for each in self._open if each.asking.locked())
        is_sure = len(left) == len(tenants) == 1 and not any(each.is_abandoned for each in suspects)
        return left.pop() if is_sure else None

    def _has_turn(self, caller: Caller) -> bool:
        asking = self._asking_tools
        return caller.tool not in asking or not any(each.tool in asking for each in self._working)

    def _rest(self, caller: Caller) -> None:
        self._working.discard(caller)
        self._changed.set()
        self._changed = asyncio.Event()

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self._changed.wait()
