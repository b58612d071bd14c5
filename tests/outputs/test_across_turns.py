"""What a provider needs back from earlier turns survives restarts and handoffs."""

import json

from perdure import Agent, Endpoint, tool
from perdure.testing import calls, fails, raw, scripted
from support.models import REASONING_ITEM, delta, fragment, reasoned_call
from support.processes import pending

SIGNED = {"google": {"thought_signature": "c2lnbmVk+/=="}}


@tool(effect="read")
def find() -> str:
    return "Found"


def test_a_thought_signature_goes_back_on_its_call_after_the_worker_is_killed(processes, runtime, server):
    """The provider gives no ids, so the engine's own replace them."""
    parts = (fragment("pay", '{"n": 1}', extra_content=SIGNED), fragment("pay", '{"n": 2}'))
    server.script = scripted(raw(*parts, delta("stop")), "Done")
    processes.write(
        "shop.py",
        """
        from perdure import Agent, tool

        @tool(approval_required=True)
        def pay(n: int) -> str:
            return "Paid"

        clerk = Agent("signed", "google_gemini/gemini-3", tools=[pay])
        """,
    )
    program = "import perdure, shop; r = perdure.AgentRuntime(); h = r.start(shop.clerk, 'Pay')"
    first = processes.start("-c", f"{program}; print('run', h.workflow_id); h.wait()")
    handle = runtime.handle(first.line("run"))
    approvals = pending(handle, 2)
    first.kill()
    processes.worker("shop", "clerk")
    for approval in approvals:
        handle.approve(approval.id)
    assert handle.wait().output == "Done"
    sent = server.requests[1]["messages"][1]["tool_calls"]
    assert [call.get("extra_content") for call in sent] == [SIGNED, None]


def test_reasoning_stays_with_its_provider_through_a_handoff_and_back(runtime, server):
    def thinking(text, name):
        return raw(delta(reasoning_content=text), fragment(name, "{}", id=name), delta("tool_calls"))

    server.script = {
        "chat": scripted(thinking("Hush 1", "find"), thinking("Hush 2", "transfer_to_writer"), "Sent"),
        "llama": "Written",
    }
    writer = Agent("writer", "groq/llama")
    stream = runtime.stream(Agent("desk", "deepseek/chat", tools=[find], agents=[writer]), "Write")
    events = list(stream)
    assert events[-1].output == "Sent" and "Hush" not in repr(events)
    *_, to_groq, last = server.requests
    assert "Found" in json.dumps(to_groq) and "reasoning" not in json.dumps(to_groq)
    thoughts = [message["reasoning_content"] for message in last["messages"] if "tool_calls" in message]
    assert thoughts == ["Hush 1", "Hush 2"]


def test_a_model_that_refuses_tools_on_chat_is_asked_through_responses(runtime, server):
    refusal = "Function tools with reasoning_effort are not supported. Use /v1/responses or set it to 'none'."
    server.script = scripted(fails(400, message=refusal), reasoned_call("find"), "Done")
    assert runtime.run(Agent("clerk", "azure/gpt-6", tools=[find]), "Find it").output == "Done"
    assert [got.path for got in server.received] == ["/v1/chat/completions", *["/v1/responses"] * 2]
    assert server.requests[-1]["input"][1] == REASONING_ITEM
    assert not any({"reasoning", "reasoning_effort"} & body.keys() for body in server.requests)


def test_calls_with_missing_or_repeated_ids_are_each_paired_with_their_result(runtime, server):
    @tool(effect="read")
    def double(n: int) -> int:
        return 2 * n

    unnamed = raw(
        fragment("double", '{"n": 1}', index=0), fragment("double", {"n": 2}, index=0), delta("stop")
    )
    same = calls("double", n=3).but(id="x") + calls("double", n=4).but(id="x")
    server.script = scripted(unnamed, same, calls("double", n=5).but(id="x"), "Done")
    assert runtime.run(Agent("clerk", "ollama/m", tools=[double]), "Go").is_success
    messages = server.received[-1].request.messages
    asked = {call.id: call.args["n"] for message in messages for call in message.calls}
    results = {asked[message.call_id]: message.content for message in messages if message.role == "tool"}
    assert results == {n: str(2 * n) for n in range(1, 6)}


def test_attachments_reach_every_turn_and_a_member_at_another_provider(runtime, server, tmp_path):
    (picture := tmp_path / "receipt.png").write_bytes(bytes(range(256)) * 400)
    (note := tmp_path / "note.txt").write_text("Order A7")
    server.script = {"first": scripted(calls("transfer_to_reader"), "Done"), "second": "A receipt"}
    reader = Agent("reader", Endpoint("vllm/second", base_url=server.url))
    result = runtime.run(Agent("desk", "openai/first", agents=[reader]), "Read", attachments=[picture, note])
    image = result.messages[0].attachments[0]
    assert (result.output, len(server.received), len(image.data)) == ("Done", 3, 136_536)
    for got in server.received:
        [message] = [message for message in got.request.messages if message.attachments]
        assert message.attachments[0].data == image.data and "Order A7" in message.content
