"""A worker's health check says whether that worker can do work."""

import http.client
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from support.processes import eventually
from support.relay import free_ports

COMPOSE = Path(__file__).parents[2] / "docker-compose.yml"

APP = """
import gc, os, signal, threading, time
from perdure import Agent
from perdure.cli.commands import worker
from perdure.testing import scripted
from perdure.worker.pool import WorkerPool

def wait_for(path):
    while not os.path.exists(path):
        time.sleep(0.02)

def sabotage():
    wait_for("freeze")
    [pool] = [each for each in gc.get_objects() if type(each) is WorkerPool]
    pool._thread.loop.call_soon_threadsafe(wait_for, "thaw")
    wait_for("stop")
    for each, _ in pool._workers.values():
        pool._thread.submit(each.shutdown())

wait_for("start")
worker._ANSWER_SECONDS = 1
threading.Thread(target=sabotage, daemon=True).start()
agent = Agent("NAME", scripted("OK"))
"""


def health(port, seconds=30):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=seconds)
    try:
        connection.request("GET", "/health")
        answer = connection.getresponse()
        return f"{answer.status} {answer.read().decode().strip()}"
    except OSError:
        return "no answer"
    finally:
        connection.close()


def compose_check(port):
    """The exit code of the check in docker-compose.yml."""
    _, _, *args = yaml.safe_load(COMPOSE.read_text())["services"]["worker"]["healthcheck"]["test"]
    env = {**os.environ, "PERDURE_HEALTH_ADDRESS": f"127.0.0.1:{port}"}
    return subprocess.run([sys.executable, *args], env=env, capture_output=True).returncode


def test_a_worker_is_unhealthy_while_it_starts_is_frozen_or_does_not_poll(processes, write):
    write("app.py", APP)
    [port] = free_ports(1)
    worker = processes.start("-m", "perdure.cli", "worker", "app.py", PERDURE_HEALTH_ADDRESS=str(port))
    eventually(lambda: health(port) == "503 The worker is starting.")
    assert compose_check(port) == 1

    write("start", "")
    eventually(lambda: health(port) == "200 Healthy.")
    eventually(lambda: compose_check(port) == 0)

    worker.signal(signal.SIGSTOP)
    eventually(lambda: health(port, 0.2) == "no answer")
    worker.signal(signal.SIGCONT)

    write("freeze", "")
    eventually(lambda: health(port).startswith("503 The worker's event loop has not answered"))
    write("thaw", "")
    eventually(lambda: health(port) == "200 Healthy.")

    write("stop", "")
    eventually(lambda: health(port) == "503 The worker has stopped polling.")
    assert "Traceback" not in worker.output


@pytest.mark.parametrize("address", ["http://localhost:8081", "0", "70000", "localhost"])
def test_a_wrong_address_is_refused(cli, address):
    assert "must be a port or IP:PORT" in cli("worker", "app.py", "--health-address", address, code=3).stderr


def test_an_address_that_is_taken_is_refused(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = cli("worker", "app.py", "--health-address", taken.getsockname()[1], code=3)
    assert "Give each worker its own free IP:PORT" in result.stderr
