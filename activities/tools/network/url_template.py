"""A URL and headers as the user wrote them, and the two forms made from them.

The public form goes into definitions and holds no literal that could be a credential. The
resolved form is made again for each call, so a rotated secret takes effect at once.
"""

import base64
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from urllib.parse import quote, unquote, urlsplit

from perdure.activities import redaction
from perdure.activities.tools.function import ToolContext, ToolError
from perdure.activities.tools.network import credentials, options
from perdure.activities.tools.network.credentials import REFERENCE, split_url
from perdure.activities.tools.network.lookups import Lookup, checked_lookup, look_up_headers
from perdure.activities.tools.python.holdings import credentials_of, lookup_credentials, with_function
from perdure.core.base import JsonObject
from perdure.core.call_log import MASK
from perdure.core.definitions import FunctionDef
from perdure.core.errors import DefinitionError

TOKEN = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
"""What HTTP allows as a method or a header's name."""
_HEADER_VALUE = re.compile(r"[\t\x20-\x7e]*")
_FRAMING = {"content-length", "transfer-encoding"}


@dataclass(frozen=True, repr=False)
class ResolvedUrl:
    """Where one call goes, with its secrets filled in."""

    url: str
    headers: tuple[tuple[str, str], ...]
    private: frozenset[str] = field(compare=False)
    """Values to mask in errors and logs. Some may appear in results, such as an id in the URL."""
    confidential: frozenset[str] = field(compare=False)
    """The credentials among them."""

    def mask(self, text: str) -> str:
        return masked(text, self.private)


def masked(text: str, values: frozenset[str]) -> str:
    """Mask these values and every secret that the worker knows."""
    for value in sorted(values, key=len, reverse=True):
        if len(value) >= 4:
            text = text.replace(value, MASK).replace(quote(value, safe="", errors="replace"), MASK)
    return redaction.scrub(text)


class UrlTemplate:
    """The URL and headers of an HTTP tool or an MCP server, with `${NAME}` references unresolved."""

    def __init__(
        self,
        owner: str,
        url: str,
        headers: Mapping[str, str],
        lookup: Lookup | None = None,
        *,
        submitted: bool = False,
    ) -> None:
        """Check the templates. `owner` opens each message, and no message quotes a value.

        `lookup` gives the headers of each call, if the user gave a function for them.
        """
        self._lookup = lookup and checked_lookup(lookup, f"`headers` of {owner}")
        if not url.strip():
            raise DefinitionError(f"{owner} needs a URL, such as https://api.example.com/orders.")
        self.owner = owner
        self.url = url.strip().partition("#")[0]
        self.headers = {name: header_value(owner, name, value) for name, value in headers.items()}
        templates = (self.url, *self.headers.values())
        self.references = {name for text in templates for name in credentials.references(text, owner)}
        if not REFERENCE.match(self.url) and not _is_http(REFERENCE.sub("1", self.url)):
            raise DefinitionError(
                f"The URL of {owner} must start with http:// or https:// and a valid host and port."
            )

        self._confidential = set(credentials.url_credentials(self.url))
        for name, value in self.headers.items():
            self._confidential.update(filter(None, credentials.secret_parts(name, value)))
        self._private = self._confidential | set(_opaque_pieces(self.url))
        for name, value in self.headers.items():
            if not credentials.is_harmless(name):
                self._private.update(part for part in credentials.literal_parts(value) if len(part) >= 8)
        # Remembered values are masked in every run's results, so a submitter must not add ordinary words.
        for value in self._confidential:
            if not submitted or credentials.is_opaque(value):
                redaction.remember(value)

    @property
    def public_url(self) -> str:
        """The URL for a definition, with literal credentials and tokens replaced by `[secret]`."""
        parts = split_url(self.url)
        userinfo = parts["userinfo"] or ""
        if credentials.literal_parts(userinfo):
            userinfo = MASK
        path = "/".join(MASK if _holds_token(segment) else segment for segment in parts["path"].split("/"))
        query = "&".join(map(_public_field, parts["query"].split("&"))) if parts["query"] else ""
        origin = f"{parts['scheme'] or ''}{userinfo and userinfo + '@'}{parts['host']}"
        return f"{origin}{path}{query and '?' + query}"

    @property
    def public_headers(self) -> JsonObject:
        """The header fields of a spec that describes this endpoint."""
        shown = {name: value for name, value in self.headers.items() if credentials.only_refers(value)}
        return {"headers": shown, "held_headers": tuple(name for name in self.headers if name not in shown)}

    def identified(self, definition: FunctionDef) -> FunctionDef:
        """The definition with a variant that covers the literals which its config leaves out."""
        names = self.public_headers["held_headers"]
        held = [f"{name}: {self.headers[name]}" for name in names]
        held += [self.url] if self.url != self.public_url else []
        own = [f"{name}: {self.headers[name]}" for name in self.headers if not credentials.is_harmless(name)]
        own += [lookup_credentials(self._lookup)] if self._lookup else []
        definition = definition.replace(
            variant=options.variant(definition, held, self._confidential),
            credentials=credentials_of([*own, *held[len(names) :]]),
        )
        return with_function(definition, self._lookup)

    async def resolve(self, context: ToolContext, url: str | None = None) -> ResolvedUrl:
        """Fill in the secrets. `url` is this endpoint's own, with its slots filled and encoded."""
        values = {name: credentials.read_secret(name, self.owner) for name in sorted(self.references)}
        confidential = set(self._confidential)
        base = REFERENCE.match(self.url)
        for name, value in values.items():
            # In `${BASE_URL}/orders` the value is an address, which must not be masked in results.
            is_base = base and base[1] == name and base.end() < len(self.url)
            found = [*credentials.url_credentials(value), *_opaque_pieces(value)] if "://" in value else []
            found += credentials.literal_parts(value)[:1] if not is_base else []
            confidential.update(map(redaction.remember, found if is_base else [value, *found]))

        headers = {name: REFERENCE.sub(lambda m: values[m[1]], text) for name, text in self.headers.items()}
        for name, value in headers.items():
            if not _HEADER_VALUE.fullmatch(value):
                raise ToolError(
                    f"The secret in header {name} of {self.owner} has a line break or a character "
                    "outside ASCII. Correct it on the worker."
                )
        if self._lookup:
            looked_up = await checked_headers(self._lookup, context, self.owner)
            headers |= looked_up
            confidential.update(
                part for pair in looked_up.items() for part in credentials.secret_parts(*pair)
            )
        parts = split_url(_expanded(url or self.url, values))
        address = f"{parts['scheme'] or ''}{parts['host']}{parts['path']}"
        address += f"?{parts['query']}" if parts["query"] else ""
        if not _is_http(address):
            raise ToolError(
                f"The URL of {self.owner} is no http:// or https:// URL once its secrets are set."
            )
        if parts["userinfo"] and "authorization" not in map(str.lower, headers):
            user, _, password = parts["userinfo"].partition(":")
            token = base64.b64encode(f"{unquote(user)}:{unquote(password)}".encode()).decode()
            headers["Authorization"] = f"Basic {token}"
            confidential.add(redaction.remember(token))
        return ResolvedUrl(
            address, tuple(headers.items()), frozenset(confidential | self._private), frozenset(confidential)
        )


