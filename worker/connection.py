"""Connect to Temporal, embedded or not, and to the payload store that goes with it."""

import asyncio
import contextlib
import functools
import itertools
import os
import threading
import time
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from google.protobuf.duration_pb2 import Duration
from temporalio.api.enums.v1 import IndexedValueType
from temporalio.api.namespace.v1 import NamespaceConfig
from temporalio.api.operatorservice.v1 import AddSearchAttributesRequest, ListSearchAttributesRequest
from temporalio.api.workflowservice.v1 import (
    CountWorkflowExecutionsRequest,
    DescribeNamespaceRequest,
    RegisterNamespaceRequest,
    UpdateNamespaceRequest,
)
from temporalio.client import Client
from temporalio.converter import DataConverter
from temporalio.runtime import LoggingConfig, PrometheusConfig, Runtime, TelemetryConfig, TelemetryFilter
from temporalio.service import GrpcCompression, KeepAliveConfig, RPCError, RPCStatusCode

from perdure.activities.backoff import delays
from perdure.activities.redaction import scrub_error
from perdure.activities.storage.background import in_background
from perdure.activities.storage.blobs import Blobs
from perdure.core.errors import ConfigurationError, PerdureError, UnavailableError, how_to_install
from perdure.core.names import WAITING_ATTRIBUTE
from perdure.worker import retries
from perdure.worker.converter import data_converter, open_blobs
from perdure.worker.embedded.lease import Lease
from perdure.worker.settings import Settings
from perdure.worker.target import TemporalTarget, find_target
from perdure.worker.telemetry.setup import CallerTrace

if TYPE_CHECKING:
    from perdure.worker.token_relay import TokenRelay

_RPC_TIMEOUT = timedelta(seconds=5)
_ACCEPT_SECONDS = 2
_KEEP_ALIVE = KeepAliveConfig(timeout_millis=35_000)
"""Outlasts a stall of 30 s, which would otherwise cut the connection and every request on it."""
_REGISTRATION_CHECKS = 8
_RETENTION = Duration(seconds=10 * 365 * 86400)
_REFUSED = (RPCStatusCode.UNAUTHENTICATED, RPCStatusCode.PERMISSION_DENIED)

_runtime_lock = threading.Lock()


@dataclass(frozen=True)
class Connection:
    """A Temporal client and its payload store, usable from any thread and event loop of this process."""

    client: Client
    blobs: Blobs
    settings: Settings
    embedded: bool
    ui_url: str | None
    """The root of Temporal's own web UI, if known."""
    indexed: bool
    """Whether the search attribute `PerdureWaiting` is registered. A run that sets it otherwise hangs."""
    _lease: Lease | None = field(default=None, repr=False)
    token_relay: "TokenRelay | None" = None
    """The server that `PERDURE_STREAM_URL` names."""

    @property
    def address(self) -> str:
        """The server's `host:port`."""
        return self.client.service_client.config.target_host

    async def close(self) -> None:
        """Stop keeping the embedded server alive. Closing twice is harmless."""
        if self.token_relay:
            self.token_relay.close()
        if self._lease is not None:
            self._lease.release()


async def connect(
    settings: Settings | None = None, *, client: Client | None = None, worker: bool = True
) -> Connection:
    """Connect to the configured Temporal server, or else to the embedded one.

    A user's own `client` replaces both. Raises `ConfigurationError` or `UnavailableError`. Metrics are
    served only with `worker`, so that a command which shares a worker's settings does not take its port.
    """
    settings = settings or Settings()
    if not worker:
        settings = settings.model_copy(update={"metrics_address": None})
    if not settings.stream_url:
        return await _connect(settings, client)
    try:
        from perdure.worker.token_relay import TokenRelay
    except ImportError:
        raise ConfigurationError(f"PERDURE_STREAM_URL needs an extra. {how_to_install('redis')}") from None
    connection = await _connect(settings, client)
    codec = connection.client.data_converter.payload_codec
    return replace(connection, token_relay=TokenRelay(settings.stream_url.get_secret_value(), codec))


async def _connect(settings: Settings, client: Client | None) -> Connection:
    target = TemporalTarget(client.service_client.config.target_host) if client else find_target(settings)
    ui_url = settings.temporal_ui or target.ui_url
    if not target.is_local and settings.payload_store is None:
        raise ConfigurationError(
            f"Temporal at {target.address} is not on this machine, so large payloads need a store that every "
            "worker and client can reach. Set PERDURE_PAYLOAD_STORE to a shared directory or s3://bucket/prefix."
        )
    if client:
        from perdure.worker.user_client import adapted

        client, blobs = adapted(client, settings)
        return Connection(client, blobs, settings, False, ui_url, await _index(client))
    blobs = open_blobs(settings)
    converter = data_converter(settings, blobs)
    runtime = core_runtime(settings)
    if target.address:
        client = await _dial(target, converter, runtime)
        await _check_namespace(client, target)
        return Connection(client, blobs, settings, False, ui_url, await _index(client))

    lease = await _lease(settings)
    try:
        client = await _dial_embedded(replace(target, address=lease.server.address), converter, runtime)
        return Connection(client, blobs, settings, True, ui_url, await _index(client), lease)
    except BaseException:
        lease.release()
        raise


