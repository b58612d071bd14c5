"""A model behind an HTTP API. Importing this module loads no HTTP client and no price data."""

import asyncio
import json
import math
import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache
from importlib import import_module
from types import SimpleNamespace

from pydantic import ConfigDict, Field

from perdure.activities.providers import dialect_fallback, errors
from perdure.activities.providers.apis.encoding import Writer
from perdure.activities.providers.apis.registry import APIS
from perdure.activities.providers.config import ModelTarget, resolve
from perdure.activities.providers.pacing import Deferred, pacer_for
from perdure.activities.providers.reply_builder import ReplyBuilder
from perdure.activities.redaction import remember, remember_for_now
from perdure.activities.tools.function import ToolContext, ToolError, current_context
from perdure.activities.tools.network.credentials import is_harmless, secret_parts
from perdure.activities.tools.network.lookups import Lookup, checked_lookup, look_up
from perdure.activities.tools.network.url_template import checked_headers, header_value
from perdure.activities.tools.python.holdings import lookup_credentials
from perdure.core.base import Frozen, Json, digest
from perdure.core.errors import ConfigurationError, DefinitionError
from perdure.core.model import ModelFailure, ModelReply, ModelRequest
from perdure.core.problems import checking
from perdure.core.providers import Dialect, parse_model
from perdure.core.usage import Usage

_OWN_FIELDS = frozenset({"model", "messages", "input", "instructions", "tools", "stream", "n"})
_LOOKUP_SECONDS = 60
_NOT_YET = "unused"
"""Stands for a key that is looked up at each call, when the other settings are checked."""
_loading = threading.Lock()
_loaded: set[str] = set()


class _Limits(Frozen):
    model_config = ConfigDict(allow_inf_nan=False)

    requests_per_minute: float | None = Field(default=None, gt=0)
    max_concurrency: int | None = Field(default=None, gt=0)
    retry_seconds: float | None = Field(default=None, ge=0)


