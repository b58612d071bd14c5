"""Judge a ledger. It asks Temporal nothing, so the engine has no say in its own verdict."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from workload import CENTS, receipt

_AT_MOST_ONCE = ("once", "gated")


@dataclass
class Report:
    problems: list[str] = field(default_factory=list)
    counts: Counter = field(default_factory=Counter)


def check(entries) -> Report:
    kinds, report = defaultdict(list), Report()
    for entry in entries:
        kinds[entry["kind"]].append(entry)
    report.counts.update(f"faults: {entry['fault']}" for entry in kinds["fault"])
    decisions = {_place(entry): entry for entry in kinds["decision"]}
    executions = defaultdict(list)
    for step in kinds["step"]:
        executions[_place(step)].append(step)
    report.problems += _executions(executions, decisions, report.counts)
    report.problems += _order(entries, report.counts)
    ends, failures = ({entry["job"]: entry for entry in kinds[kind]} for kind in ("end", "failure"))
    for job in kinds["job"]:
        report.counts["runs"] += 1
        if end := ends.get(job["job"]):
            report.problems += _answer(job, end, executions, decisions, report.counts)
            report.problems += _events(end)
        else:
            report.problems.append(
                f"lost or stuck: {job['job']} {failures.get(job['job'], {}).get('error', '')}"
            )
    report.problems += _conversations(kinds["job"], ends)
    return report


def _place(entry):
    return entry["job"], entry["agent"], entry["position"]


def _executions(executions, decisions, counts):
    owners = {}
    for place, steps in executions.items():
        tool = steps[0].get("tool")
        counts["steps"] += 1
        counts["steps that were in flight and ran again"] += len(steps) > 1
        counts["once or approved calls"] += tool in _AT_MOST_ONCE
        if tool in _AT_MOST_ONCE and len(steps) > 1:
            yield f"once call ran {len(steps)} times: {place}"
        decision = decisions.get(place)
        if tool == "gated" and not all(
            decision and decision["cents"] == step["cents"] and decision["at"] <= step["at"] for step in steps
        ):
            yield f"unapproved call ran: {place}"
        if tool and tool != "read":
            keys = {step["key"] for step in steps}
            if len(keys) > 1 or owners.setdefault(keys.pop(), place) != place:
                yield f"idempotency key changed or was shared: {place}"


def _order(entries, counts):
    """Once an agent has begun a step, no step before it may begin.

    A worker that freezes just as it calls a function makes that call when it thaws, and nothing can
    prevent it. That is excused only for the step that was next, in a run that this very worker had.
    """
    latest, excused = {}, set()
    for entry in entries:
        if entry.get("fault") == "freeze worker":
            own = (step for step in latest.values() if step["pid"] == entry["target"])
            excused |= {(step["job"], step["agent"], step["position"] + 1, step["pid"]) for step in own}
        if entry["kind"] != "step":
            continue
        lane, begun = (entry["job"], entry["agent"]), (*_place(entry), entry["pid"])
        if entry["position"] >= latest.setdefault(lane, entry)["position"]:
            latest[lane] = entry
        elif begun in excused:
            counts["steps that a frozen worker was beginning, and began late"] += 1
        else:
            yield f"earlier step ran again: {_place(entry)} in process {entry['pid']}"
        excused.discard(begun)


def _answer(job, end, executions, decisions, counts):
    if job["shape"] == "cancelled" and end["status"] == "CANCELLED":
        return
    if end["status"] != "COMPLETED":
        yield f"wrong ending: {job['job']} is {end['status']}: {end['error']}"
        return
    found = dict(re.findall(r"\b([ab]\d)=(\w+)", end["output"]))
    for clerk in job["clerks"]:
        for number, tool in enumerate(job["tools"]):
            place, given = (job["job"], clerk, 2 * number + 1), found.get(f"{clerk}{number}")
            cents = decisions[place]["cents"] if place in decisions else CENTS
            if given == "unknown" and tool in _AT_MOST_ONCE and cents:
                counts["once or approved calls reported as outcome unknown"] += 1
            elif given != (receipt(job["job"], clerk, number, cents) if cents else "refused"):
                yield f"wrong answer: {place} gave {given}"
            elif cents and place not in executions:
                yield f"wrong answer: {place} gave a result and never ran"


def _events(end):
    numbers = defaultdict(list)
    for run, seq in end["events"]:
        numbers[run].append(seq)
    for run, seen in numbers.items():
        if seen != list(range(1, len(seen) + 1)):
            yield f"events lost or repeated: {run}"


def _conversations(jobs, ends):
    heard = defaultdict(list)
    for job in jobs:
        if job["session"]:
            heard[job["session"]] += re.findall(r"heard=(\d+)", ends.get(job["job"], {}).get("output") or "")
    for session, counts in heard.items():
        if sorted(map(int, counts)) != list(range(1, len(counts) + 1)):
            yield f"conversation lost or repeated a message: {session} heard {counts}"
