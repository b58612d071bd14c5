import asyncio
import concurrent.futures
import datetime
import socket
import urllib.request

import grpc
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from google.protobuf.duration_pb2 import Duration
from temporalio.api.enums.v1 import IndexedValueType
from temporalio.api.operatorservice.v1 import AddSearchAttributesRequest
from temporalio.api.workflowservice.v1 import RegisterNamespaceRequest

from perdure import UnavailableError
from perdure.core.errors import ConfigurationError
from perdure.worker import connection as connection_module
from perdure.worker.connection import connect
from perdure.worker.settings import Settings
from support.relay import Relay, eventually, free_ports, relay_worker, start

API_KEY = "the-right-api-key"


def certificate(folder):
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "temporal.test")])
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    signed = (
        x509.CertificateBuilder(
            name, name, key.public_key(), x509.random_serial_number(), now - day, now + day
        )
        .add_extension(x509.SubjectAlternativeName([x509.DNSName("temporal.test")]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    (folder / "cert.pem").write_bytes(signed.public_bytes(pem))
    (folder / "key.pem").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return (folder / "key.pem").read_bytes(), (folder / "cert.pem").read_bytes()


class Gate(grpc.GenericRpcHandler):
    """Stands in for a hosted Temporal: it wants an API key, and refuses the operator service."""

    def __init__(self, upstream):
        self.upstream = upstream

    def service(self, call):
        def forward(request, context):
            if dict(call.invocation_metadata).get("authorization") != f"Bearer {API_KEY}":
                context.abort(grpc.StatusCode.UNAUTHENTICATED, "no such key")
            if "OperatorService" in call.method:
                context.abort(grpc.StatusCode.PERMISSION_DENIED, "not for clients")
            try:
                return self.upstream.unary_unary(call.method)(request)
            except grpc.RpcError as error:
                context.abort(error.code(), error.details())

        return grpc.unary_unary_rpc_method_handler(forward)


@pytest.fixture
def hosted(shared_server, monkeypatch, tmp_path):
    key, cert = certificate(tmp_path)
    with grpc.insecure_channel(shared_server.address) as upstream:
        server = grpc.server(concurrent.futures.ThreadPoolExecutor(4), [Gate(upstream)])
        port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([(key, cert)], cert, True))
        server.start()
        monkeypatch.setenv("TEMPORAL_ADDRESS", f"127.0.0.1:{port}")
        monkeypatch.setenv("TEMPORAL_API_KEY", API_KEY)
        monkeypatch.setenv("TEMPORAL_TLS_SERVER_NAME", "temporal.test")
        monkeypatch.setenv("TEMPORAL_TLS_SERVER_CA_CERT_PATH", str(tmp_path / "cert.pem"))
        monkeypatch.setenv("TEMPORAL_TLS_CLIENT_CERT_PATH", str(tmp_path / "cert.pem"))
        monkeypatch.setenv("TEMPORAL_TLS_CLIENT_KEY_PATH", str(tmp_path / "key.pem"))
        yield
        server.stop(0).wait()


async def new_namespace(server, name):
    client = (await connect(Settings(address=server.address))).client
    request = RegisterNamespaceRequest(
        namespace=name, workflow_execution_retention_period=Duration(seconds=86400)
    )
    await client.workflow_service.register_namespace(request)
    return client


async def test_mutual_tls_and_an_api_key_get_through(hosted):
    connection = await connect()
    run = await connection.client.start_workflow("Relay", id="over-tls", task_queue="none")
    assert (await run.describe()).id == "over-tls"
    assert (connection.embedded, connection.indexed) == (False, True)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"TEMPORAL_API_KEY": "the-wrong-api-key"}, "refused the credentials.*TEMPORAL_API_KEY"),
        ({"TEMPORAL_TLS_SERVER_NAME": "other.test"}, "TLS certificate"),
        ({"TEMPORAL_TLS_CLIENT_CERT_PATH": "", "TEMPORAL_TLS_CLIENT_KEY_PATH": ""}, "TEMPORAL_TLS_"),
        ({"TEMPORAL_TLS": "false"}, "TEMPORAL_TLS=true"),
        ({"TEMPORAL_NAMESPACE": "absent"}, "no namespace 'absent'"),
    ],
)
async def test_a_refused_connection_gives_one_message(hosted, monkeypatch, capfd, changes, named):
    for name, value in changes.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ConfigurationError, match=named) as caught:
        await connect()
    assert "api-key" not in str(caught.value)
    assert "temporalio" not in "".join(capfd.readouterr())


