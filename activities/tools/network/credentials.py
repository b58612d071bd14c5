"""Recognise credentials in a tool's settings, and read `${NAME}` references on the worker."""

import os
import re
from collections.abc import Iterator
from urllib.parse import unquote

from perdure.activities.tools.function import ToolError
from perdure.core.errors import DefinitionError

REFERENCE = re.compile(r"\$\{([A-Za-z_][A-Za-z0-9_]*)\}")
URL_PARTS = re.compile(
    r"(?P<scheme>[^:/?#]*://)?(?:(?P<userinfo>[^/?#]*)@)?(?P<host>[^/?#]*)"
    r"(?P<path>[^?#]*)(?:\?(?P<query>[^#]*))?(?:#.*)?",
    re.DOTALL,
)
"""Matches any text, so it also splits a template that is not a URL yet."""

_SCHEME = re.compile(r"\s*(bearer|basic|token|bot|api-?key|key)\s+", re.IGNORECASE)
_KEY_LIKE = re.compile(
    r"(key|token|secret|passw(or)?d|passphrase|credentials?|signature|authorization|authentication|cookie"
    r"|session_?id|(^|_)(auth|pass|pwd|pat|sig|jwt|session|dsn))(_v?\d+)?$"
)
_NOT_A_KEY = re.compile(r"(sort|order|group|partition|primary|project|issue|space|idempotency)_?key$")
_HARMLESS = re.compile(
    r"^(accept|content|if)(_|$)|^(user_agent|cache_control|prefer|origin|referer)$"
    r"|(^|_)(version|beta|id|model|region|project|organization)$"
)
_OPAQUE = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w+/=.~:-]{20,}")


def references(template: str, owner: str) -> list[str]:
    """The names that a template refers to. A `${` that opens no reference is refused."""
    if "${" in REFERENCE.sub("", template):
        raise DefinitionError(
            f"{owner} has a '${{' that opens no reference. Write ${{NAME}}, with letters, digits and '_'."
        )
    return REFERENCE.findall(template)


def read_secret(name: str, owner: str) -> str:
    """The variable's value now, without the line break that a mounted file leaves on it."""
    if value := os.environ.get(name, "").strip():
        return value
    raise ToolError(f"{owner} needs the secret {name}. Set that environment variable on the worker.")


def only_refers(template: str) -> bool:
    """Whether a value such as `Bearer ${TOKEN}` holds nothing of its own that could be secret."""
    return bool(REFERENCE.search(template)) and not any(literal_parts(template))


def literal_parts(template: str) -> list[str]:
    """The text around the references, without an authentication scheme or separators."""
    scheme = _SCHEME.match(template)
    parts = REFERENCE.split(template[scheme.end() if scheme else 0 :])[::2]
    if len(parts) > 1:  # `session=${ID}` and `user:${PASSWORD}` label the secret; they are not one.
        parts[:-1] = [re.sub(r"\b[A-Za-z_-]{1,19}[=:]\"?$", "", part) for part in parts[:-1]]
    return [stripped for part in parts if (stripped := part.strip(' \t\r\n:;,"'))]


def is_harmless(name: str) -> bool:
    """Whether a header or variable with this name, such as `Accept`, is known to hold no secret."""
    return bool(_HARMLESS.search(_words(name)))


def is_opaque(value: str) -> bool:
    """Whether text looks like a generated token, and not like a word or an absolute path."""
    return bool(_OPAQUE.fullmatch(value)) and not value.startswith("/") and "://" not in value


def is_credential(name: str, value: str) -> bool:
    """Whether a header, query field or variable declares itself a credential, by name or by scheme."""
    words = _words(name)
    return bool((_KEY_LIKE.search(words) and not _NOT_A_KEY.search(words)) or _SCHEME.match(value))


def secret_parts(name: str, template: str) -> Iterator[str]:
    """The pieces of a literal value that must be masked wherever they turn up."""
    for part in literal_parts(template):
        if is_credential(name, template) or (is_opaque(part) and not is_harmless(name)):
            yield part
            if _words(name) == "cookie":
                yield from (pair.partition("=")[2] for pair in part.split(";"))
        elif "://" in part:
            yield from url_credentials(part)


def url_credentials(url: str) -> Iterator[str]:
    """The literal password, or lone user name, and the literal key-like query values of a URL."""
    parts = split_url(url)
    user, _, password = (parts["userinfo"] or "").partition(":")
    fields = (field.partition("=") for field in (parts["query"] or "").split("&"))
    keys = (value for name, _, value in fields if is_credential(unquote(name), ""))
    for value in (password or user, *keys):
        for part in literal_parts(value):
            if not re.fullmatch(r"\{[^{}]*\}", part):
                yield from {part, unquote(part)}


def split_url(url: str) -> re.Match[str]:
    """Split a URL or a template into the named groups of `URL_PARTS`."""
    parts = URL_PARTS.fullmatch(url)
    assert parts is not None
    return parts


def _words(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[^A-Za-z0-9]+", "_", name).lower()
