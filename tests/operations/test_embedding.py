import asyncio
import secrets
from contextlib import asynccontextmanager
from dataclasses import replace

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from temporalio.api.common.v1 import Payload
from temporalio.client import Client, WorkflowFailureError
from temporalio.contrib.opentelemetry import TracingInterceptor
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.converter import DataConverter, PayloadCodec
from temporalio.exceptions import CancelledError
from temporalio.worker import Replayer, Worker

from perdure import Agent, AsyncAgentRuntime, ConfigurationError
from perdure.temporal import PerdurePlugin, encryption_codec
from perdure.testing import calls, fails, scripted
from perdure.worker.connection import connect
from perdure.worker.embedded.lease import running_server
from perdure.worker.settings import Settings
from support.servers import namespace_on
from support.their_workflows import HandleTicket, Ticket

pytestmark = pytest.mark.usefixtures("perdure_env")


class Reversing(PayloadCodec):
    async def encode(self, payloads):
        return [
            Payload(metadata={"encoding": b"reversed"}, data=p.SerializeToString()[::-1]) for p in payloads
        ]

    async def decode(self, payloads):
        return [
            Payload.FromString(p.data[::-1]) if p.metadata["encoding"] == b"reversed" else p for p in payloads
        ]


def address():
    return Settings().address or running_server().address


@pytest.fixture
async def other_namespace():
    """A namespace apart from the tests that lack a codec. The embedded server makes one on request."""
    if Settings().address:
        with namespace_on(address()) as env:
            yield env["PERDURE_NAMESPACE"]
    else:
        await (await connect(Settings(namespace="coded"))).close()
        yield "coded"


@asynccontextmanager
async def their_worker(*plugins, **options):
    """Yields their client, and a way to start their workflow."""
    options.setdefault("namespace", Settings().namespace or "default")
    client = await Client.connect(address(), plugins=plugins, **options)
    queue = f"theirs-{secrets.token_hex(4)}"

    def start(agent, text="Refund A7"):
        return client.start_workflow(
            HandleTicket.run, Ticket(agent, text), id=secrets.token_hex(6), task_queue=queue
        )

    async with Worker(client, task_queue=queue, workflows=[HandleTicket]):
        yield client, start


async def waiting(runtime, theirs):
    async with asyncio.timeout(60):
        while (
            not (children := (await theirs.describe()).raw_description.pending_children)
            or not children[0].run_id
        ):
            await asyncio.sleep(0.05)
        run = runtime.handle(children[0].workflow_id)
        async for event in run.events():
            if event.approval:
                return run


async def test_an_agent_is_a_child_of_their_sandboxed_workflow_and_an_ordinary_run(shop):
    agents = shop.agent("embedded", approval=True), Agent("unpaid", scripted(fails(401)))
    async with their_worker(PerdurePlugin(*agents)) as (_, start), AsyncAgentRuntime(worker=False) as runtime:
        theirs = await start("embedded")
        run = await waiting(runtime, theirs)
        assert (await run.get_status()).tenant == "acme"
        await run.approve()
        result = await theirs.result()
        assert (result.output, result.total_tokens, result.workflow_id) == ("Refunded.", 45, run.workflow_id)
        assert [listed.workflow_id for listed in await runtime.runs(agent="embedded")] == [run.workflow_id]

        failed = await (await start("unpaid")).result()
        assert (failed.is_success, failed.stop_reason) == (False, "authentication")

        cancelled = await start("embedded")
        run = await waiting(runtime, cancelled)
        await cancelled.cancel()
        with pytest.raises(WorkflowFailureError) as caught:
            await cancelled.result()
        assert isinstance(caught.value.cause, CancelledError)
        assert (await run.get_status()).status == "CANCELLED"

        survivor = await start("embedded")
        await (await waiting(runtime, survivor)).cancel()
        assert (await survivor.result()).status == "CANCELLED"

    assert shop.ran.count("refund") == 1
    await Replayer(workflows=[HandleTicket], plugins=[PerdurePlugin()]).replay_workflow(
        await theirs.fetch_history()
    )


@pytest.mark.parametrize("codec", ["their own", "perdure's"])
async def test_their_converter_covers_the_agent_and_its_files_and_reads_a_large_answer(
    codec, shop, tmp_path, other_namespace
):
    shop.order, answer, keys = "mugs " * 20_000, "answer " * 20_000, {}
    if codec == "perdure's":
        keys = {"encryption_keys": secrets.token_hex(32)}
    converter = replace(
        pydantic_data_converter, payload_codec=encryption_codec(**keys) if keys else Reversing()
    )
    model = scripted(calls("find_order", order_id="A7"), calls("refund", order_id="A7", cents=5), answer)
    settings = {"payload_store": tmp_path, **keys}
    plugin = PerdurePlugin(shop.agent(name := f"coded{len(keys)}", approval=True, model=model), **settings)
    async with their_worker(plugin, data_converter=converter, namespace=other_namespace) as (client, start):
        async with AsyncAgentRuntime(client=client, worker=False, **settings) as runtime:
            theirs = await start(name)
            await (run := await waiting(runtime, theirs)).approve()
            assert (await theirs.result()).output == answer
            assert (await run.wait()).tool_calls[0].result["items"] == shop.order
        handles = theirs, client.get_workflow_handle(run.workflow_id)
        stored = [event.SerializeToString() for h in handles for event in (await h.fetch_history()).events]

    files = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert len(files) >= 2
    assert not [text for text in (b"Refund A7", b"mugs", b"answer ") if text in b"".join(stored + files)]


async def test_an_agent_served_elsewhere_is_found_by_name_and_joins_their_trace(monkeypatch, shop):
    (provider := TracerProvider()).add_span_processor(SimpleSpanProcessor(exporter := InMemorySpanExporter()))
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: provider)
    tracer = provider.get_tracer("theirs")
    async with (
        AsyncAgentRuntime(shop.agent("afar")),
        their_worker(PerdurePlugin(), interceptors=[TracingInterceptor(tracer)]) as (_, start),
    ):
        assert (await (await start("afar")).result()).output == "Refunded."
        spans = exporter.get_finished_spans()
        for agent, text, problem in [
            ("nobody", "Hi", "No worker serves an agent named"),
            ("afar", " ", "is empty"),
        ]:
            with pytest.raises(WorkflowFailureError) as caught:
                await (await start(agent, text)).result()
            assert problem in str(caught.value.cause)

    assert "invoke_agent afar" in [span.name for span in spans]
    assert len({span.context.trace_id for span in spans}) == 1


async def test_an_agent_that_cannot_be_served_stops_their_worker_with_the_reason(monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_BASE_URL"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(ConfigurationError, match="OPENAI_API_KEY"):
        async with their_worker(PerdurePlugin(Agent("keyless", "openai/gpt-4o"))):
            await asyncio.Event().wait()


async def test_a_plugin_that_is_missing_or_misplaced_or_would_not_encrypt_says_so():
    async with their_worker() as (client, start):
        with pytest.raises(WorkflowFailureError) as caught:
            await (await start("support")).result()
        assert "plugins=[PerdurePlugin" in str(caught.value.cause)
        with pytest.raises(ConfigurationError, match="not to the Worker"):
            Worker(client, task_queue="other", workflows=[HandleTicket], plugins=[PerdurePlugin()])
    plugin = PerdurePlugin(encryption_keys=secrets.token_hex(32))
    with pytest.raises(ConfigurationError, match="does not have those keys"):
        await Client.connect(address(), plugins=[plugin], data_converter=DataConverter.default)
