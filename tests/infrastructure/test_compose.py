"""The compose stack is checked as configuration only: these tests start no container."""

import json
import re
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest

from perdure.worker.embedded.download import conda_program
from perdure.worker.settings import Settings

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def services(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compose")  # Away from the developer's own .env.
    shutil.copy(ROOT / "docker-compose.yml", folder)
    compose = conda_program("docker-compose", "5.5.1", "docker-compose")
    output = subprocess.check_output(
        [compose, "--profile=*", "config", "--no-path-resolution", "--format=json"], cwd=folder, env={}
    )
    return json.loads(output)["services"]


def test_images_are_pinned_and_ports_are_on_loopback(services):
    images = [service["image"] for service in services.values() if "image" in service]
    images += re.findall(r"^FROM (\S+)", (ROOT / "Dockerfile").read_text(), re.MULTILINE)
    assert [image for image in images if not re.search(r":\d+\.\d+", image)] == []
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", ())} == {
        "127.0.0.1"
    }


def test_lasting_services_have_health_checks_and_mounted_files_exist(services):
    checked = {name for name, service in services.items() if "healthcheck" in service}
    assert checked == {"postgres", "temporal", "ui", "valkey", "worker", "gateway"}
    assert services["ui"]["profiles"] == ["ui"], "It has no login, so it starts only when asked for."
    mounts = [mount for service in services.values() for mount in service.get("volumes", ())]
    assert {(ROOT / mount["source"]).is_file() for mount in mounts if mount["type"] == "bind"} == {True}


def test_the_worker_keeps_payloads_on_a_volume_and_has_time_to_drain(services):
    worker = services["worker"]
    volumes = [mount["target"] for mount in worker["volumes"] if mount["type"] == "volume"]
    assert worker["environment"]["PERDURE_PAYLOAD_STORE"] in volumes
    minutes, seconds = map(int, re.findall(r"\d+", worker["stop_grace_period"]))
    assert minutes * 60 + seconds > Settings().drain_seconds


def test_workers_and_the_gateway_share_a_valkey_that_nothing_else_can_reach(services):
    assert {services[name]["environment"]["PERDURE_STREAM_URL"] for name in ("worker", "gateway")} == {
        "redis://valkey:6379"
    }
    assert not {"ports", "volumes"} & services["valkey"].keys()


def test_no_example_address_that_reaches_a_container_is_its_own_loopback(services):
    examples = dict(re.findall(r"^# (\w+)=(.*)", (ROOT / ".env.example").read_text(), re.MULTILINE))
    passed_on = [value for name, value in examples.items() if name not in services["worker"]["environment"]]
    assert [value for value in passed_on if re.search(r"localhost|127\.0\.0\.1", value)] == []
    assert "host.docker.internal" in str(services["worker"]["extra_hosts"])


def test_the_image_gets_every_source_folder():
    folders = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"][
        "package-dir"
    ].values()
    allowed = (ROOT / ".dockerignore").read_text()
    assert [folder for folder in folders if f"\n!{folder}" not in allowed] == []
