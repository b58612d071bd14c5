"""Rebuild a run's transcript on the worker from the few messages that each activity is sent.

The cache only saves a query. History stays the source of truth, and a miss pages from the workflow.
"""

import asyncio
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

from cachetools import LRUCache
from temporalio import activity
from temporalio.service import RPCError, RPCStatusCode

from perdure.activities.storage.transcripts import TranscriptStore, sized_cache
from perdure.core import context_window, limits, names
from perdure.core.activity_io import MessagePage, ModelCall, TranscriptDelta
from perdure.core.attachments import Attached, with_inline
from perdure.core.messages import Message, Summary
from perdure.core.model import RequestConfig
from perdure.core.runs import Value
from perdure.core.turns import READ_RESULT

T = TypeVar("T")

_INLINE_QUOTE_BYTES = 200
_QUERY_SECONDS = (3, 4, 30)
"""The first tries are short, since a worker that has stalled may be the one that is given the query."""


class NotReplayed(Exception):
    """The query was answered by a worker that is behind. A later attempt will do."""


@dataclass
class CachedTranscript:
    """What this worker has of one Temporal run."""

    recorded: list[Message] = field(default_factory=list)
    """The run's own messages, as history has them."""
    frame: RequestConfig | None = None
    first: int | None = None
    """The index in the whole transcript at which `readable` begins."""
    readable: list[Message] = field(default_factory=list)
    """Messages as the model reads them."""
    call_ids: set[str] = field(default_factory=set)
    paging_frame: RequestConfig | None = None
    """`frame` plus the `read_result` tool, used once a result has been shortened."""
    has_previews: bool = False
    summary: tuple[Summary, Summary] | None = None
    """The latest summary as history has it, and with its quotes loaded."""
    size: int = 0
    busy: asyncio.Lock = field(default_factory=asyncio.Lock)


class TranscriptCache:
    """A worker's LRU cache of transcripts, by Temporal run id. Use it only inside an activity."""

    def __init__(self, transcripts: TranscriptStore) -> None:
        self._transcripts = transcripts
        self._runs: LRUCache[str, CachedTranscript] = sized_cache(500, 48 << 20, lambda cached: cached.size)

    async def recorded(self, view: TranscriptDelta) -> list[Message]:
        """The messages after `view.base`."""
        cached = self._known()
        async with cached.busy:
            await self._catch_up(cached, view)
        return cached.recorded[: view.known + len(view.new)]

    async def readable(
        self, call: ModelCall, *, own: bool = True
    ) -> tuple[RequestConfig, list[Message], CachedTranscript]:
        """The request config, the messages after any summary as the model reads them, and the cache entry.

        With `own=False` the call carries its whole transcript, and the cache is bypassed.
        """
        cached, view, scope = self._known() if own else CachedTranscript(), call.view, _scope(call)
        async with cached.busy:
            await self._catch_up(cached, view)
            cached.frame = (
                cached.frame or call.frame or await _query(names.REQUEST_CONFIG_QUERY, RequestConfig)
            )
            start, base = view.summary.upto if view.summary else 0, view.base.length if view.base else 0
            if cached.first is None or cached.first > start:
                cached.readable, cached.first = [], start
            if cached.first + len(cached.readable) < base:
                await self._read(
                    cached,
                    await self._transcripts.stored(view.base, cached.first + len(cached.readable)),
                    scope,
                )
            await self._read(cached, cached.recorded[cached.first + len(cached.readable) - base :], scope)
        if own:
            self._runs[activity.info().workflow_run_id or ""] = cached  # Its size has changed.
        if cached.has_previews:
            cached.paging_frame = cached.paging_frame or cached.frame.replace(
                tools=(*cached.frame.tools, READ_RESULT.spec)
            )
        end = base + view.known + len(view.new)
        return (
            cached.paging_frame or cached.frame,
            cached.readable[start - cached.first : end - cached.first],
            cached,
        )

    async def summary(self, call: ModelCall, cached: CachedTranscript) -> Summary | None:
        """The call's summary, with the whole of each message that it quotes."""
        if not (summary := call.view.summary):
            return None
        if not cached.summary or cached.summary[0] != summary:
            whole = self._transcripts.whole_message
            quotes = [quote.replace(message=await whole(quote.message)) for quote in summary.quotes]
            cached.summary = (summary, summary.replace(quotes=tuple(quotes)))
            cached.size += sum(_weight(quote.message) for quote in quotes)
        return cached.summary[1]

    async def by_reference(self, call: ModelCall, message: Message) -> Message:
        """A quoted message as a summary holds it. A summary goes with every turn, so it must be small."""
        if context_window.size_of(message) <= _INLINE_QUOTE_BYTES:
            return message
        value = Value(text=message.content, attachments=message.attachments)
        return Message(role="user", stored=(await self._transcripts.store_value(_scope(call), value)).stored)

    def _known(self) -> CachedTranscript:
        return self._runs.setdefault(activity.info().workflow_run_id or "", CachedTranscript())

    async def _catch_up(self, cached: CachedTranscript, view: TranscriptDelta) -> None:
        while len(cached.recorded) < view.known:
            page = await _query(names.MESSAGES_QUERY, MessagePage, len(cached.recorded), view.known)
            if not page.messages:
                raise NotReplayed("the workflow has not yet replayed as far as this activity")
            _record(cached, page.messages)
        _record(cached, view.new[len(cached.recorded) - view.known :])

    async def _read(self, cached: CachedTranscript, messages: list[Message], scope: str) -> None:
        for message in messages:
            cached.call_ids.update(call.id for call in message.calls)
            stored, message = message.stored, await self._transcripts.whole_message(message)
            if message.role in ("user", "tool"):
                files = Attached(message.attachments)
                if (content := with_inline(message.content, files.mention)) is not message.content:
                    message = message.replace(content=content, attachments=tuple(files))
            if message.role == "tool" and message.attachments:
                content, others = context_window.with_text_files(message.content, message.attachments)
                message = message.replace(content=content, attachments=others)
            if (message.role == "tool" or message.child) and len(message.content) > limits.MODEL_RESULT_CHARS:
                # A sub-agent's answer comes whole, so it is stored here for the model to page through.
                stored = (
                    stored or (await self._transcripts.store_value(scope, Value(text=message.content))).stored
                )
                assert stored
                cached.has_previews = True
                message = message.replace(content=context_window.preview(message.content, stored))
            cached.size += _weight(message)
            cached.readable.append(message)


def _scope(call: ModelCall) -> str:
    return call.scope or names.root_of(activity.info().workflow_id or "")


def _record(cached: CachedTranscript, messages: tuple[Message, ...]) -> None:
    cached.recorded += messages
    cached.size += sum(map(_weight, messages))


def _weight(message: Message) -> int:
    return 300 + (
        context_window.size_of(message) if message.calls or message.attachments else len(message.content)
    )


async def _query(name: str, result: type[T], *args: Any) -> T:
    info = activity.info()
    handle = activity.client().get_workflow_handle(info.workflow_id or "", run_id=info.workflow_run_id)
    for seconds in _QUERY_SECONDS:
        try:
            answer: T = await handle.query(
                name, args=args, result_type=result, rpc_timeout=timedelta(seconds=seconds)
            )
            break
        except RPCError as error:
            if seconds == _QUERY_SECONDS[-1] or error.status not in (
                RPCStatusCode.DEADLINE_EXCEEDED,
                RPCStatusCode.CANCELLED,
            ):
                raise
    return answer
