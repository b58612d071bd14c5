"""Start mixed runs while workers and the server are killed and frozen.

The seed fixes the jobs, the decisions, and the kind, target and place of each fault. What a fault
happens to hit depends on timing.
"""

import asyncio
import os
import random
import signal
import time
from collections import Counter
from contextlib import suppress

import checker
from bench import QUEUE, despite_outages
from workload import CENTS, SHAPES, TOOLS, note

from perdure import ApprovalError, AsyncAgentRuntime, PerdureError

FAULTS = ("kill worker", "freeze worker", "kill server", "terminate worker", "freeze server", "kill worker")
STUCK_SECONDS = 300
_CHAT_TURNS = 4


async def run(bench, *, runs, faults, workers, at_once, seed, sabotage):
    """Kill and freeze workers and the server during mixed runs, then check the ledger."""
    chance, began = random.Random(seed), time.monotonic()
    env = {"CHAOS_SABOTAGE": sabotage or ""}
    weather = Weather(bench, await bench.ready_workers(workers, **env), env, random.Random(f"{seed} faults"))
    kinds = [FAULTS[n % len(FAULTS)] for n in range(faults)]
    chance.shuffle(kinds)
    due = Counter((n + 1) * runs // (faults + 1) for n in range(faults))
    slots = asyncio.Semaphore(at_once)
    async with (
        AsyncAgentRuntime(worker=False, task_queue=QUEUE) as client,
        AsyncAgentRuntime(worker=False, task_queue=QUEUE, history_events=20) as rolling,
        asyncio.TaskGroup() as tasks,
    ):
        for number in range(runs):
            await slots.acquire()
            job = _job(number, chance)
            task = tasks.create_task(
                _see_through(rolling if job["shape"] == "rolling" else client, job, seed)
            )
            task.add_done_callback(lambda _: slots.release())
            for _ in range(due[number]):
                await weather.strike(kinds.pop(), tasks)
    await asyncio.sleep(1)  # A worker that has just thawed may still do something wrong.
    report = checker.check(bench.ledger.entries)
    print(f"Seed {seed}, {workers} workers, {time.monotonic() - began:.0f} s")
    print("\n".join(f"{count:7}  {name}" for name, count in sorted(report.counts.items())))
    return report.problems


def _job(number, chance):
    rounds, place = divmod(number, len(SHAPES))
    shape = list(SHAPES)[place]
    tools = [chance.choice(TOOLS).name for _ in range(chance.randint(2, 4))]
    session = f"chat-{rounds // _CHAT_TURNS}" if shape == "chat" else None
    return {
        "job": f"job-{number}",
        "shape": shape,
        "clerks": SHAPES[shape][1],
        "tools": tools,
        "session": session,
    }


async def _see_through(client, job, seed):
    """Start a run, follow its events, decide its approvals and note how it ended."""
    name, events, handle = job["job"], [], None
    note("job", **job)
    options = {"idempotency_key": name, "session_id": job["session"], "stream": True}
    prompt = " ".join([name, *job["tools"]])
    try:
        async with asyncio.timeout(STUCK_SECONDS):
            handle = await despite_outages(lambda: client.start(SHAPES[job["shape"]][0], prompt, **options))
            async for event in handle.events():
                if event.seq:
                    events.append((event.workflow_id, event.seq))
                if event.approval:
                    await _decide(handle, event.approval, seed)
                if job["shape"] == "cancelled" and event.seq == 3:
                    await despite_outages(handle.cancel)
            result = await handle.wait()
    except (TimeoutError, PerdureError) as error:
        status = handle and await despite_outages(handle.get_status)
        return note("failure", job=name, error=f"{error!r} after events {events[-2:]}: {status!r}")
    note("end", job=name, status=result.status, output=result.output, error=result.error, events=events)


async def _decide(handle, approval, seed):
    call = {"job": approval.args["job"], "agent": approval.agent, "position": 2 * approval.args["number"] + 1}
    cents = random.Random(f"{seed} {call}").choice([CENTS, CENTS, CENTS // 2, None])
    note("decision", **call, cents=cents)
    with suppress(ApprovalError):  # An earlier try got through, or the run was cancelled.
        if cents is None:
            await despite_outages(lambda: handle.reject("No.", approval.id))
        else:
            await despite_outages(lambda: handle.approve(approval.id, args={**approval.args, "cents": cents}))


class Weather:
    def __init__(self, bench, workers, env, chance):
        self._bench, self._workers, self._env, self._chance = bench, workers, env, chance

    async def strike(self, fault, tasks):
        action, target = fault.split()
        index, seconds = self._chance.randrange(len(self._workers)), self._chance.uniform(1, 8)
        await asyncio.sleep(self._chance.uniform(0.3, 1))
        if target == "worker":
            await asyncio.to_thread(self._workers[index].line, "ready")
        pid = self._workers[index].popen.pid if target == "worker" else await self._bench.server_pid()
        note("fault", fault=fault, target=pid)
        _signal(pid, {"kill": signal.SIGKILL, "terminate": signal.SIGTERM, "freeze": signal.SIGSTOP}[action])
        if action == "freeze":
            tasks.create_task(_thaw(pid, seconds))
        elif target == "worker":
            self._workers[index] = self._bench.worker(**self._env)


async def _thaw(pid, seconds):
    try:
        await asyncio.sleep(seconds)
    finally:
        note("thaw", target=pid)
        _signal(pid, signal.SIGCONT)


def _signal(pid, number):
    with suppress(ProcessLookupError):  # An earlier fault has ended it.
        os.kill(pid, number)