async def test_a_closed_port_gives_one_message_and_no_log(capfd):
    address = f"127.0.0.1:{free_ports(1)[0]}"
    with pytest.raises(UnavailableError, match=f"{address}: the connection was refused"):
        await connect(Settings(address=address))
    assert capfd.readouterr() == ("", "")


async def test_a_server_that_never_answers_is_given_up_on(monkeypatch):
    monkeypatch.setattr(connection_module, "_RPC_TIMEOUT", datetime.timedelta(seconds=0.2))
    monkeypatch.setattr("perdure.worker.retries.OUTAGE_SECONDS", 0.5)
    with (
        socket.create_server(("127.0.0.1", 0)) as silent,
        pytest.raises(UnavailableError, match="no answer"),
    ):
        await connect(Settings(address=f"127.0.0.1:{silent.getsockname()[1]}"))


async def test_a_temporal_elsewhere_needs_a_named_store_before_anything_is_sent(monkeypatch):
    monkeypatch.delattr(connection_module, "Client")
    with pytest.raises(ConfigurationError, match="Set PERDURE_PAYLOAD_STORE"):
        await connect(Settings(address="temporal.invalid:7233"))


async def test_the_waiting_attribute_is_registered_where_it_is_missing(shared_server):
    await new_namespace(shared_server, "fresh")
    connection = await connect(Settings(address=shared_server.address, namespace="fresh"))
    assert connection.indexed

    async def waiting():
        return (await connection.client.count_workflows("PerdureWaiting = true")).count

    async with relay_worker(connection.client) as worker:
        run = await start(worker, "wait", "")
        assert await eventually(waiting) == 1
        await run.signal(Relay.tell, "go")
        assert await run.result() == "go"


async def test_an_attribute_that_cannot_be_registered_is_not_used(shared_server, hosted, monkeypatch):
    with monkeypatch.context() as direct:
        direct.setenv("TEMPORAL_TLS", "false")
        await new_namespace(shared_server, "locked")
    assert not (await connect(Settings(namespace="locked"))).indexed


@pytest.mark.parametrize("kind", ["KEYWORD", "INT"])
async def test_an_attribute_of_another_type_is_not_used(shared_server, kind):
    client = await new_namespace(shared_server, kind)
    attributes = {"PerdureWaiting": IndexedValueType.Value(f"INDEXED_VALUE_TYPE_{kind}")}
    await client.operator_service.add_search_attributes(
        AddSearchAttributesRequest(namespace=kind, search_attributes=attributes)
    )
    assert not (await connect(Settings(address=shared_server.address, namespace=kind))).indexed


def test_one_connection_serves_many_loops_after_its_own_has_closed(shared_server):
    connection = asyncio.run(connect(Settings(address=shared_server.address)))

    async def use(text):
        async with relay_worker(connection.client) as worker:
            return await (await start(worker, "shout", text * 40_000)).result()

    with concurrent.futures.ThreadPoolExecutor(3) as threads:
        answers = list(threads.map(lambda text: asyncio.run(use(text)), "abc"))
    assert answers == [text * 40_000 for text in "ABC"]


async def test_metrics_are_served_and_a_taken_port_is_named(shared_server):
    [port] = free_ports(1)
    for _ in range(2):
        await connect(Settings(address=shared_server.address, metrics_address=port))
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as page:
        assert b"temporal_request" in page.read()
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(ConfigurationError, match="METRICS"):
        await connect(Settings(address=shared_server.address, metrics_address=taken.getsockname()[1]))
