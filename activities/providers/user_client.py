"""Send requests through a client that the user made with the `openai` or `anthropic` package.

Such a client runs the user's code, in token callbacks and hooks. So an async one runs on the user's event
loop and a sync one on a thread, and only the response's bytes come back to the worker's loop.
"""

import asyncio
import inspect
import json
import re
import sys
import threading
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any
from weakref import WeakKeyDictionary

from perdure.activities.providers.http_errors import ErrorStatus, read_error, read_error_async
from perdure.activities.redaction import remember, remember_for_now
from perdure.activities.tools import executor
from perdure.activities.tools.function import ToolError
from perdure.activities.tools.network.credentials import is_harmless, secret_parts
from perdure.activities.tools.python.fingerprints import variant_of
from perdure.activities.tools.python.holdings import lookup_credentials
from perdure.core.base import digest
from perdure.core.errors import ConfigurationError, DefinitionError
from perdure.core.model import ModelFailure

_SECRET = re.compile(r"(key|token|secret)$")
_SIGN_IN = re.compile(r"(provider|credentials|identity|middleware)$")
"""Names of a client's attributes that hold a function or an object that signs in."""
_LASTING = (ConfigurationError, ToolError, LookupError, TypeError, ValueError, ImportError)
_CLOUDS = {"Bedrock": "aws", "Vertex": "google"}
"""The provider in genai-prices, by a word in the client's class name."""

_identities: WeakKeyDictionary[Any, tuple[tuple[str, ...], str]] = WeakKeyDictionary()
"""Each client's credentials and variant when it was first seen, since using it changes what it holds."""
_unfinished: set[asyncio.Future[None]] = set()
_is_ours: ContextVar[bool] = ContextVar("perdure_model_request", default=False)


class UserClient:
    """An OpenAI, Azure or Anthropic client, sync or async, as an `Endpoint` holds it."""

    # An endpoint's fingerprint takes in every slot but a private one, which holds connections.
    __slots__ = ("__client", "base_url", "credentials", "package", "prices", "variant")

    def __init__(self, client: Any) -> None:
        classes = type(client).__mro__
        packages = {each.__module__.partition(".")[0] for each in classes} & {"openai", "anthropic"}
        if not packages or not hasattr(client, "post"):
            raise DefinitionError(
                "An Endpoint's `client` must be a client of the openai or anthropic package, such as "
                f"AzureOpenAI(...) or AnthropicBedrock(...), not {type(client).__name__}."
            )
        self.package, self.base_url = packages.pop(), str(client.base_url)
        names = " ".join(each.__name__ for each in classes)
        self.prices = next((prices for word, prices in _CLOUDS.items() if word in names), "")
        if client not in _identities:
            _identities[client] = _identity(client)
            _add_hooks(client)
        self.credentials, self.variant = _identities[client]
        self.__client = client

    async def post(
        self, path: str, body: bytes, headers: Mapping[str, str], idle_seconds: float
    ) -> AsyncGenerator[bytes]:
        """Yield the body of a successful response. Raises `ErrorStatus`, `OSError` or `ModelFailure`."""
        loop = asyncio.get_running_loop()
        arrived: asyncio.Queue[bytes | None] = asyncio.Queue()
        options = {
            "headers": {"Accept-Encoding": "identity", **headers},
            "max_retries": 0,
            "follow_redirects": False,
            # A thread cannot be stopped while it waits, so it gives up soon after the attempt has.
            "timeout": sys.modules[self.package].Timeout(idle_seconds + 1, connect=20.0),
        }
        request = _Request(
            self.__client,
            self.package,
            "/v1" * (self.package == "anthropic") + path,
            body,
            options,
            lambda data: loop.call_soon_threadsafe(arrived.put_nowait, data),
        )
        _unfinished.add(task := asyncio.ensure_future(request.run()))
        task.add_done_callback(_unfinished.discard)
        task.add_done_callback(lambda _: arrived.put_nowait(None))
        try:
            while (data := await arrived.get()) is not None:
                yield data
            if request.error:
                raise request.error
        finally:
            request.is_abandoned.set()
            task.cancel()


