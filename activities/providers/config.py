"""Work out, from the worker's settings, where a model call goes and which key goes with it."""

import base64
import math
import os
import re
from collections.abc import AsyncGenerator, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Protocol
from urllib.parse import parse_qsl, unquote, urlsplit

from perdure.activities.redaction import remember, remember_for_now
from perdure.activities.tools.network.proxies import Proxy, proxy_for
from perdure.core.base import digest, tidy
from perdure.core.errors import ConfigurationError
from perdure.core.providers import PROFILES, Api, Dialect, Profile, dialect_for, hosted_at, over_chat

API_VARIABLE = "PERDURE_OPENAI_API"
REDIRECT_VARIABLE = "PERDURE_MODEL_URL"
"""Sends every model call to one address, whatever its provider or `base_url`, as tests need."""
IDLE_VARIABLE = "PERDURE_MODEL_IDLE_SECONDS"
DEFAULT_IDLE_SECONDS = 600.0

_APIS: dict[str, Api] = {"chat": "chat", "chat_completions": "chat", "responses": "responses"}
_LOOPBACK = re.compile(r"(localhost|127(\.\d+){3}|\[::1\])(:\d+)?(/|$)", re.IGNORECASE)
_PRINTABLE = re.compile(r"[!-~]+")
_KEY_PARAMETER = re.compile(r"key|token|secret|password|^sig|^code$", re.IGNORECASE)
_ACCOUNT_HEADERS = (("OpenAI-Organization", "OPENAI_ORG_ID"), ("OpenAI-Project", "OPENAI_PROJECT_ID"))


@dataclass(frozen=True)
class Address:
    """A base URL, taken apart so that `base` holds nothing secret."""

    base: str
    query: str
    host: Profile | None
    """The provider whose official API this is, if any."""
    basic: str = field(repr=False)
    """The URL's user and password, encoded for Basic authentication."""


class Client(Protocol):
    """A client of the user's, which brings its own address and sign-in."""

    package: str
    base_url: str
    prices: str
    """The provider in genai-prices, if the kind of client tells."""

    def post(
        self, path: str, body: bytes, headers: Mapping[str, str], idle_seconds: float
    ) -> AsyncGenerator[bytes]:
        """Yield the body of a successful response."""


@dataclass(frozen=True)
class ModelTarget:
    """Where a model call goes and how: address, headers, dialect and idle timeout."""

    name: str
    provider: str
    """Whose rules apply at the address, by the name of its profile."""
    model: str
    address: Address
    dialect: Dialect
    api_is_forced: bool
    owner: str
    """The key of this provider's entries in `native`."""
    prices: str
    url_setting: str
    """The variable or argument that gives the URL, for error messages. Likewise `key_setting`."""
    key_setting: str
    idle_seconds: float
    headers: dict[str, str] = field(repr=False)
    proxy: Proxy | None = None
    client: Client | None = None


def resolve(profile: Profile, model: str, api_key: str | None, base_url: str | None) -> ModelTarget:
    """Build the target from the arguments and the current environment, or raise `ConfigurationError`."""
    name = f"{profile.name}/{model}"
    url_setting, url = _first(profile.url_variables) if base_url is None else ("base_url", tidy(base_url))
    if redirect := _setting(REDIRECT_VARIABLE):
        url_setting, url = REDIRECT_VARIABLE, redirect
    if not url and (base_url is not None or not profile.base_url):
        raise ConfigurationError(f"The model {name!r} needs an address. Set {url_setting}.")
    address = _address(url or profile.base_url, url_setting, profile.root_path)

    if api_key is None and base_url is None:
        key_setting, key = _first(profile.key_variables)
    else:
        key_setting, key = "api_key", tidy(api_key or "")
    is_other_server = redirect or base_url is not None or (profile.name == "openai" and bool(url))
    if not key and (address.host or (profile.needs_key and not is_other_server)):
        raise ConfigurationError(f"The model {name!r} needs a key. Set {key_setting} on the worker.")

    headers = {}
    if key:
        _check_header(key_setting, remember_for_now(key))
        headers[profile.key_header] = f"Bearer {key}" if profile.key_header == "Authorization" else key
    if address.basic:
        headers["Authorization"] = f"Basic {address.basic}"
    if address.host is profile and profile.name == "openai" and key_setting != "api_key":
        for header, variable in _ACCOUNT_HEADERS:
            if value := _setting(variable):
                headers[header] = _check_header(variable, value)

    dialect = _dialect(profile.name, model, address.base if url else None, api := _forced_api(profile, url))
    return ModelTarget(
        name=name,
        provider=(address.host or profile).name,
        model=model,
        address=address,
        dialect=dialect,
        api_is_forced=api is not None or (dialect.api == "messages" and address.host is profile),
        # Two endpoints of one provider name may be two companies.
        owner=profile.name if base_url is None else f"{profile.name}@{digest(address.base, length=8)}",
        prices=(address.host or profile).prices,
        url_setting=url_setting,
        key_setting=key_setting,
        idle_seconds=idle_seconds(),
        headers=headers,
        proxy=proxy_for(address.base),
    )


