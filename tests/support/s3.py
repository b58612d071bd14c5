"""A real S3 server on loopback."""

import json
import subprocess
import time
from contextlib import contextmanager

from perdure.worker.embedded.download import conda_program
from support.relay import free_ports


@contextmanager
def seaweedfs(folder):
    """Run SeaweedFS with the bucket `runs`, and yield its address."""
    import boto3
    from botocore.config import Config

    user = {"name": "test", "credentials": [{"accessKey": "test", "secretKey": "test-secret"}]}
    (folder / "s3.json").write_text(json.dumps({"identities": [{**user, "actions": ["Admin"]}]}))
    flags = [f"-{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = free_ports(len(flags))
    log = (folder / "weed.log").open("wb")
    server = subprocess.Popen(
        [
            *(conda_program("seaweedfs", "4.18", "weed"), "server", "-dir=.", "-s3", "-s3.config=s3.json"),
            *("-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-s3.port.iceberg=0"),
            *("-master.volumeSizeLimitMB=64", "-volume.max=30", "-volume.minFreeSpace=0"),
            *("-master.peers=none", "-master.electionTimeout=1s"),
            *(f"{flag}={port}" for flag, port in zip(flags, ports, strict=True)),
        ],
        cwd=folder,
        # A new master takes 15 s to add any volume after its first.
        env={"WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"},
        stdout=log,
        stderr=log,
    )
    url = f"http://127.0.0.1:{ports[0]}"
    try:
        client = boto3.Session("test", "test-secret", region_name="us-east-1").client(
            "s3", endpoint_url=url, config=Config(retries={"total_max_attempts": 1})
        )
        deadline = time.monotonic() + 90
        while True:
            try:
                if not client.list_buckets()["Buckets"]:
                    client.create_bucket(Bucket="runs")
                client.put_object(Bucket="runs", Key="ready", Body=b"ready")
                break
            except Exception:
                if server.poll() is not None or time.monotonic() > deadline:
                    raise
                time.sleep(0.1)
        yield url
    finally:
        server.kill()
        server.wait()
        log.close()
