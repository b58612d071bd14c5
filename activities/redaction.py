"""Keep secret values out of anything that Temporal records or logs.

A mask in a result can damage data, so how widely a value is masked depends on how it looks:

- A placeholder, such as `lm-studio` or `changeme`, is never masked.
- Ordinary words and short numbers, such as `swordfish`, are masked in errors, after their
  variable's name and as a URL's password.
- Anything else is masked everywhere.
"""

import functools
import json
import os
import re
import threading
from collections.abc import Collection, Iterable, Iterator
from contextvars import ContextVar
from urllib.parse import quote, unquote

from cachetools import LRUCache

from perdure.core.call_log import MASK

_SHORTEST, _SHORTEST_DECLARED = 8, 4
_REPORT_CHARS = 20_000
"""A longer result is data, whatever it begins with."""

_SECRET_NAME = re.compile(
    r"(KEY|TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|CREDENTIAL)S?(_|$)|(^|_)(PASS|PW|AUTH|PAT|JWT|SALT|SK)(_|$)|_PWD$"
)
_DESCRIBES_SECRET = re.compile(
    r"_(FILE|PATH|DIR|NAME|ID|URL|URI|HOST|DOMAIN|TYPE|SOCK|USER|USERNAME|REGION|PREFIX|HEADER|TTL|LIMIT)$"
    r"|(^|_)(PUBLIC|PUBLISHABLE|SORT|PARTITION|PRIMARY|PROJECT|CACHE|MAX)_"
)
_PLACEHOLDER = re.compile(
    r"((lm|studio|ollama|vllm|local|localhost|not?|none|needed|required|used|unused|empty|dummy|fake|example"
    r"|placeholder|change|me|your|here|sk|api|key|token|secret|password|default|postgres|x)[-_ ]?){1,5}",
    re.IGNORECASE,
)
_WORDS = re.compile(r"([A-Z]?[a-z]{1,12}|[A-Z]{1,12})([-_. ]([A-Z]?[a-z]{1,12}|[A-Z]{1,12}))?|\d{1,12}")
_CREDENTIAL_WORD = re.compile(r"key|token|secret|passw|^sk-|^tok-", re.IGNORECASE)
_URL_PASSWORD = re.compile(r"(://[^/\s:@]*:)([^/\s@]+)(?=@)")
_URL = re.compile(r"(?:://|url: /)[^\s'\"<>\\]+")
_URL_CREDENTIAL = re.compile(
    r"([?&][\w.-]*(?:key|token|secret|password|signature|sig|auth|code|credential|jwt)=)[^&#]{6,}",
    re.IGNORECASE,
)
_URL_TOKEN = re.compile(r"(?<=[/=])(?=[\w:%~.-]*[A-Za-z0-9]{20})(?=[\w:%~.-]*\d)[\w:%~.-]+")
_HTTP_FAILURE = re.compile(r"\burl\b|(?<![\w/=.-])[45]\d\d\b", re.IGNORECASE)
_EMBEDDED = re.compile(
    r"""(?:(?:key|secret|password|pwd|token)"?\s*[=:]\s*"?|://(?=\w{20,}@)|(?:/hooks?|webhooks?|hooks\.)\S*/)"""
    r"""([^\s;,"&@]{8,})""",
    re.IGNORECASE,
)
"""A secret in a connection string or in JSON, as a URL's user, or at the end of a webhook's URL."""
_FILE_PATH = re.compile(r"[\w./-]*/[\w.-]+\.[a-z]{2,7}")
_BEARER = re.compile(r"\b(Bearer )(?=[\w.~+/=-]*\d)[\w.~+/=-]{8,}")
_REPORTS_ERROR = re.compile(
    r'\{[^{\n]{0,200}?"((err(or)?|exception)\w*":\s*(\[?"[^"]|\[?\{")'
    r'|(ok|success)":\s*false|status":\s*"(err|fail))'
    r"|[^\w{]{0,3}(\w+ ){0,3}"
    r"(\w*(error|exception) ?[:('\"]|failed( to| with|:)|traceback|could not"
    r"|\w+ConnectionPool|\d{3}, message)",
    re.IGNORECASE,
)

_known: set[str] = set()
_recent: LRUCache[str, None] = LRUCache(1_000)
"""Secrets that were looked up at run time. There may be one for each tenant or call, so old ones go."""
_declared: LRUCache[str, frozenset[str]] = LRUCache(10_000)
"""By root run: what its functions gave to `ToolContext.secret`."""
_lock = threading.Lock()

current_root: ContextVar[str] = ContextVar("perdure_root", default="")
"""The root run whose activity is running, so that its declared secrets are masked."""


def remember(value: str) -> str:
    """Mark a value from the worker's settings as secret for the life of this process, and return it."""
    if value not in _known:
        _known.update(_spellings(value))
    return value


def remember_for_now(value: str) -> str:
    """Like `remember`, for a value that was looked up for one call."""
    with _lock:
        _recent.update(dict.fromkeys(_spellings(value)))
    return value


