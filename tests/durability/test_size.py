"""Recorded bytes grow with new content only, and no run dies of Temporal's size limits."""

import functools
import operator
import re

import pytest

from perdure import Agent, AgentRuntime, PerdureError, tool
from perdure.activities.storage.blobs import Blobs
from perdure.activities.storage.transcripts import TranscriptStore
from perdure.core.messages import user
from perdure.testing import calls, says, scripted
from support.durable import counting, is_paired, recorded, recorded_bytes, results_in, unique
from support.processes import eventually, pending
from support.replays import runs_replayed

MB = 1_000_000


def pages(size, effect="read"):
    @tool(effect=effect)
    async def fetch(n: int) -> str:
        return f"{n}:".ljust(size, "x")

    return fetch


def at_once(turns):
    return functools.reduce(operator.add, turns)


def test_200_turns_record_under_5_mb(runtime):
    agent = Agent("long", scripted(counting("fetch", 200)), tools=[pages(4096)], max_turns=201)
    handle = runtime.start(agent, "Go")

    assert handle.wait().output == "saw 200"
    print(size := recorded_bytes(handle.history()), "bytes")
    assert size < 5 * MB


def test_a_large_conversation_is_not_recorded_again_each_turn(runtime):
    model = scripted(counting("fetch", 100))
    handle = runtime.start(Agent("long", model, tools=[pages(5000)], max_turns=101), "p" * 800_000)

    assert handle.wait().output == "saw 100"
    assert len(model.requests[-1].messages[0].content) == 800_000
    assert recorded_bytes(handle.history()) < 4 * (800_000 + 100 * 5000)


@pytest.mark.parametrize("effect", ["read", "once"])
def test_a_20_mb_result_is_made_once_stored_whole_and_read_in_pages(runtime, effect):
    text, ran = "a" * 10 * MB + "NEEDLE" + "z" * 10 * MB, []

    @tool(effect=effect)
    def export() -> str:
        ran.append(1)
        return text

    def read_on(request):
        result_id = re.search(r'result_id="(\w+)"', request.messages[-1].content)[1]
        return calls("read_result", result_id=result_id, offset=10 * MB)

    model = scripted(calls("export"), read_on, lambda request: request.messages[-1].content[:6])
    handle = runtime.start(Agent("big", model, tools=[export]), "Export")
    result = handle.wait()

    assert (result.output, ran) == ("NEEDLE", [1])
    assert result.tool_calls[0].result == text
    preview = model.requests[1].messages[-1].content
    assert len(preview) < 20_000 and "Shortened: this result has 20000006 characters" in preview
    assert [spec.name for spec in model.requests[1].frame.tools] == ["export", "read_result"]
    assert recorded_bytes(handle.history()) < 21 * MB


def test_small_messages_that_together_pass_2_mb_reach_the_model_and_the_next_temporal_run(perdure_env):
    wide = at_once(calls("fetch", n=n) for n in range(120))
    model = scripted(wide, calls("fetch", n=120), "done")
    with AgentRuntime(task_queue=unique("size"), history_events=10) as runtime:
        handle = runtime.start(Agent("wide", model, tools=[pages(20_000)]), "Go")

        assert handle.wait().output == "done"
        assert recorded(handle.history(), "workflow_execution_continued_as_new")
    assert [len(result.content) for result in results_in(model.requests[-1])] == [20_000] * 121


def test_a_new_worker_pages_a_large_transcript_from_the_workflow(perdure_env):
    @tool(approval_required=True)
    def publish() -> None: ...

    model = scripted(at_once(calls("fetch", n=n) for n in range(3)), calls("publish"), "done")
    agent, queue = (
        Agent("long", model, instructions="Be brief.", tools=[pages(50_000), publish]),
        unique("size"),
    )
    prompt = [{"role": "user", "content": str(n) * 600_000} for n in range(5)]
    with AgentRuntime(task_queue=queue) as runtime:
        approval = pending(runtime.start(agent, prompt))[0]
    with AgentRuntime(agent, task_queue=queue) as runtime:
        handle = runtime.handle(approval.run_id)
        handle.approve()
        assert handle.wait().output == "done"

    before, after = model.requests[-2:]
    assert (after.frame, after.messages[:-2]) == (before.frame, before.messages)


async def test_a_transcript_of_hundreds_of_segments_is_read_in_few_steps():
    blobs, head, reads = Blobs.holding({}), None, []
    archive, said = TranscriptStore(blobs), [user(f"{n}:".ljust(500)) for n in range(500)]
    for message in said:
        head = await archive.append("chat", head, [message])
    get = blobs.get
    blobs.get = lambda ref: reads.append(ref) or get(ref)

    assert await TranscriptStore(blobs).stored(head) == said
    assert len(reads) < 40
    assert await archive.stored(head, 123) == said[123:]
    assert sum(map(len, (await blobs.dump("chat")).values())) < 4 * 500 * 500