async def checked_headers(lookup: Lookup, context: ToolContext, owner: str) -> dict[str, str]:
    """Look up one call's headers, check that a request can carry them, and have their secrets masked."""
    headers = await look_up_headers(lookup, context, owner)
    for name, value in headers.items():
        for part in credentials.secret_parts(name, value):
            redaction.remember_for_now(part)
    try:
        return {name: header_value(owner, name, value) for name, value in headers.items()}
    except DefinitionError as error:
        raise ToolError(str(error)) from None


def header_value(owner: str, name: str, value: str) -> str:
    """The value without surrounding space, if a request can carry this header."""
    if not TOKEN.fullmatch(name):
        raise DefinitionError(f"{owner} has a header whose name holds a space, ':' or the like.")
    if name.lower() in _FRAMING:
        raise DefinitionError(f"{owner} sets {name}, which each request works out. Remove it.")
    if not _HEADER_VALUE.fullmatch(value.strip()):
        raise DefinitionError(f"Header {name} of {owner} must be one line of ASCII text.")
    return value.strip()


def _is_http(url: str) -> bool:
    parts = split_url(url)
    try:
        address = urlsplit(f"{parts['scheme'] or ''}{parts['host']}")
        address.port  # noqa: B018 - reading it checks it
    except ValueError:
        return False
    plain = not re.search(r"[\s\\]", parts["host"]) and url.isprintable()
    return plain and address.scheme in ("http", "https") and bool(address.hostname)


def _expanded(url: str, values: Mapping[str, str]) -> str:
    """Encode each secret for the part of the URL that it stands in."""
    parts = split_url(url)

    def encoded(reference: re.Match[str]) -> str:
        value, at = values[reference[1]], reference.start()
        if at < parts.end("scheme") or parts.start("host") <= at < parts.end("host"):
            return value
        in_path = parts.start("path") <= at < parts.end("path")
        spelled = quote(value, safe="/:@+=" if in_path else "", errors="replace")
        return redaction.remember(spelled)

    return REFERENCE.sub(encoded, url)


def _holds_token(text: str) -> bool:
    return any(credentials.is_opaque(unquote(part)) for part in credentials.literal_parts(text))


def _opaque_pieces(url: str) -> list[str]:
    """Webhooks and hosted MCP servers carry their key as a path segment."""
    parts = split_url(url)
    values = (field.partition("=")[2] or field for field in (parts["query"] or "").split("&"))
    return [piece for piece in (*parts["path"].split("/"), *values) if _holds_token(piece)]


def _public_field(pair: str) -> str:
    name, equals, value = pair.partition("=")
    if any(credentials.url_credentials(f"?{pair}")) or _holds_token(value or name):
        return f"{name}={MASK}" if value else MASK
    return f"{name}{equals}{value}"
