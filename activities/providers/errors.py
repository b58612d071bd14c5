"""Classify a provider's error. Its codes and message take precedence over its HTTP status."""

import json
import math
import re
import time
from collections.abc import Mapping
from datetime import UTC
from email.utils import parsedate_to_datetime

from perdure.activities.redaction import scrub_error
from perdure.core.base import Json, encodable
from perdure.core.model import FailureKind, ModelFailure


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns), re.IGNORECASE)


# A space in a pattern also matches the underscore of an error code.
# fmt: off
_NO_MONEY = _any_of(
    "insufficient (quota|balance|credits?|funds)", "credit balance", "payment required",
    "billing (hard limit|not active|error)", "(more|any|out of|available) credits", "spend(ing)? (limit|cap)",
    "specified (workspace )?api usage limits", "credits are depleted",
)
_TOO_LARGE = _any_of("request (entity )?too large")
# The first match wins.
_SIGNS: tuple[tuple[FailureKind, re.Pattern[str]], ...] = (
    ("model_mistake", _any_of(
        "tool use failed", "json validate failed", "output parse failed", "malformed function call",
        "failed to call a function", "tool call validation failed",
        "(error parsing|failed to parse) tool call",
    )),
    ("billing", _NO_MONEY),
    ("context_overflow", _TOO_LARGE),
    ("rate_limit", _any_of("rate ?limit", "too many requests", "resource exhausted", "throttl")),
    ("billing", _any_of("exceeded your current quota")),
    ("context_overflow", _any_of(
        "context (length|window|size|limit)", "(prompt|input|conversation) (is )?too (long|large)",
        "maximum prompt length", "input token count.{0,40}exceeds", "max(imum)? model len",
        "reduce the length of the messages", "too many (input )?tokens", "input tokens exceed",
    )),
    ("content_filter", _any_of(
        "content (filter|policy|management policy)", "usage polic", "prohibited content", "moderation",
        "responsibleaipolicy", "content exists risk", "was flagged",
    )),
    ("authentication", _any_of(
        "(invalid|incorrect|missing|expired) (x-)?api.?key", "api key (not valid|invalid|expired)",
        "authentication (error|fail)", "unauthori[sz]ed", "unauthenticated", "permission (denied|error)",
    )),
    ("unavailable", _any_of("overloaded", "temporarily unavailable", "loading model", "at capacity")),
)
# fmt: on
_NOT_TRANSIENT = _any_of("invalid (request|argument|prompt)", "bad ?request", "not ?found")
_QUOTED_NAME = re.compile(r"""(function|tool|model|parameter|property):? ['"`][^'"`]*['"`]""", re.IGNORECASE)
_STATUSES: dict[int, FailureKind] = {
    401: "authentication",
    402: "billing",
    403: "authentication",
    407: "authentication",
    413: "context_overflow",
    429: "rate_limit",
    **dict.fromkeys((408, 409, 424, 425, 498, 499), "unavailable"),
}
_WAIT_IN_TEXT = re.compile(
    r"(?:try again|retry) (?:in|after) ((?:[\d.]{1,20} ?(?:ms|h|m|s))+)", re.IGNORECASE
)
_UNIT_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}


def safe(text: str, limit: int = 1_000) -> str:
    """Make text from a server fit to record: one short line with no secret in it."""
    line = " ".join(encodable(scrub_error(text)).split())
    shown = "".join(character for character in line[:limit] if character.isprintable())
    return shown + "…" * (len(line) > limit)


def from_response(status: int, headers: Mapping[str, str], body: bytes) -> ModelFailure:
    """Classify an HTTP error."""
    text = body.decode(errors="replace")
    try:
        error = json.loads(text)
    except (ValueError, RecursionError):
        error = text
    return from_error(error, status=status, retry_after=_retry_after(headers))