def test_200_large_calls_in_one_turn_each_run_once_and_keep_their_order(runtime):
    ran = []

    @tool
    async def save(n: int, text: str) -> int:
        ran.append(n)
        return n

    wide = at_once(calls("save", n=n, text="t" * 25_000) for n in range(200))
    model = scripted(wide, "done")
    result = runtime.run(Agent("wide", model, tools=[save]), "Go")

    assert result.output == "done"
    assert sorted(ran) == [call.result for call in result.tool_calls] == list(range(200))
    assert is_paired(model.requests[-1].messages)


def fan_out(runtime, members, instructions, prompt):
    model = scripted(lambda request: f"{len(request.frame.system)} {len(request.messages[0].content)}")
    agents = [Agent(f"m{n}", model, instructions="i" * instructions) for n in range(members)]
    handle = runtime.start(Agent("fan", agents=agents, strategy="parallel"), "p" * prompt)
    assert [child.output for child in handle.wait().children] == [f"{instructions} {prompt}"] * members
    return handle.history()


def test_a_large_prompt_is_not_copied_for_each_member_of_a_fan_out(runtime):
    assert recorded_bytes(fan_out(runtime, 25, 10, MB)) < 5 * MB


@pytest.mark.parametrize("members", [40, pytest.param(500, marks=pytest.mark.soak)])
def test_a_wide_fan_out_is_started_a_part_at_a_time(runtime, members):
    """Each input is just too small to go to the payload store, so all of it rides on a workflow task."""
    sent = {}
    for start in recorded(
        fan_out(runtime, members, 23_000, 7_000), "start_child_workflow_execution_initiated"
    ):
        task = start.workflow_task_completed_event_id
        sent[task] = sent.get(task, 0) + start.ByteSize()

    assert sum(sent.values()) > 1.2 * MB > max(sent.values())


def test_a_3_mb_prompt_message_approval_and_answer_all_pass(runtime):
    big = "b" * 3 * MB

    @tool(approval_required=True)
    def publish(text: str) -> int:
        return len(text)

    model = scripted(calls("publish", text=big), says(big, piece_chars=MB))
    handle = runtime.start(Agent("big", model, tools=[publish]), big)
    assert pending(handle)[0].args == {"text": big}
    handle.send(big)
    handle.approve(args={"text": big + "!"})
    result = handle.wait()

    assert (result.output, result.tool_calls[0].result) == (big, len(big) + 1)
    assert model.requests[-1].messages[-1].content == big
    assert list(handle.events())[-1].output == big
    assert runs_replayed(handle.history()) == 1


def test_a_large_run_that_is_cancelled_still_gives_its_transcript(runtime):
    @tool(approval_required=True)
    def publish() -> None: ...

    handle = runtime.start(Agent("big", scripted(calls("publish")), tools=[publish]), "p" * 3 * MB)
    pending(handle)
    handle.cancel()
    result = handle.wait()

    assert (result.status, len(result.messages[0].content)) == ("CANCELLED", 3 * MB)


def test_an_unreachable_store_is_named_and_no_tool_runs_again(perdure_env, tmp_path):
    store, ran = tmp_path / "store", []

    @tool
    def export() -> str:
        ran.append(1)
        store.rename(tmp_path / "unmounted")
        store.write_text("not a directory")
        return "e" * 50_000

    store.mkdir()
    with AgentRuntime(task_queue=unique("size"), payload_store=store) as runtime:
        handle = runtime.start(Agent("big", scripted(calls("export"), "done"), tools=[export]), "Go")
        eventually(lambda: f"the payload store {store}" in handle.get_status().waiting_for)
        store.unlink()
        result = handle.wait()

    assert (result.output, len(result.tool_calls[0].result), ran) == ("done", 50_000, [1])


def test_a_worker_with_another_store_says_which_and_the_right_worker_carries_on(perdure_env, tmp_path):
    agent, queue = Agent(unique("big"), scripted("done")), unique("size")
    with AgentRuntime(worker=False, task_queue=queue) as client:
        with AgentRuntime(agent, task_queue=queue, payload_store=tmp_path):
            handle = client.start(agent, "p" * 50_000)
            eventually(lambda: f"payload store {tmp_path} has no" in handle.get_status().waiting_for)
        with AgentRuntime(agent, task_queue=queue):
            assert handle.wait().output == "done"


@pytest.mark.soak
def test_a_flood_of_messages_is_refused_before_it_can_end_a_waiting_run(runtime):
    @tool(approval_required=True)
    def publish() -> None: ...

    handle = runtime.start(Agent("desk", scripted(calls("publish"), "done"), tools=[publish]), "Go")
    approval, sent = pending(handle)[0], 0
    with pytest.raises(PerdureError, match="too many unread messages"):
        while sent < 2000:
            handle.send("m" * 31_000)
            sent += 1
    handle.approve(approval.id)
    result = handle.wait()

    assert (result.output, len(result.messages)) == ("done", 4 + sent) and sent > 500
