"""Speak the gateway's wire as a client in any language would, and run real gateways."""

import json
import secrets

import httpx2

from support.processes import eventually

OBJECT = {"type": "object"}


def agent(name="desk", *tools, model="openai/test", **fields):
    """An agent config. A tool is a name, or its own config."""
    listed = [tool(each) if isinstance(each, str) else each for each in tools]
    return {"name": name, "model": model, **({"tools": listed} if listed else {}), **fields}


def tool(name, **fields):
    return {"name": name, "description": "A tool.", "inputSchema": OBJECT, "toolType": "worker", **fields}


def unique(name):
    """Agents are deployed by name for the whole server, which tests share."""
    return f"{name}_{secrets.token_hex(4)}"


def start_gateway(processes, *args, **env):
    """A `perdure gateway` process, on a free port unless `args` name one. `connect` waits for it."""
    return processes.start("-m", "perdure.cli", "gateway", "--port", "0", *args, **env)


def connect(process, **options):
    return Wire(process.line("Gateway at"), **options)


class Wire(httpx2.Client):
    def __init__(self, url, **options):
        super().__init__(base_url=url, trust_env=False, verify=False, timeout=60, **options)
        self.url = url

    def ok(self, method, path, body=None, **params):
        response = self.request(method, f"/api{path}", json=body, params=params)
        assert response.is_success, response.text
        return (
            response.json()
            if "json" in response.headers.get("content-type", "") and response.text
            else response.text
        )

    def refused(self, path, body=None, method="POST", status=400):
        """The error that a request gets."""
        response = self.request(method, f"/api{path}", json=body)
        assert (response.status_code, response.json()["status"]) == (status, status), response.text
        return response.json()["error"]

    def start(self, config, prompt="Go", **fields):
        return self.ok("POST", "/agent/start", {"agentConfig": config, "prompt": prompt, **fields})[
            "executionId"
        ]

    def status(self, run):
        return self.ok("GET", f"/agent/{run}/status")

    def ended(self, run):
        return eventually(lambda: (status := self.status(run))["isComplete"] and status)

    def waiting(self, run):
        return eventually(lambda: self.status(run).get("pendingTool"))

    def poll(self, name, **params):
        return self.ok("GET", f"/tasks/poll/batch/{name}", **params)

    def take(self, name, **params):
        return eventually(lambda: self.poll(name, timeout=1000, **params))[0]

    def finish(self, task, output=None, status="COMPLETED", **fields):
        ids = {key: task[key] for key in ("taskId", "workflowInstanceId")}
        self.ok("POST", "/tasks/update-v2", {**ids, "status": status, "outputData": output, **fields})

    def register(self, name, **fields):
        self.ok("PUT", "/metadata/taskdefs", {"name": name, "retryDelaySeconds": 0, **fields})

    def events(self, run, after=None):
        headers = {} if after is None else {"Last-Event-ID": str(after)}
        with self.stream("GET", f"/api/agent/stream/{run}", headers=headers) as response:
            assert response.status_code == 200
            frame = {}
            for line in response.iter_lines():
                if line:
                    field, _, value = line.partition(":")
                    frame[field] = value
                elif "data" in frame:
                    data = json.loads(frame.pop("data"))
                    assert (str(data["id"]), data["type"]) == (frame["id"], frame["event"])
                    yield data