def core_runtime(settings: Settings) -> Runtime:
    """The Temporal SDK `Runtime` that this process shares, which also serves its metrics."""
    with _runtime_lock:
        return _runtime(settings.metrics_address, os.getpid())


@functools.cache
def _runtime(metrics_address: str | None, pid: int) -> Runtime:
    """Create a runtime. `pid` is part of the cache key, because its threads do not survive a fork."""
    # Temporal Core warns of retries and failures that the Python side already reports more clearly.
    logs = LoggingConfig(filter=TelemetryFilter(core_level="ERROR", other_level="ERROR"))
    metrics = None
    if metrics_address:
        from perdure.worker.telemetry.metrics import BUCKETS

        metrics = PrometheusConfig(bind_address=metrics_address, histogram_bucket_overrides=BUCKETS)
    try:
        return Runtime(telemetry=TelemetryConfig(logging=logs, metrics=metrics))
    except (ValueError, RuntimeError) as error:
        raise ConfigurationError(
            f"Cannot serve metrics on {metrics_address}: {error}. "
            "Give each process its own free IP:PORT in PERDURE_METRICS_ADDRESS."
        ) from None


async def _lease(settings: Settings) -> Lease:
    """Wait for the server on a daemon thread, so that Ctrl-C need not wait for a download."""
    made = in_background(lambda: Lease(settings))
    try:
        return await asyncio.wrap_future(made)
    except asyncio.CancelledError:
        made.add_done_callback(
            lambda done: None if done.cancelled() or done.exception() else done.result().release()
        )
        raise


async def _dial(target: TemporalTarget, converter: DataConverter, runtime: Runtime) -> Client:
    """Connect. A server that takes connections is waited for, while a wrong address fails in seconds."""
    began, pauses = time.monotonic(), delays(0.1, 5)
    while True:
        try:
            return await _dial_once(target, converter, runtime)
        except (RuntimeError, ValueError, TimeoutError) as error:
            waited = time.monotonic() - began
            failure = _failure(target, str(error) or "timed out", waited)
            is_slow = isinstance(failure, UnavailableError) and waited < retries.OUTAGE_SECONDS
            if not (is_slow and await _takes_connections(target.address)):
                raise failure from None
        await asyncio.sleep(next(pauses))


async def _takes_connections(address: str) -> bool:
    try:
        place = urlsplit(f"//{address}")
        async with asyncio.timeout(_ACCEPT_SECONDS):
            _, writer = await asyncio.open_connection(place.hostname, place.port)
    except (OSError, ValueError):
        return False
    writer.close()
    return True


async def _dial_once(target: TemporalTarget, converter: DataConverter, runtime: Runtime) -> Client:
    async with asyncio.timeout(_RPC_TIMEOUT.total_seconds()):
        return await Client.connect(
            target.address,
            namespace=target.namespace,
            api_key=target.api_key,
            tls=target.tls,
            rpc_metadata=target.metadata,
            data_converter=converter,
            runtime=runtime,
            interceptors=[CallerTrace()],
            keep_alive_config=_KEEP_ALIVE,
            # On loopback, compression only costs both ends time.
            grpc_compression=GrpcCompression.NONE if target.is_local else GrpcCompression.GZIP,
        )


async def _dial_embedded(target: TemporalTarget, converter: DataConverter, runtime: Runtime) -> Client:
    """Connect, riding out a restart, and give the namespace its long retention."""
    deadline, pauses = time.monotonic() + retries.OUTAGE_SECONDS, delays(0.05, 1)
    while True:
        try:
            client = await _dial(target, converter, runtime)
            await _keep_for_years(client)
            return client
        except (ConfigurationError, UnavailableError, RPCError) as error:
            invalid = isinstance(error, RPCError) and error.status == RPCStatusCode.INVALID_ARGUMENT
            if invalid or time.monotonic() > deadline:
                raise ConfigurationError(
                    f"The embedded Temporal server at {target.address} cannot serve the namespace "
                    f"{target.namespace!r}: {error} See temporal/server.log in PERDURE_HOME."
                ) from None
            await asyncio.sleep(next(pauses))


async def _keep_for_years(client: Client) -> None:
    """Create the namespace if it is missing, and raise the default retention to ten years."""
    service, name = client.workflow_service, client.namespace
    if name != "default":
        # Describing it first would make the server cache, for a while, that it does not exist.
        request = RegisterNamespaceRequest(namespace=name, workflow_execution_retention_period=_RETENTION)
        try:
            await service.register_namespace(request, timeout=_RPC_TIMEOUT)
        except RPCError as error:
            if error.status != RPCStatusCode.ALREADY_EXISTS:
                raise
    found = await service.describe_namespace(DescribeNamespaceRequest(namespace=name), timeout=_RPC_TIMEOUT)
    # Any retention but the server's default of one day was somebody's choice.
    if found.config.workflow_execution_retention_ttl.seconds == 86400:
        config = NamespaceConfig(workflow_execution_retention_ttl=_RETENTION)
        await service.update_namespace(
            UpdateNamespaceRequest(namespace=name, config=config), timeout=_RPC_TIMEOUT
        )


