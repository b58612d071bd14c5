"""Work out from a server's error which other dialect it would accept.

Only the encoding changes. What the user asked for, such as a temperature or a reasoning effort,
is never dropped to get a request through.
"""

import re
from dataclasses import replace

from perdure.activities.providers.apis.output_format import output_format
from perdure.activities.providers.http_errors import Rejection
from perdure.activities.providers.sse import OtherProtocol
from perdure.core.model import ModelFailure, RequestConfig
from perdure.core.providers import Dialect

_ORDER = re.compile(
    r"must alternate|should alternate|system message must be|(unexpected|expected last) role"
    r"|successive user or assistant|system role not supported"
)
_SCHEMA = re.compile(
    r"response.format|text\.format|output.(format|config)|json.schema|structured.output|guided|grammar"
    r"|schema (is too|contains too many)|schemas? contains?|(circular|recursive) (reference|schema)"
)
_THOUGHTS = re.compile(
    r"signature|(redacted_)?thinking`? (block|or)|cannot contain .?thinking|invalid .?data"
)
_LARGEST_CAP = re.compile(r"(?:max_tokens: \d+ > |model limit of |max_tokens.{0,40}(?:1\.\.|\[1, ?))(\d+)")
_NO_ROOM = re.compile(r"context limit: (\d{1,9}) \+ \d+ > (\d{1,9})")
_SMALLEST_CAP = 8_192
_UNKNOWN = re.compile(r"support|unknown|unrecogni[sz]ed|unexpected|not permitted|not allowed|extra.forbidden")


def reworded(
    dialect: Dialect, config: RequestConfig, failure: ModelFailure, *, may_switch: bool
) -> Dialect | None:
    """The dialect to retry with after this error, or None if no change of dialect would help.

    `may_switch` allows a change from Chat Completions to the Responses API.
    """
    words = str(failure).lower()
    # llama.cpp reports a chat template's error as a server error.
    if failure.kind in ("bad_request", "unavailable") and dialect.order != "strict" and _ORDER.search(words):
        return replace(dialect, order="strict", prefills=True)
    sizes = config.max_tokens is None and dialect.api == "messages" and _NO_ROOM.search(words)
    if sizes and (room := int(sizes[2]) - int(sizes[1])) >= _SMALLEST_CAP:
        return replace(dialect, default_cap=room)
    if failure.kind != "bad_request":
        return None
    if dialect.caches and re.search(r"cache.control|prompt caching", words) and _UNKNOWN.search(words):
        return replace(dialect, caches=False)
    if config.reasoning_effort and (other := _other_thinking(dialect, config.reasoning_effort, words)):
        return other
    if dialect.api == "messages":
        if dialect.encrypted_reasoning and _THOUGHTS.search(words):
            return replace(dialect, encrypted_reasoning=False)
        if config.max_tokens is None and (largest := _LARGEST_CAP.search(words)):
            return replace(dialect, default_cap=int(largest[1]))
    elif dialect.api == "chat":
        if may_switch and re.search(r"v1/responses|responses api", words):
            return replace(dialect, api="responses")
        if dialect.stream_options and re.search(r"stream.options|include.usage", words):
            return replace(dialect, stream_options=False)
        if config.max_tokens is not None and dialect.cap in words and _UNKNOWN.search(words):
            is_old = dialect.cap == "max_tokens"
            return replace(dialect, cap="max_completion_tokens" if is_old else "max_tokens")
        if (name := next((name for name in dialect.keeps if name in words), None)) and _UNKNOWN.search(words):
            return replace(dialect, keeps=tuple(kept for kept in dialect.keeps if kept != name))
    elif dialect.encrypted_reasoning and re.search(r"encrypted.content", words):
        return replace(dialect, encrypted_reasoning=False)
    if _SCHEMA.search(words) and output_format(config, dialect):
        return replace(dialect, schema="never")
    return None


def _other_thinking(dialect: Dialect, effort: str, words: str) -> Dialect | None:
    """Claude's models differ in how they are told to think, and not to."""
    if dialect.effort not in ("thinking_budget", "thinking_adaptive"):
        return None
    if effort == "none":
        if not dialect.no_thinking or dialect.no_thinking not in words:
            return None
        has_other_switch = dialect.no_thinking == "disabled" and "between_tools" in words
        return replace(dialect, no_thinking="between_tools" if has_other_switch else "")
    if dialect.effort == "thinking_budget":
        return replace(dialect, effort="thinking_adaptive") if "adaptive" in words else None
    is_older = "adaptive" in words or "effort parameter" in words
    return replace(dialect, effort="thinking_budget") if is_older else None


def lacks_messages(failure: ModelFailure) -> bool:
    """Whether a failure of the Messages API may mean that a proxy does not have that API.

    Proxies refuse an unknown path in many ways, but rarely in the form of that API's own errors.
    """
    if not isinstance(failure, Rejection):
        return isinstance(failure, OtherProtocol)
    if failure.is_anthropics:
        return failure.is_unknown_path
    return failure.kind in ("bad_request", "authentication") or failure.status == 500


def lacks_chat(failure: ModelFailure, earlier: ModelFailure) -> bool:
    """Whether Chat Completions was a wrong guess, so that the `earlier` failure of Messages stands."""
    if isinstance(failure, Rejection):
        return failure.is_unknown_path
    return earlier.retryable and failure.kind == "bad_request"  # Such as a PDF, which only Messages takes.


def lasting(used: Dialect, before: Dialect, refusals: list[ModelFailure]) -> Dialect:
    """The dialect to remember for later calls: `used`, less changes that only this request needed."""
    if before.api == "messages" and any(isinstance(each, Rejection) and each.retryable for each in refusals):
        return before  # That may have been a passing fault, and no reason to give up caching for good.
    words = " ".join(map(str, refusals)).lower()
    if _NO_ROOM.search(words):
        used = replace(used, default_cap=before.default_cap)
    is_this_schema = re.search(r"invalid.(json.)?schema|grammar|format\.schema|circular|recursive", words)
    if is_this_schema or not _UNKNOWN.search(words):
        used = replace(used, schema=before.schema)
    if before.api == "messages" or re.search(r"invalid.encrypted|verified|decrypt", words):
        used = replace(used, encrypted_reasoning=before.encrypted_reasoning)
    return used
