"""A model behind an HTTP API. Importing this module loads no HTTP client and no price data."""

import asyncio
import json
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache, partial
from types import SimpleNamespace

from pydantic import ConfigDict, Field

from perdure.activities.providers import dialect_fallback, errors, transport, truncation
from perdure.activities.providers.apis.encoding import Writer
from perdure.activities.providers.apis.registry import APIS
from perdure.activities.providers.config import ModelTarget, resolve, resolve_client
from perdure.activities.providers.dialect_fallback import lacks_chat, lacks_messages
from perdure.activities.providers.http_errors import Rejection
from perdure.activities.providers.pacing import Deferred, pacer_for
from perdure.activities.providers.reply_builder import ReplyBuilder, as_object
from perdure.activities.providers.user_client import UserClient
from perdure.activities.redaction import remember, remember_for_now
from perdure.activities.tools.function import ToolContext, ToolError, current_context
from perdure.activities.tools.network.credentials import is_harmless, secret_parts
from perdure.activities.tools.network.lookups import Lookup, checked_lookup, look_up
from perdure.activities.tools.network.url_template import checked_headers, header_value
from perdure.activities.tools.python.holdings import lookup_credentials
from perdure.core.base import Frozen, Json, JsonObject, digest
from perdure.core.errors import ConfigurationError, DefinitionError
from perdure.core.model import ModelFailure, ModelReply, ModelRequest
from perdure.core.problems import checking
from perdure.core.providers import Dialect, over_chat, parse_model
from perdure.core.usage import Usage

_OWN_FIELDS = frozenset({"model", "messages", "input", "instructions", "tools", "stream", "n"})
_LOOKUP_SECONDS = 60
_NOT_YET = "unused"
"""Stands for a key that is looked up at each call, when the other settings are checked."""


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
        client: Your own client from the `openai` or `anthropic` package, sync or async, in place of
            `api_key` and `base_url`. It brings its address, sign-in and proxies. Its retries are not used.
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
    _client: UserClient | None = None

    def __init__(
        self,
        model: str,
        *,
        api_key: str | Lookup | None = None,
        base_url: str | None = None,
        client: object | None = None,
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
        if client is not None:
            if api_key is not None or base_url is not None:
                raise DefinitionError(
                    "An Endpoint's `client` has its own key and address. Leave out `api_key` and `base_url`."
                )
            self._client = UserClient(client)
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
            *(self._client.credentials if self._client else ()),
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
            limits = self._limits
            keys = digest(*sorted(target.headers.values()), self._client.variant if self._client else "")
            pacer = pacer_for((target.address.base, target.model, keys))
            try:
                async with pacer.turn(target.name, limits.requests_per_minute, limits.max_concurrency):
                    reply = await _send(target, self._extra, request, on_text)
                    probe = partial(_send, target, self._extra, on_text=lambda piece: None)
                    return await truncation.checked(target, request, reply, probe)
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
        if self._client:
            target = resolve_client(self._profile, self._model, self._client)
        else:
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
    """Do the slow imports that most models need now. Safe on any thread, and more than once."""
    for name in ("openai", "prices"):
        transport.load(name)


async def close_clients() -> None:
    """Close the running loop's connections. A later call opens new ones."""
    await transport.close()


@lru_cache(maxsize=256)
def _writer(provider: str, model: str, owner: str, dialect: Dialect, extra: str) -> Writer:
    return APIS[dialect.api][0](provider, model, owner, dialect, json.loads(extra))


@lru_cache(maxsize=1_000)
def _history_of(base: str) -> SimpleNamespace:
    """Whether a model has ever replied from this address, to any key, and whether over the Messages API."""
    return SimpleNamespace(has_answered=False, has_messages=False)


@lru_cache(maxsize=256)
def _learned(base: str, model: str, dialect: Dialect, api_is_forced: bool) -> list[Dialect]:
    """A cell holding the dialect that this server last accepted."""
    return [dialect]


async def _send(
    target: ModelTarget, extra: str, request: ModelRequest, on_text: Callable[[str], None]
) -> ModelReply:
    """Send the request. If the server's error points to another dialect, send it again at once in that."""
    learned = _learned(target.address.base, target.model, target.dialect, target.api_is_forced)
    history, may_switch = _history_of(target.address.base), not target.api_is_forced
    tried = [learned[0]]
    refusals: list[ModelFailure] = []
    while True:
        dialect, other = tried[-1], None
        try:
            reply = await _ask(target, dialect, extra, request, on_text)
        except ModelFailure as failure:
            if isinstance(failure, Rejection):
                other = dialect_fallback.reworded(dialect, request.frame, failure, may_switch=may_switch)
            if dialect.api == "messages":
                if not other and may_switch and not history.has_messages and lacks_messages(failure):
                    other = over_chat(dialect)
            elif tried[0].api == "messages" and lacks_chat(failure, refusals[0]):
                raise refusals[0] from None
            if other is None or other in tried:
                raise
            tried.append(other)
            refusals.append(failure)
        else:
            history.has_answered = True
            history.has_messages |= dialect.api == "messages"
            if refusals:
                learned[0] = dialect_fallback.lasting(dialect, tried[0], refusals)
            return reply


async def _ask(
    target: ModelTarget, dialect: Dialect, extra: str, request: ModelRequest, on_text: Callable[[str], None]
) -> ModelReply:
    """Make one request, in one dialect."""
    writer = _writer(target.provider, target.model, target.owner, dialect, extra)
    if not target.client:
        await transport.loaded(writer.package)
    builder = ReplyBuilder(on_text, target.owner, request)
    if dialect.api == "messages" and not dialect.encrypted_reasoning:
        builder.native["afresh"] = True
    parser = APIS[dialect.api][1](builder, request.frame.tools, dialect.keeps)
    try:
        await transport.exchange(target, writer.package, writer.path, writer.body(request), parser)
        return builder.reply(await _usage(target, builder))
    except Rejection:
        raise
    except ModelFailure as failure:
        if builder.tokens().input_tokens:
            failure.usage = await _usage(target, builder)
        elif builder.size:
            failure.usage = Usage(requests=1, lost_requests=1)
        failure.may_be_misaddressed = failure.kind == "unavailable" and not failure.usage
        raise


async def _usage(target: ModelTarget, builder: ReplyBuilder) -> Usage:
    usage = builder.tokens()
    cost = _stated_cost(builder.usage) if target.prices == "openrouter" else None
    if cost is None and target.prices and usage.input_tokens:
        await transport.loaded("prices")
        from perdure.activities.providers import prices

        # An Azure deployment has any name, and the reply says which model is behind it. A Bedrock id
        # says more than the reply does: whether the region costs extra.
        models = (builder.model[:200], target.model)[:: -1 if target.prices == "aws" else 1]
        cost = prices.cost(target.prices, models, usage, builder.written_for_an_hour())
    return usage.replace(unpriced_requests=1) if cost is None else usage.replace(priced_usd=float(cost))


def _stated_cost(usage: JsonObject) -> float | None:
    """What OpenRouter says that a call cost. With the user's own key, its `cost` is only its fee."""
    parts = [usage.get("cost")]
    upstream = as_object(usage.get("cost_details")).get("upstream_inference_cost")
    if usage.get("is_byok") or (upstream and not parts[0]):
        parts = [parts[0] or 0, upstream or None]
    amounts = [part for part in parts if isinstance(part, int | float) and 0 <= part < math.inf]
    return sum(amounts) if len(amounts) == len(parts) else None