def from_error(error: Json, *, status: int | None = None, retry_after: float | None = None) -> ModelFailure:
    """Classify an error object. It has no `status` when it came inside a 200 reply."""
    fields = _fields(error)
    codes = [fields[name] for name in ("code", "type", "status", "status_code", "param") if name in fields]
    message = " ".join(fields[name] for name in ("message", "detail", "raw") if name in fields)
    stated = status or next((int(code) for code in codes if re.fullmatch(r"[45]\d\d", code)), None)
    # Codes come first: a message may quote the request, and so say anything.
    kind = _kind(" ".join(codes), stated) or _kind(message, stated) or _fallback(stated, " ".join(codes))
    if kind == "rate_limit":
        # Waiting helps neither an account without credit nor a request above the per-minute limit.
        kind = (
            "billing"
            if _NO_MONEY.search(message)
            else "context_overflow"
            if _TOO_LARGE.search(message)
            else kind
        )
    if retry_after is None:
        retry_after = _wait_in(message)
    heading = f"HTTP {status}" if status else "The reply broke off with an error"
    labels = ", ".join(dict.fromkeys(code for code in codes if code != str(status)))
    text = heading + (f" ({labels})" if labels else "") + (f": {message}" if message else "")
    return ModelFailure(kind, safe(text), retry_after=retry_after)


def _fields(error: Json) -> dict[str, str]:
    """Flatten the many shapes of an error: wrapped, listed, bare text or a validation report."""
    found: dict[str, Json] = {}
    for _ in range(4):
        if isinstance(error, list) and error:
            error = error[0]
        if not isinstance(error, dict):
            if error:
                found["detail" if "message" in found else "message"] = error
            break
        found |= {name: value for name, value in error.items() if value}
        error = error.get("error") or error.get("metadata")
    if found.get("type") == "error":
        del found["type"]
    return {name: str(value) for name, value in found.items() if name != "error"}


def _kind(words: str, status: int | None) -> FailureKind | None:
    words = _QUOTED_NAME.sub("", words[:4_000]).replace("_", " ")
    for kind, sign in _SIGNS:
        if sign.search(words) and _fits(kind, status):
            # Gemini's rate limit reads like OpenAI's exhausted quota, but it names a time to wait.
            return "rate_limit" if kind == "billing" and _wait_in(words) else kind
    return None


def _fits(kind: FailureKind, status: int | None) -> bool:
    if status == 401:
        return kind in ("authentication", "billing")
    if status == 429:
        return kind in ("rate_limit", "billing")
    # A gateway's error page may mention anything.
    return status not in (502, 503, 504) or kind not in ("authentication", "content_filter")


def _fallback(status: int | None, codes: str) -> FailureKind:
    if status is None:
        return "bad_request" if _NOT_TRANSIENT.search(codes.replace("_", " ")) else "unavailable"
    return _STATUSES.get(status, "unavailable" if status >= 500 and status != 501 else "bad_request")


def _retry_after(headers: Mapping[str, str]) -> float | None:
    for name, scale in (("retry-after-ms", 0.001), ("retry-after", 1)):
        if (seconds := _number(headers.get(name, ""))) is not None:
            return seconds * scale
    if (until := _moment(headers.get("retry-after", ""))) is None:
        return None
    # The server's own clock, where given, so that a skewed one here cannot retry early.
    return max(0.0, until - (_moment(headers.get("date", "")) or time.time()))


def _wait_in(message: str) -> float | None:
    if not (match := _WAIT_IN_TEXT.search(message)):
        return None
    parts = re.findall(r"([\d.]+) ?(ms|h|m|s)", match[1].lower())
    return sum((_number(amount) or 0.0) * _UNIT_SECONDS[unit] for amount, unit in parts)


def _number(text: str) -> float | None:
    try:
        number = float(text)
    except ValueError:
        return None
    return number if 0 <= number < math.inf else None


def _moment(text: str) -> float | None:
    try:
        moment = parsedate_to_datetime(text)
    except (ValueError, OverflowError):
        return None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