def declare(value: str, root_id: str) -> None:
    """Mask a value in one tree of runs however it looks, and in others as `remember_for_now` does."""
    remember_for_now(value)
    if len(value.strip()) >= _SHORTEST_DECLARED:
        with _lock:
            _declared[root_id] = _declared.get(root_id, frozenset()).union(_forms(value))


def scrub(text: str) -> str:
    """Mask the secrets that this worker holds, has used or was told of, and leave ordinary words."""
    words = []
    for value in _found_in(text):
        if _is_words(value) and value not in _declared_here():
            words.append(value)
        else:
            text = _masked(text, value)
    for name, value in secret_variables().items() if words else ():
        if value in words:
            text = re.sub(rf"(\b{re.escape(name)}\W{{1,6}}){re.escape(value)}", rf"\1{MASK}", text)
    return _URL_PASSWORD.sub(lambda m: m[1] + MASK if m[2] in words else m[0], text) if words else text


def scrub_error(text: str, *, in_paths: bool = True) -> str:
    """Like `scrub`, and also mask secrets that are words, and whatever looks like a credential in a URL."""
    for value in _found_in(text):
        text = _masked(text, value)
    return _without_tokens(text, in_paths)


def scrub_result(text: str) -> str:
    """`scrub_error` for a result that reports an error, such as `{"error": str(e)}`, and else `scrub`."""
    if len(text) < _REPORT_CHARS and _REPORTS_ERROR.match(text):
        return scrub_error(text, in_paths=bool(_HTTP_FAILURE.search(text)))
    return scrub(text)


def secret_variables() -> dict[str, str]:
    """The environment variables that are named like secrets."""
    return _read_environment(_environment())[0]


def _environment() -> tuple[tuple[str, str], ...]:
    # Not `items()`, which raises if another thread removes a variable meanwhile.
    return tuple((name, os.environ.get(name, "")) for name in os.environ)


@functools.lru_cache(maxsize=1)
def _read_environment(variables: tuple[tuple[str, str], ...]) -> tuple[dict[str, str], set[str]]:
    """The secret variables, and every spelling of a secret in any variable."""
    named = {
        name: value.strip()
        for name, value in variables
        if _SECRET_NAME.search(name.upper())
        and not _DESCRIBES_SECRET.search(name.upper())
        and not (os.path.isabs(value) and os.path.exists(value))
        and not (value.startswith(("http://", "https://")) or _FILE_PATH.fullmatch(value))
    }
    listed = (
        part for name, value in named.items() if name.endswith("S") for part in re.split(r"[,\s]", value)
    )
    in_urls = (found[2] for _, value in variables for found in _URL_PASSWORD.finditer(value))
    embedded = (
        found for _, value in variables for found in _EMBEDDED.findall(value) if re.search(r"\d", found)
    )
    values = (
        *named.values(),
        *listed,
        *embedded,
        *(form for each in in_urls for form in (each, unquote(each))),
    )
    return named, {spelling for value in values for spelling in _spellings(value)}


def _found_in(text: str) -> list[str]:
    """The secrets that occur in a text, longest first."""
    with _lock:
        held = (*_known, *_recent)
    groups: Iterable[Collection[str]] = (
        held,
        _read_environment(_environment())[1],
        _declared_here(),
    )
    return sorted({value for group in groups for value in group if value in text}, key=len, reverse=True)


def _declared_here() -> frozenset[str]:
    with _lock:
        return _declared.get(current_root.get(), frozenset())


def _masked(text: str, value: str) -> str:
    """Mask one value. A number counts only where it is not part of a longer number or id."""
    if value.isdecimal():
        return re.sub(rf"(?:(?<![^\W_])|(?<=\\[nrt]))(?<!\d\.){value}(?![^\W_])(?!\.\d)", MASK, text)
    return text.replace(value, MASK)


def _without_tokens(text: str, in_paths: bool) -> str:
    def in_url(url: re.Match[str]) -> str:
        host, slash, rest = url[0][3:].partition("/")
        rest = _URL_CREDENTIAL.sub(rf"\1{MASK}", slash + rest)
        return url[0][:3] + host + (_URL_TOKEN.sub(MASK, rest) if in_paths else rest)

    return _BEARER.sub(rf"\1{MASK}", _URL.sub(in_url, _URL_PASSWORD.sub(rf"\1{MASK}", text)))


def _is_words(value: str) -> bool:
    return bool(_WORDS.fullmatch(value)) and not _CREDENTIAL_WORD.search(value)


def _spellings(value: str) -> Iterator[str]:
    if len(value.strip()) >= _SHORTEST and not _PLACEHOLDER.fullmatch(value.strip()):
        yield from _forms(value)


def _forms(value: str) -> set[str]:
    """A value as it is, and as Python, JSON and URLs escape it."""
    escaped = (repr(value), json.dumps(value), json.dumps(value, ensure_ascii=False))
    return {value, value.strip(), quote(value, safe="", errors="replace"), *(each[1:-1] for each in escaped)}