class Endpoint:
    """A model with its own key, base URL, headers or request fields. Pass it as an agent's `model`.

    These settings stay on the worker and never enter history. Whatever is not given here is read from
    the environment at each call, except that a key from the environment is never sent to `base_url`.

    Args:
        model: The name, as `provider/model`.
        api_key: Replaces the key in the provider's environment variable. A function, plain or async,
            is given the run's `ToolContext` at each call, so that one agent can serve many tenants.
        base_url: Replaces the provider's address, as for a proxy or a compatible server.
        extra_headers: Sent with every request: a dict, or a function as for `api_key`. `${NAME}`
            references are refused.
        extra_body: Added to every request's JSON, replacing fields of the same name. It cannot set those
            that the agent decides, such as `model`, `messages` and `tools`.
        requests_per_minute: The most that each worker sends to this model with one key, evenly spaced.
            Without it, a worker slows down once the provider answers 429.
        max_concurrency: The most requests that each worker has under way to this model with one key.
        retry_seconds: How long a call is retried while the provider is limiting it or is down. It replaces
            `PERDURE_RETRY_SECONDS`, which is 15 minutes by default.
    """

    _limits = _Limits()

    def __init__(
        self,
        model: str,
        *,
        api_key: str | Lookup | None = None,
        base_url: str | None = None,
        extra_headers: Mapping[str, str] | Lookup | None = None,
        extra_body: Mapping[str, Json] | None = None,
        requests_per_minute: float | None = None,
        max_concurrency: int | None = None,
        retry_seconds: float | None = None,
    ) -> None:
        literal = "" if callable(api_key) else api_key or ""
        for field, value in (("model", model), ("api_key", literal), ("base_url", base_url or "")):
            if not isinstance(value, str):
                raise DefinitionError(f"An Endpoint's `{field}` must be text, not {type(value).__name__}.")
        self._profile, self._model = parse_model(model)
        self._api_key = (
            checked_lookup(api_key, "An Endpoint's `api_key`")
            if callable(api_key)
            else api_key and remember(api_key)
        )
        self._base_url = base_url
        self._headers = (
            checked_lookup(extra_headers, "An Endpoint's `extra_headers`")
            if callable(extra_headers)
            else _checked_headers(extra_headers or {})
        )
        self._extra = _checked_body(extra_body or {})
        with checking("An Endpoint's limits are not valid"):
            limits = _Limits(
                requests_per_minute=requests_per_minute,
                max_concurrency=max_concurrency,
                retry_seconds=retry_seconds,
            )
        if limits != self._limits:  # Runs know an endpoint by a fingerprint of its attributes.
            self._limits = limits

    @property
    def retry_seconds(self) -> float | None:
        """How long a call is retried, or None for the worker's setting."""
        return self._limits.retry_seconds

    @property
    def name(self) -> str:
        """The model as `provider/model`."""
        return f"{self._profile.name}/{self._model}"

    def __repr__(self) -> str:
        return f"Endpoint({self.name!r})"

    def check(self) -> None:
        """Raise `ConfigurationError` if a setting is missing or malformed. Nothing is sent."""
        self._target(_NOT_YET if callable(self._api_key) else self._api_key, {})

    def _held_credentials(self) -> list[str]:
        """The literal values that say whose model this is. Functions may have captured some."""
        parts = (self._api_key, self._base_url, self._headers)
        headers = {} if callable(self._headers) else self._headers
        return [
            *(part for part in parts if isinstance(part, str)),
            *(lookup_credentials(part) for part in parts if callable(part)),
            *(f"{name}: {value}" for name, value in headers.items() if not is_harmless(name)),
        ]

    async def complete(self, request: ModelRequest, on_text: Callable[[str], None]) -> ModelReply:
        """Make one attempt at a turn, passing streamed text to `on_text`, or raise `ModelFailure`."""
        try:
            async with asyncio.timeout(_LOOKUP_SECONDS):
                target = self._target(*await self._looked_up())
        except Exception as error:
            cause = error.__cause__ or error
            is_final = isinstance(cause, ConfigurationError | ToolError | LookupError)
            why = (
                error
                if isinstance(error, ConfigurationError | ToolError)
                else f"{self.name} found no credentials: {cause!r}"
            )
            failure = ModelFailure(
                "authentication" if is_final else "unavailable", errors.safe(str(why), 1_500)
            )
        else:
            limits, keys = self._limits, digest(*sorted(target.headers.values()))
            pacer = pacer_for((target.address.base, target.model, keys))
            try:
                async with pacer.turn(target.name, limits.requests_per_minute, limits.max_concurrency):
                    reply = await _send(target, self._extra, request, on_text)
                _history_of(target.address.base).has_answered = True
                return reply
            except Deferred:
                raise
            except ModelFailure as error:
                text = f"{target.name}: {error}"
                if error.kind == "authentication":
                    text += f" (Check {target.key_setting} on the worker.)"
                failure = ModelFailure(
                    error.kind, errors.safe(text, 1_500), retry_after=error.retry_after, usage=error.usage
                )
                failure.may_be_misaddressed = (
                    error.may_be_misaddressed and not _history_of(target.address.base).has_answered
                )
        # Raised out here so that it has no context: the client's own errors hold the request's headers.
        raise failure

    async def _looked_up(self) -> tuple[str | None, dict[str, str]]:
        """The key and the extra headers of this call."""
        key, headers = self._api_key, self._headers
        if not (callable(key) or callable(headers)):
            return key, headers
        context = current_context.get(None) or ToolContext("", "", "")
        if callable(key):
            key = await look_up(key, context)
            if not (isinstance(key, str) and key.strip()):
                raise ConfigurationError(
                    f"The `api_key` function of {self.name} returned no key for this run."
                )
            remember_for_now(key)
        return key, await checked_headers(headers, context, self.name) if callable(headers) else headers

    def _target(self, api_key: str | None, headers: dict[str, str]) -> ModelTarget:
        target = resolve(self._profile, self._model, api_key, self._base_url)
        if not headers:
            return target
        return replace(
            target, headers={name.title(): v for name, v in (*target.headers.items(), *headers.items())}
        )


