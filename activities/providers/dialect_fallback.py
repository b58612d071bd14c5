"""Work out from a server's error which other dialect it would accept.

Only the encoding changes. What the user asked for, such as a temperature or a reasoning effort,
is never dropped to get a request through.
"""

import re
from dataclasses import replace

from perdure.activities.providers.apis.output_format import output_format
from perdure.core.model import ModelFailure, RequestConfig
from perdure.core.providers import Dialect

_ORDER = re.compile(
    r"must alternate|should alternate|system message must be|(unexpected|expected last) role"
    r"|successive user or assistant|system role not supported"
)
_SCHEMA = re.compile(r"response.format|text\.format|json.schema|structured.output|guided|grammar")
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
    if failure.kind != "bad_request":
        return None
    if dialect.api == "chat":
        if may_switch and re.search(r"v1/responses|responses api", words):
            return replace(dialect, api="responses")
        if dialect.effort == "thinking_budget" and config.reasoning_effort and "adaptive" in words:
            return replace(dialect, effort="thinking_adaptive")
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


def lasting(used: Dialect, before: Dialect, refusals: list[ModelFailure]) -> Dialect:
    """The dialect to remember for later calls: `used`, less changes that only this request needed."""
    words = " ".join(map(str, refusals)).lower()
    if re.search(r"invalid.schema|invalid.json.schema|grammar", words) or not _UNKNOWN.search(words):
        used = replace(used, schema=before.schema)
    if re.search(r"invalid.encrypted|verified|decrypt", words):
        used = replace(used, encrypted_reasoning=before.encrypted_reasoning)
    return used