async def _check_namespace(client: Client, target: TemporalTarget) -> None:
    request = DescribeNamespaceRequest(namespace=target.namespace)
    began = time.monotonic()
    try:
        await retries.retried(
            functools.partial(client.workflow_service.describe_namespace, request, timeout=_RPC_TIMEOUT),
            target.address,
            when=lambda error: error.status != RPCStatusCode.NOT_FOUND and retries.is_transient(error),
        )
    except RPCError as error:
        if error.status == RPCStatusCode.NOT_FOUND:
            raise ConfigurationError(
                f"Temporal at {target.address} has no namespace {target.namespace!r}. Correct "
                "TEMPORAL_NAMESPACE, or create it with `temporal operator namespace create`."
            ) from None
        detail = "Unauthenticated" if error.status in _REFUSED else error.message
        raise _failure(target, detail, time.monotonic() - began) from None


def _failure(target: TemporalTarget, detail: str, waited: float) -> PerdureError:
    """Turn Temporal Core's nested debug text into an error with a cause and a remedy."""
    said = detail.lower().replace(" ", "")
    start = "Check that it is running and that TEMPORAL_ADDRESS is right"
    kind: type[PerdureError] = ConfigurationError
    if "unauthenticated" in said or "permissiondenied" in said:
        cause = f"it refused the credentials for the namespace {target.namespace!r}"
        advice = "Check TEMPORAL_API_KEY or the client certificate, and TEMPORAL_NAMESPACE"
    elif "invalidcertificate" in said:
        cause = "its TLS certificate is not trusted, has expired or is for another name"
        advice = "Check TEMPORAL_TLS_SERVER_CA_CERT_PATH and TEMPORAL_TLS_SERVER_NAME"
    elif "connectionrefused" in said:
        kind = UnavailableError
        cause, advice = "the connection was refused", f"{start}, or unset that to use the embedded server"
    elif "dns" in said:
        cause, advice = "its name does not resolve", start
    elif "timedout" in said or "timeout" in said:
        kind, cause, advice = UnavailableError, f"no answer in {waited:.0f} s", start
    elif "exhausted" in said:
        kind, cause, advice = UnavailableError, "it is over its rate limit", "Try again later"
    else:
        cause = "the handshake failed" if "transport" in said else scrub_error(detail)[:200]
        advice = (
            "TLS is on: check the TEMPORAL_TLS_* variables, or set TEMPORAL_TLS=false if the server has none"
            if target.tls
            else "Check that this is its gRPC port, and set TEMPORAL_TLS=true if it needs TLS"
        )
    return kind(f"Cannot connect to Temporal at {target.address}: {cause}. {advice}.")


async def _index(client: Client) -> bool:
    """Whether the `PerdureWaiting` search attribute is known to be usable. It is registered if need be.

    False is always safe: the inbox also finds the approvals of runs that do not set the attribute.
    """
    client = retries.retrying(client)
    with contextlib.suppress(RPCError):
        return (await _can_search(client) or await _register(client)) and await _is_bool(client)
    return False


async def _register(client: Client) -> bool:
    """Add the attribute, and say whether searches know it soon afterwards."""
    request = AddSearchAttributesRequest(
        namespace=client.namespace,
        search_attributes={WAITING_ATTRIBUTE: IndexedValueType.INDEXED_VALUE_TYPE_BOOL},
    )
    try:
        await client.operator_service.add_search_attributes(request, retry=True, timeout=_RPC_TIMEOUT)
    except RPCError as error:
        if error.status != RPCStatusCode.ALREADY_EXISTS:
            raise
    for pause in itertools.islice(delays(0.1, 1), _REGISTRATION_CHECKS):
        if await _can_search(client):
            return True
        await asyncio.sleep(pause)
    return False


async def _is_bool(client: Client) -> bool:
    """Check the attribute's type, which a search does not."""
    request = ListSearchAttributesRequest(namespace=client.namespace)
    try:
        listed = await client.operator_service.list_search_attributes(
            request, retry=True, timeout=_RPC_TIMEOUT
        )
    except RPCError as error:
        # Hosted services hide the list. There, an operator created the attribute on purpose.
        return not retries.is_transient(error)
    return listed.custom_attributes.get(WAITING_ATTRIBUTE) == IndexedValueType.INDEXED_VALUE_TYPE_BOOL


async def _can_search(client: Client) -> bool:
    # The id keeps the count to one lookup in an index, however many runs there are.
    query = f"WorkflowId = 'perdure-probe' AND {WAITING_ATTRIBUTE} = true"
    request = CountWorkflowExecutionsRequest(namespace=client.namespace, query=query)
    try:
        await client.workflow_service.count_workflow_executions(request, retry=True, timeout=_RPC_TIMEOUT)
    except RPCError as error:
        if error.status != RPCStatusCode.INVALID_ARGUMENT:
            raise
        return False
    return True
