"""The stand-ins for a bad network, a failing store and a stock server do what other tests rely on."""

import socket

import pytest

from perdure import Agent, AgentRuntime
from perdure.activities.storage.blobs import Blobs
from perdure.core.errors import RunNotFoundError, StoreError
from perdure.testing import scripted
from support.network import Network
from support.processes import eventually
from support.servers import StockServer
from support.store import Store


def test_a_stalled_network_holds_bytes_both_ways_and_loses_none():
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        Network(f"127.0.0.1:{listener.getsockname()[1]}", 0.02) as network,
        socket.create_connection(("127.0.0.1", int(network.address.partition(":")[2])), 30) as near,
        listener.accept()[0] as far,
    ):
        with network.stalled():
            for end in (near, far):
                end.sendall(b"held")
                end.settimeout(0.1)
            for end in (near, far):
                with pytest.raises(TimeoutError):
                    end.recv(4)
                end.settimeout(30)

        assert (near.recv(4), far.recv(4)) == (b"held", b"held")


async def test_a_full_store_is_still_read_and_an_absent_one_is_not(tmp_path, monkeypatch):
    with Store(tmp_path / "bucket") as store:
        for name, value in store.env.items():
            monkeypatch.setenv(name, value)
        blobs = Blobs.at(store.env["PERDURE_PAYLOAD_STORE"])
        ref = await blobs.put("run", b"words")
        with store.failing("full"):
            assert await blobs.get(ref) == b"words"
            with pytest.raises(StoreError, match="No space"):
                await blobs.put("run", b"more")
        with store.failing("away"), pytest.raises(StoreError):
            await blobs.get(ref)

        assert (await blobs.keys("run"), await blobs.delete("run"), store.keys()) == ([ref.key], 1, [])


@pytest.mark.soak
def test_a_stock_server_counts_actions_and_forgets_closed_runs(tmp_path):
    with (
        StockServer(tmp_path / "server", retention_seconds=2) as server,
        AgentRuntime(address=server.address) as runtime,
    ):
        before = server.actions()
        handle = runtime.start(Agent("brief", scripted("Done.")), "Go")
        assert handle.wait().output == "Done."
        assert server.actions() >= before + 2

        def is_gone():
            try:
                runtime.handle(handle.workflow_id).get_status()
            except RunNotFoundError:
                return True

        assert eventually(is_gone)