def _checked_headers(headers: Mapping[str, str]) -> dict[str, str]:
    if not isinstance(headers, Mapping) or not all(isinstance(x, str) for x in (*headers, *headers.values())):
        raise DefinitionError("An Endpoint's `extra_headers` must map names to text.")
    for name, value in headers.items():
        if "${" in value:
            raise DefinitionError(
                f"An Endpoint expands no ${{NAME}} in header {name}. Pass the value itself."
            )
        for part in secret_parts(name, value):
            remember(part)
    return {name.title(): header_value("an Endpoint", name, value) for name, value in headers.items()}


def _checked_body(fields: Mapping[str, Json]) -> str:
    try:
        text = json.dumps({**fields}, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise DefinitionError(f"An Endpoint's `extra_body` must be a JSON object: {error}.") from None
    if taken := _OWN_FIELDS.intersection(fields):
        raise DefinitionError(
            f"An Endpoint's `extra_body` cannot set {min(taken)!r}, which the agent decides."
        )
    return text


def warm_up() -> None:
    """Do the slow imports now. Safe on any thread, and more than once."""
    for name in ("transport", "prices"):
        _load(name)


async def close_clients() -> None:
    """Close the running loop's connections. A later call opens new ones."""
    if "transport" in _loaded:
        from perdure.activities.providers import transport

        await transport.close()


def _load(name: str) -> None:
    with _loading:
        import_module(f"perdure.activities.providers.{name}").load()
        _loaded.add(name)


@lru_cache(maxsize=256)
def _writer(model: str, owner: str, dialect: Dialect, extra: str) -> Writer:
    return APIS[dialect.api][0](model, owner, dialect, json.loads(extra))


@lru_cache(maxsize=1_000)
def _history_of(base: str) -> SimpleNamespace:
    """Whether a model has ever replied from this address, to any key."""
    return SimpleNamespace(has_answered=False)


@lru_cache(maxsize=256)
def _learned(base: str, model: str, dialect: Dialect, api_is_forced: bool) -> list[Dialect]:
    """A cell holding the dialect that this server last accepted."""
    return [dialect]


async def _send(
    target: ModelTarget, extra: str, request: ModelRequest, on_text: Callable[[str], None]
) -> ModelReply:
    """Send the request. If the server's error points to another dialect, send it again at once in that."""
    if "transport" not in _loaded:
        await asyncio.to_thread(_load, "transport")
    from perdure.activities.providers import transport

    learned = _learned(target.address.base, target.model, target.dialect, target.api_is_forced)
    tried = [learned[0]]
    refusals: list[ModelFailure] = []
    while True:
        dialect = tried[-1]
        writer = _writer(target.model, target.owner, dialect, extra)
        builder = ReplyBuilder(on_text, target.owner)
        parser = APIS[dialect.api][1](builder, request.frame.tools, dialect.keeps)
        try:
            await transport.exchange(target, writer.path, writer.body(request), parser)
            reply = builder.reply(await _usage(target, builder))
        except transport.Rejection as refusal:
            other = dialect_fallback.reworded(
                dialect, request.frame, refusal, may_switch=not target.api_is_forced
            )
            if other is None or other in tried:
                raise
            tried.append(other)
            refusals.append(refusal)
        except ModelFailure as failure:
            if builder.tokens().input_tokens:
                failure.usage = await _usage(target, builder)
            elif builder.size:
                failure.usage = Usage(requests=1, lost_requests=1)
            failure.may_be_misaddressed = failure.kind == "unavailable" and not failure.usage
            raise
        else:
            if refusals:
                learned[0] = dialect_fallback.lasting(dialect, tried[0], refusals)
            return reply


async def _usage(target: ModelTarget, builder: ReplyBuilder) -> Usage:
    usage = builder.tokens()
    cost = builder.usage.get("cost") if target.prices == "openrouter" else None
    if not isinstance(cost, int | float) or not 0 <= cost < math.inf:
        cost = None
        if target.prices and usage.input_tokens:
            if "prices" not in _loaded:
                await asyncio.to_thread(_load, "prices")
            from perdure.activities.providers import prices

            # An Azure deployment has any name; the reply says which model is behind it.
            cost = prices.cost(target.prices, (builder.model[:200], target.model), usage)
    return usage.replace(unpriced_requests=1) if cost is None else usage.replace(priced_usd=float(cost))
