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
_TOO_LARGE = _any_of("request (entity |body )?too large")
_THROTTLED = _any_of(
    "rate.?limit", "too many (concurrent )?(requests|connections)", "resource exhausted", "throttl",
    r"(tokens?|requests?)( per |/)(sec|min|hour|day)", r"\b[io]?[tr]p[mdh]\b", "per.minute",
    "too many tokens.{0,30}(wait|later)", "(hourly|daily) .{0,20}(limit|quota)", "concurrency limit",
    "allocated quota", "too frequent", "限流|频率",
)
_IS_OVER = "[^.:]{0,40}(exceed|too (long|large|big)|(long|larg|great)er than|more than)"
_FULL = _any_of(
    "context.?(length|window|size|limit|overflow)", r"(exceeds|in) the context \(", r"\bn ctx\b",
    r"\b(prompt|input|conversation|context|messages)( tokens)? (is |are |was )?too (long|large|big)",
    "max(imum)? (allowed )?(prompt|input|sequence|seq|model) (len|tokens)", "range of input length",
    "reduce (the length of )?(the |your )?(messages|prompt|input(?! image))",
    "too many (total )?(input |text )?(tokens|bytes)", "tokens? limit (exceeded|reached)",
    rf"\b(prompt|input|messages?|payload|request)( total)? (length|size|token|characters){_IS_OVER}",
    rf"(total (number of )?tokens|token count|tokens in){_IS_OVER}", r"\b(prompt|input|conversation) exceeds",
    r"exceed\w* (the )?(model.?s? )?(max(imum)? )?(number of )?token",
    r"inputs\W+(tokens \+|must have less than)", "input tokens and the model supports",
    r"token count is \d+ but",
    r"(messages|input)\W+array too long", r"(\.content|\.output|\.text|input)\W+string too long",
    "(上下文|输入|prompt).{0,12}(超|过长)|超.{0,12}(上下文|最大长度)",
)
"""These name the whole prompt, so that one oversized image, id or description does not match."""
_NO_ROOM = _any_of(r"max tokens must be at least 1, got -")
"""vLLM works out the cap as what the prompt leaves."""
_CAP = _any_of(r"max(imum)? ?(completion|output|new)? ?tokens", "output tokens per")
_INPUT = _any_of(r"prompt|input(?! validation)|messages|in request|conversation")
_CAP_SIZE = _any_of(
    r"\b(\d+) (?:tokens )?(?:in|for) the (?:completion|output)", r"\b(\d+) (?:output|.?max new) tokens",
    r"\+ (\d+) >", r"max (?:\w+ )?tokens\W{1,3}(?:is too large: )?(\d+)",
)
_WINDOW_SIZE = _any_of(r"(?:context|model len|must be <=)\D{1,25}(?:\d+ \+ \d+ > )?(\d+)")
_ALLOWANCE = re.compile(r"limit:? (\d{1,12}),.{0,30}requested:? (\d{1,12})", re.IGNORECASE)
# The first match wins.
_SIGNS: tuple[tuple[FailureKind, re.Pattern[str]], ...] = (
    ("model_mistake", _any_of(
        "tool use failed", "json validate failed", "output parse failed", "malformed function call",
        "failed to call a function", "tool call validation failed",
        "(error parsing|failed to parse) tool call",
    )),
    ("billing", _NO_MONEY),
    ("context_overflow", _TOO_LARGE),
    ("rate_limit", _THROTTLED),
    ("billing", _any_of("exceeded your current quota")),
    ("context_overflow", _FULL),
    ("context_overflow", _NO_ROOM),
    ("content_filter", _any_of(
        "content (filter|policy|management policy)", "usage polic", "prohibited content", "moderation",
        "responsibleaipolicy", "content exists risk", "was flagged",
    )),
    ("authentication", _any_of(
        "(invalid|incorrect|missing|expired) (x-)?api.?key", "api key (not valid|invalid|expired)",
        "authentication (error|fail)", "unauthori[sz]ed", "unauthenticated", "permission (denied|error)",
    )),
    # llama.cpp and Ollama give these as server errors.
    ("bad_request", _any_of(
        "(image|audio|multimodal) input is not supported", "does not support (image|multimodal|vision)",
        "failed to (load|decode|process) (the )?(image|audio)", "image: unknown format",
        "missing data required for image",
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
    message = " ".join(
        fields[name] for name in ("message", "Message", "msg", "detail", "raw") if name in fields
    )
    stated = status or next((int(code) for code in codes if re.fullmatch(r"[45]\d\d", code)), None)
    # Codes come first: a message may quote the request, and so say anything.
    kind = _kind(" ".join(codes), stated) or _kind(message, stated) or _fallback(stated, " ".join(codes))
    if kind == "billing" and "#token-limit" in message:  # DashScope's limit for a minute, by its help link.
        kind = "rate_limit"
    elif kind in ("rate_limit", "context_overflow"):
        kind = _remedy(kind, _words(message), _words(fields.get("param", "")))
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
        error = error.get("error") or error.get("errors") or error.get("metadata")
    if found.get("type") == "error":
        del found["type"]
    return {name: str(value) for name, value in found.items() if name != "error"}


def _words(text: str) -> str:
    """The text that the patterns search. A gateway may put the cause after a long list of attempts."""
    ends = text if len(text) < 4_000 else f"{text[:2_000]} {text[-2_000:]}"
    return _QUOTED_NAME.sub("", ends).replace("_", " ")


def _remedy(kind: FailureKind, words: str, parameter: str) -> FailureKind:
    """Tell whether waiting helps, or a shorter prompt, or neither. Providers use the same words for all."""
    if kind == "rate_limit" and _NO_MONEY.search(words):
        return "billing"
    if kind == "rate_limit" or _THROTTLED.search(words):
        # No wait lets a request through that is larger than a whole minute's allowance.
        sizes = _ALLOWANCE.search(words)
        if not _TOO_LARGE.search(words) or (sizes and int(sizes[2]) <= int(sizes[1])):
            return "rate_limit"
    cap, window = _size(_CAP_SIZE, words), _size(_WINDOW_SIZE, words)
    if cap and window:
        return "bad_request" if cap > 0.9 * window else "context_overflow"
    is_about_cap = _CAP.search(f"{parameter} {words}") and not (
        _INPUT.search(words) or _NO_ROOM.search(words)
    )
    return "bad_request" if is_about_cap else "context_overflow"


def _size(pattern: re.Pattern[str], words: str) -> float | None:
    found = pattern.search(re.sub(r"(?<=\d),(?=\d{3})", "", words))
    return _number(found[found.lastindex or 0]) if found else None


def _kind(text: str, status: int | None) -> FailureKind | None:
    words = _words(text)
    for kind, sign in _SIGNS:
        if sign.search(words) and _fits(kind, status):
            # Gemini's rate limit reads like OpenAI's exhausted quota, but it names a time to wait.
            return "rate_limit" if kind == "billing" and _wait_in(words) else kind
    return None


def _fits(kind: FailureKind, status: int | None) -> bool:
    if status == 401:
        return kind in ("authentication", "billing")
    if status in (402, 429):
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
