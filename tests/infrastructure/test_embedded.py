import asyncio
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from itertools import product
from pathlib import Path

import httpx2
import pytest
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest

from perdure.core.errors import ConfigurationError
from perdure.worker.connection import connect
from perdure.worker.embedded.lease import running_server
from perdure.worker.embedded.locks import Lock, is_held
from perdure.worker.settings import Settings
from support.relay import Relay, eventually, relay_worker, start

CLIENT = """
import os, signal, subprocess, sys
from perdure.worker.embedded.lease import Lease
from perdure.worker.settings import Settings

signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits it as ignored.
lease = Lease(Settings())
if "children" in sys.argv:
    subprocess.Popen(["cat"], close_fds=False)
    if os.fork() == 0:
        sys.stdin.read()
        os._exit(0)
try:
    print(lease.server.pid, flush=True)
    sys.stdin.read()
except KeyboardInterrupt:
    print("interrupted", flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def client_process():
    started = []

    def spawn(*arguments):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [sys.executable, "-c", CLIENT, *arguments]
        started.append(subprocess.Popen(command, text=True, start_new_session=True, **pipes))
        return started[-1]

    yield spawn
    for process in started:
        process.stdin.close()
        process.kill()
        process.wait()


def stopped(settings):
    return not is_held(settings.home / "temporal" / "server.lock") and running_server(settings) is None


async def test_processes_share_one_server_which_stops_after_the_last_is_killed(client_process):
    settings = Settings()
    clients = [client_process("children") for _ in range(3)]
    pids = {int(client.stdout.readline()) for client in clients}
    assert pids == {running_server(settings).pid}

    for client in clients:
        client.kill()  # Their forked children and subprocesses live on, reading stdin.
    await eventually(lambda: stopped(settings))


async def test_the_server_outlives_its_starters_ctrl_c_and_holds_none_of_its_pipes(client_process):
    starter = client_process()
    pid = int(starter.stdout.readline())
    connection = await connect()
    os.killpg(starter.pid, signal.SIGINT)
    assert starter.stdout.readline() == "interrupted\n"
    assert starter.communicate(timeout=60) == ("", "")

    assert (await connection.client.count_workflows()).count == 0
    assert running_server().pid == pid
    await connection.close()


async def test_a_killed_server_or_keeper_comes_back_on_its_port_and_the_run_goes_on():
    connection = await connect()
    run = await connection.client.start_workflow(
        Relay.run, args=["wait", ""], id="run", task_queue="unserved"
    )
    for victim in ("pid", "keeper_pid"):
        before = running_server()
        os.kill(getattr(before, victim), signal.SIGKILL)
        after = await eventually(lambda: (now := running_server()) and now.pid != before.pid and now)  # noqa: B023
        assert after.address == connection.address

    await run.signal(Relay.tell, "still here")
    async with relay_worker(connection.client, "unserved"):
        assert await run.result() == "still here"
    await connection.close()


@pytest.mark.soak
async def test_a_client_arriving_during_shutdown_finds_its_runs_even_if_the_port_is_gone(tmp_path):
    settings = Settings(home=tmp_path / "odd ?#% name é")
    first = await connect(settings)
    await first.client.start_workflow("Relay", id="kept", task_queue="unserved")
    server = running_server(settings)
    os.kill(server.pid, signal.SIGSTOP)  # So that the shutdown lasts long enough to arrive in.
    await first.close()
    await first.close()
    await eventually(lambda: is_stopping(settings))

    second = await connect(settings)
    assert running_server(settings).pid != server.pid
    assert (await second.client.get_workflow_handle("kept").describe()).id == "kept"
    await second.close()

    os.kill(running_server(settings).keeper_pid, signal.SIGKILL)
    await eventually(lambda: stopped(settings))
    with socket.create_server(("127.0.0.1", int(server.address.split(":")[1]))):
        third = await connect(settings)
    assert third.address != server.address
    assert (await third.client.get_workflow_handle("kept").describe()).id == "kept"
    await third.close()


async def is_stopping(settings):
    # A lingering keeper also holds this lock, but only for an instant.
    for _ in range(5):
        if not is_held(settings.home / "temporal" / "clients.lock"):
            return stopped(settings)
        await asyncio.sleep(0.03)
    return True


@pytest.mark.parametrize("namespace", ["default", "billing"])
async def test_the_server_is_private_indexed_and_keeps_runs_for_years(shared_server, namespace):
    home = shared_server.database.parents[1]
    connection = await connect(Settings(home=home, namespace=namespace))
    async with relay_worker(connection.client) as worker:
        assert await (await start(worker, "shout", "hi")).result() == "HI"
    found = await connection.client.workflow_service.describe_namespace(
        DescribeNamespaceRequest(namespace=namespace)
    )

    assert found.config.workflow_execution_retention_ttl.ToTimedelta().days > 5 * 365
    assert connection.embedded and connection.indexed
    assert (
        shared_server.database.stat().st_mode & 0o077
        == shared_server.database.parent.stat().st_mode & 0o077
        == 0
    )
    subprocess.run(["git", "init", "-q", home], check=True)
    assert subprocess.check_output(["git", "-C", home, "status", "--porcelain"]) == b""
    await connection.close()


@pytest.mark.skipif(sys.platform != "linux", reason="It reads the server's ports from /proc.")
def test_no_port_of_the_server_gives_a_browser_any_run(shared_server):
    sockets = {os.readlink(each) for each in Path(f"/proc/{shared_server.pid}/fd").iterdir()}
    rows = (line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:])
    ports = [int(row[1][-4:], 16) for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets]
    statuses = set()
    for port, host, path in product(
        ports, ("127.0.0.1", "localhost", "rebound.test"), ("", "api/v1/namespaces")
    ):
        with suppress(httpx2.TransportError):  # A gRPC port, which no browser can speak to.
            url, headers = f"http://127.0.0.1:{port}/{path}", {"Host": f"{host}:{port}"}
            statuses.add(httpx2.get(url, headers=headers, trust_env=False).status_code)

    assert statuses == {403, 404}


async def test_a_file_from_another_server_version_is_left_alone():
    folder = Settings().folder("temporal")
    (folder / "temporal.db").write_bytes(b"runs")
    (folder / "version.json").write_text('{"server": "1.2.3"}')
    with pytest.raises(ConfigurationError, match=r"Server 1\.2\.3.*PERDURE_TEMPORAL_BIN"):
        await connect()
    assert (folder / "temporal.db").read_bytes() == b"runs"


async def test_a_damaged_file_is_reported_and_kept_but_a_half_made_one_is_replaced():
    folder = Settings().folder("temporal")
    (folder / "temporal.db").write_bytes(b"damaged" * 1000)
    with pytest.raises(ConfigurationError, match=r"(?s)did not start.*not a database"):
        await connect()
    assert (folder / "temporal.db").read_bytes() == b"damaged" * 1000

    (folder / "creating").touch()
    await (await connect()).close()
    assert not (folder / "creating").exists()


async def test_a_cancelled_connect_does_not_keep_the_server():
    settings = Settings()
    connecting = asyncio.create_task(connect(settings))
    await eventually((settings.home / "temporal" / "keeper.lock").exists)
    connecting.cancel()
    await eventually(running_server)
    with Lock(settings.home / "temporal" / "clients.lock") as lock:
        await eventually(lambda: lock.take(shared=False))
    assert connecting.cancelled()


@pytest.mark.parametrize("binary", ["absent/temporal", sys.executable])
async def test_a_wrong_binary_is_named(binary):
    with pytest.raises(ConfigurationError, match="PERDURE_TEMPORAL_BIN"):
        await connect(Settings(temporal_bin=binary))