class _Request:
    """One request on a user's client. It hands each chunk to `emit`, and leaves any failure in `error`."""

    def __init__(
        self,
        client: Any,
        package: str,
        path: str,
        body: bytes,
        options: dict[str, Any],
        emit: Callable[[bytes], object],
    ) -> None:
        self._client, self._module = client, sys.modules[package]
        self._path, self._body, self._options, self._emit = path, body, options, emit
        self._is_async = inspect.iscoroutinefunction(client.post)
        self._was_answered = False
        self.is_abandoned = threading.Event()
        self.error: Exception | None = None

    async def run(self) -> None:
        # An exception raised into the thread could leave the client's connection pool locked.
        executor.interruptible.set(False)
        try:
            if not self._is_async:
                await executor.run_user(self._read, is_async=False)
            elif executor.current_execution.get(None):
                await executor.run_user(self._read_async, is_async=True)
            else:
                await self._read_async()
        except Exception as error:
            self.error = self._translated(error)

    def _read(self) -> None:
        _is_ours.set(True)
        with self._post(self._module.Stream, _pass_on) as stream:
            self._answered()
            for data in stream.response.iter_bytes():
                if self.is_abandoned.is_set():
                    return
                self._emit(data)

    async def _read_async(self) -> None:
        _is_ours.set(True)
        async with await self._post(self._module.AsyncStream, _pass_on_async) as stream:
            self._answered()
            async for data in stream.response.aiter_bytes():
                self._emit(data)

    def _post(self, stream_class: Any, middleware: Callable[..., Any]) -> Any:
        client = self._client
        if self._module.__name__ == "anthropic" and isinstance(
            client, self._module.AnthropicBedrock | self._module.AsyncAnthropicBedrock
        ):
            # With any middleware, this client turns AWS's binary frames into server-sent events.
            client = client.with_middleware(middleware)
        # The cloud clients move the model's name from the body to the URL, so they need it decoded.
        return client.post(
            self._path,
            cast_to=object,
            body=json.loads(self._body),
            options=self._options,
            stream=True,
            stream_cls=stream_class[object],
        )

    def _answered(self) -> None:
        self._was_answered = True
        if not self.is_abandoned.is_set():
            self._emit(b"")

    def _translated(self, error: Exception) -> Exception:
        if isinstance(error, self._module.APIStatusError):
            return ErrorStatus(error.status_code, error.response.headers, error.response.content)
        if self._was_answered or isinstance(error, self._module.APIConnectionError):
            cause = error.__cause__ or error
            return ConnectionError(str(cause) or type(cause).__name__)
        why = f"Its client could not sign in: {error!r}"
        return ModelFailure("authentication" if isinstance(error, _LASTING) else "unavailable", why)


def _pass_on(request: Any, send: Callable[[Any], Any]) -> Any:
    return send(request)


async def _pass_on_async(request: Any, send: Callable[[Any], Any]) -> Any:
    return await send(request)


def _add_hooks(client: Any) -> None:
    """Watch the client's HTTP traffic, which is the only place that shows the tokens that it sends.

    The hooks do nothing during the user's own requests.
    """
    is_async = inspect.iscoroutinefunction(client.post)
    hooks = (_on_request_async, _on_response_async) if is_async else (_on_request, _on_response)
    for event, hook in zip(("request", "response"), hooks, strict=True):
        if hook not in (known := client._client.event_hooks[event]):
            known.append(hook)


def _on_request(request: Any) -> None:
    if _is_ours.get():
        _mask(request.headers, remember_for_now)


def _on_response(response: Any) -> None:
    if _is_ours.get():
        read_error(response)


async def _on_request_async(request: Any) -> None:
    _on_request(request)


async def _on_response_async(response: Any) -> None:
    if _is_ours.get():
        await read_error_async(response)


def _mask(headers: Mapping[str, Any], keep: Callable[[str], str]) -> None:
    for name, value in headers.items():
        for part in secret_parts(name, value) if isinstance(value, str) else ():
            keep(part)


def _identity(client: Any) -> tuple[tuple[str, ...], str]:
    """What says whose client this is, and a finer fingerprint. Its secrets are marked on the way."""
    held = dict(vars(client))
    if held.get("_api_key_provider"):
        del held["api_key"]  # The latest of that function's answers.
    http = held["_client"]
    literals = {
        name: v for name, v in held.items() if isinstance(v, str) and name not in ("_platform", "_version")
    }
    for name, value in literals.items():
        if _SECRET.search(name):
            remember(value)
    extras = {**http.headers, **held["_custom_headers"], **held["_custom_query"]}
    _mask(extras, remember)
    remember(str(held["_custom_query"].get("code", "")))  # The key of an Azure Function.
    literals |= {
        name: value for name, value in extras.items() if isinstance(value, str) and not is_harmless(name)
    }
    signers = [value for name, value in held.items() if value and _SIGN_IN.search(name)]
    hooks = [hook for hook in http.event_hooks["request"] if hook not in (_on_request, _on_request_async)]
    signers += [http.auth, *hooks]
    credentials = (
        str(client.base_url),
        *(f"{name}: {value}" for name, value in literals.items()),
        *(lookup_credentials(part) for signer in signers for part in _parts(signer)),
    )
    return credentials, digest(*credentials, *map(variant_of, signers))


def _parts(signer: Any) -> Iterator[Any]:
    """The functions and objects of a way to sign in, which may be a tuple of them."""
    yield from filter(None, signer if isinstance(signer, tuple) else (signer,))