def resolve_client(profile: Profile, model: str, client: Client) -> ModelTarget:
    """Build the target for a user's client. No key is taken from the environment."""
    redirect = _setting(REDIRECT_VARIABLE)
    url_setting = REDIRECT_VARIABLE if redirect else "the client's base_url"
    address = _address(redirect or client.base_url, url_setting, "")
    if client.package == "anthropic":
        api: Api | None = "messages"
        dialect = _dialect("anthropic", model, None, None)
    else:
        api = "chat" if profile.dialect.api == "messages" else _forced_api(profile, "")
        dialect = _dialect(profile.name, model, None if address.host is profile else address.base, api)
    return ModelTarget(
        name=f"{profile.name}/{model}",
        provider="anthropic" if api == "messages" else (address.host or profile).name,
        model=model,
        address=address,
        dialect=dialect,
        api_is_forced=api is not None,
        owner=profile.name if address.host is profile else f"{profile.name}@{digest(address.base, length=8)}",
        prices=client.prices or (address.host or profile).prices,
        url_setting=url_setting,
        key_setting="the client's sign-in",
        idle_seconds=idle_seconds(),
        headers={},
        proxy=proxy_for(address.base) if redirect else None,
        client=None if redirect else client,
    )


def idle_seconds() -> float:
    """How long a model may go without making progress."""
    text = _setting(IDLE_VARIABLE)
    try:
        seconds = float(text.removesuffix("s")) if text else DEFAULT_IDLE_SECONDS
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise ConfigurationError(f"{IDLE_VARIABLE} is {text!r}. Set it to a number of seconds above zero.")
    return seconds


@lru_cache(maxsize=256)
def _dialect(provider: str, model: str, base_url: str | None, api: Api | None) -> Dialect:
    dialect = dialect_for(PROFILES[provider], model, base_url)
    return over_chat(dialect) if api == "chat" else replace(dialect, api=api or dialect.api)


def _forced_api(profile: Profile, url: str) -> Api | None:
    if profile.dialect.api == "messages" and "/chat/completions" in url:
        return "chat"
    text = _setting(API_VARIABLE).lower() if profile.name in ("openai", "azure") else ""
    if text in ("", "auto"):
        return None
    if text not in _APIS:
        raise ConfigurationError(f"{API_VARIABLE} is {text!r}. Set it to 'responses', 'chat' or 'auto'.")
    return _APIS[text]


def _setting(variable: str) -> str:
    return tidy(os.environ.get(variable, ""))


def _first(variables: tuple[str, ...]) -> tuple[str, str]:
    for variable in variables:
        if value := _setting(variable):
            return variable, value
    return variables[0], ""


def _check_header(setting: str, value: str) -> str:
    if not _PRINTABLE.fullmatch(value):
        fault = "a line break" if len(value.splitlines()) > 1 else "a space or a character outside ASCII"
        raise ConfigurationError(f"{setting} holds {fault}. Copy the value again, on one line.")
    return value


@lru_cache(maxsize=256)
def _address(url: str, setting: str, root_path: str) -> Address:
    try:
        parts = urlsplit(f"http://{url}" if _LOOPBACK.match(url) else url)
        is_valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or not url.isprintable() or " " in url:
        # The value is not shown: it may be a key that was put in the wrong variable.
        raise ConfigurationError(f"{setting} is not an address such as https://example.com/v1.")
    if any(_KEY_PARAMETER.search(name) for name, _ in parse_qsl(parts.query)):
        raise ConfigurationError(
            f"{setting} has a key in its query, where logs would show it. Give the key as the API key."
        )
    login, _, host = parts.netloc.rpartition("@")
    basic = ""
    if login:
        remember(unquote(parts.password or login))
        pair = f"{unquote(parts.username or '')}:{unquote(parts.password or '')}"
        basic = remember(base64.b64encode(pair.encode()).decode())
    path = re.sub(r"/(chat/completions|responses|messages)$", "", parts.path.rstrip("/"))
    owner = hosted_at(f"//{host}")
    base = f"{parts.scheme}://{host}{path or (urlsplit(owner.base_url).path if owner else root_path)}"
    return Address(base, parts.query, owner, basic)
