"""The tasks of one agent: a model call, or a loop of model calls, approvals and tools."""

from perdure.adapters.conductor.schema import present
from perdure.adapters.conductor.workflow_def import blocks, scripts
from perdure.adapters.conductor.workflow_def.blocks import Task, inline, output, ref, task
from perdure.core.base import JsonObject

_READ_DECISION = (
    "A person was asked to approve an action. Say whether their reply approves it. If in doubt, it does not. "
    'Reply with JSON only: {"approved": true or false, "reason": "<their reason, if any>"}'
)
_PICK_TOOLS = (
    "Choose at most {most} of the listed tools that may help with the request. "
    'Reply with JSON only: {{"tools": ["<name>"]}}'
)
_HTTP_SECONDS = 30


class LoopPlan:
    """Builds the Conductor tasks of a single agent from its AgentConfig."""

    def __init__(self, config: JsonObject) -> None:
        self._config, self._name = config, blocks.identifier(config["name"])
        self._tools: list[JsonObject] = config.get("tools", [])
        self._gated = [tool["name"] for tool in self._tools if tool.get("approvalRequired")]
        self._mcp_config: JsonObject = {}

    def build(self) -> tuple[list[Task], JsonObject]:
        """The tasks, and the workflow's outputs."""
        config, name = self._config, self._name
        prompt = blocks.user(ref("workflow.input.prompt"), media=ref("workflow.input.media"))
        messages, options = (
            [*blocks.system(config.get("instructions", "")), prompt],
            blocks.model_options(config),
        )
        if not self._tools:
            llm = blocks.chat(f"{name}_llm", config, messages, **options)
            return [llm], _answer(llm)

        discovery = self._discovery()
        self._mcp_config = {"mcpConfig": output(discovery[-1], "result.mcpConfig")} if discovery else {}
        tools = output(discovery[-1], "result.tools") if discovery else blocks.literal(self._declared())
        messages += [{"role": "system", "message": blocks.variable("_human_feedback")}] if self._gated else []
        llm = blocks.chat(f"{name}_llm", config, messages, **{"temperature": 0, **options}, tools=tools)
        calls = output(llm, "toolCalls")
        work = self._approval(calls) if self._gated else self._chain(name, calls)
        has_calls = scripts.script(scripts.HAS_CALLS)
        router = blocks.switch(
            f"{name}_tool_router", has_calls, {"toolCalls": calls}, {"tool_call": work}, []
        )
        condition = scripts.while_calling(f"{name}_loop", f"{name}_llm", config["maxTurns"])
        start = blocks.assign(
            f"{name}_init_state", _agent_state={}, **({"_human_feedback": ""} if self._gated else {})
        )
        tasks = [*discovery, start, blocks.repeat(f"{name}_loop", condition, llm, [llm, router])]
        return tasks, _answer(llm) | {"rejectionReason": blocks.variable("rejectionReason")}

    def _of_type(self, kind: str) -> list[JsonObject]:
        return [tool for tool in self._tools if tool["toolType"] == kind]

    def _declared(self) -> list[JsonObject]:
        return [
            {"name": tool["name"], "type": "HTTP" if tool["toolType"] == "http" else "SIMPLE"}
            | {"description": tool["description"], "inputSchema": tool["inputSchema"]}
            | present(outputSchema=tool.get("outputSchema"))
            for tool in self._tools
            if tool["toolType"] != "mcp"
        ]

    def _chain(self, prefix: str, calls: str) -> list[Task]:
        """Tasks that run a turn's tool calls in parallel, then merge their state updates."""
        enrich = inline(
            f"{prefix}_enrich_tools",
            scripts.ENRICH,
            {"toolCalls": calls, "agentState": blocks.variable("_agent_state"), **self._mcp_config},
            workers=[tool["name"] for tool in self._of_type("worker")],
            http={tool["name"]: _request(tool) for tool in self._of_type("http")},
            gated=self._gated,
        )
        fork = task(
            f"{prefix}_fork",
            "FORK_JOIN_DYNAMIC",
            {key: output(enrich, f"result.{key}") for key in ("dynamicTasks", "dynamicTasksInputs")},
            dynamicForkTasksParam="dynamicTasks",
            dynamicForkTasksInputParamName="dynamicTasksInputs",
        )
        join = task(f"{prefix}_fork_join", "JOIN", {})
        inputs = {"currentState": blocks.variable("_agent_state"), "joinOutput": output(join, "")}
        merge = inline(f"{prefix}_merge_state", scripts.MERGE_STATE, inputs)
        keep = blocks.assign(f"{prefix}_set_state", _agent_state=output(merge, "result.mergedState"))
        return [enrich, fork, join, merge, keep]

    def _approval(self, calls: str) -> list[Task]:
        name = self._name
        check = inline(
            f"{name}_check_approval", scripts.CHECK_APPROVAL, {"tool_calls": calls}, gated=self._gated
        )
        needed, direct = output(check, "result.needs_approval"), self._chain(f"{name}_direct", calls)
        return [
            check,
            blocks.branch(f"{name}_approval_gate", needed, "needs_approval", self._decision(calls), direct),
        ]

    def _decision(self, calls: str) -> list[Task]:
        """Tasks that ask a person for approval, then run the calls or end the workflow."""
        prefix = f"{self._name}_approval"
        human = task(f"{prefix}_human", "HUMAN", {"tool_calls": calls})
        read = inline(f"{prefix}_validate", scripts.VALIDATE_APPROVAL, {"human_output": output(human, "")})
        asked = [*blocks.system(_READ_DECISION), blocks.user(output(read, "result.raw"))]
        normalizer = blocks.chat(f"{prefix}_normalizer", self._config, asked, temperature=0, jsonOutput=True)
        unclear = output(read, "result.needs_normalize")
        normalize = blocks.branch(f"{prefix}_normalize_switch", unclear, "needs_normalize", [normalizer], [])
        inputs = {"validated": output(read), "normalized": output(normalizer)}
        check = inline(f"{prefix}_check", scripts.DECIDE_APPROVAL, inputs)

        reason = output(check, "result.reason")
        inputs = {"reason": reason, "extra": output(check, "result.extra")}
        feedback = inline(f"{prefix}_format_feedback", scripts.FEEDBACK, inputs)
        store = blocks.assign(f"{prefix}_store_feedback", _human_feedback=output(feedback))
        approved = [feedback, store, *self._chain(f"{self._name}_approved", calls)]
        ending = {"result": None, "finishReason": "rejected", "rejectionReason": reason}
        rejected = [
            blocks.assign(f"{prefix}_reject_output", rejectionReason=reason),
            task(
                f"{prefix}_reject", "TERMINATE", {"terminationStatus": "COMPLETED", "workflowOutput": ending}
            ),
        ]
        route = blocks.branch(
            f"{prefix}_route", output(check, "result.approved"), "approved", approved, rejected
        )
        return [human, read, normalize, check, route]

    def _discovery(self) -> list[Task]:
        """Tasks that list the MCP servers' tools, and let the model choose if there are too many."""
        name, entries = self._name, [tool["config"] for tool in self._of_type("mcp")]
        if not entries:
            return []
        most = min(entry["max_tools"] for entry in entries)
        servers = _distinct_servers(entries)
        listings = [
            task(
                f"{name}_list_mcp_{number}",
                "LIST_MCP_TOOLS",
                {key: server[key] for key in ("mcpServer", "headers")},
            )
            for number, server in enumerate(servers)
        ]
        prepare = inline(
            f"{name}_mcp_prepare",
            scripts.MCP_PREPARE,
            {"discovered": [output(listing, "tools") for listing in listings]},
            declared=self._declared(),
            servers=servers,
            most=most,
        )
        request = f"Tools:\n{output(prepare, 'result.catalog')}\n\nRequest:\n{ref('workflow.input.prompt')}"
        asked = [*blocks.system(_PICK_TOOLS.format(most=most)), blocks.user(request)]
        pick = blocks.chat(f"{name}_mcp_filter", self._config, asked, temperature=0, jsonOutput=True)
        threshold = blocks.branch(
            f"{name}_mcp_threshold", output(prepare, "result.needsFilter"), "filter", [pick], []
        )
        inputs = {key: output(prepare, f"result.{key}") for key in ("tools", "mcpConfig")}
        resolve = inline(
            f"{name}_mcp_resolve", scripts.MCP_RESOLVE, inputs | {"chosen": output(pick)}, most=most
        )
        return [*listings, prepare, threshold, resolve]


def _answer(llm: Task) -> JsonObject:
    return {key: output(llm, key) for key in ("result", "finishReason")}


def _headers(settings: JsonObject) -> JsonObject:
    return {name: blocks.with_secrets(value) for name, value in settings.get("headers", {}).items()}


def _request(tool: JsonObject) -> JsonObject:
    settings: JsonObject = tool["config"]
    return {key: settings[key] for key in ("method", "accept", "contentType")} | {
        "url": blocks.with_secrets(settings["url"]),
        "headers": _headers(settings),
        "timeoutMs": round(1000 * tool.get("timeoutSeconds", _HTTP_SECONDS)),
    }


def _distinct_servers(entries: list[JsonObject]) -> list[JsonObject]:
    """Merge MCP entries with the same URL and headers into one that offers the tools of them all."""
    servers: dict[str, JsonObject] = {}
    for entry in entries:
        server: JsonObject = {
            "mcpServer": blocks.with_secrets(entry["server_url"]),
            "headers": _headers(entry),
        }
        held = servers.setdefault(repr(server), server | {"toolNames": []})
        names = entry.get("tool_names")
        held["toolNames"] = None if names is None or held["toolNames"] is None else held["toolNames"] + names
    return list(servers.values())
