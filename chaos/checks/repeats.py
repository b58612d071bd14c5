"""No call runs without its approval or more often than it may, and no run goes back to an earlier step."""

from itertools import pairwise

from checks.facts import AT_MOST_ONCE, WITH_EFFECTS, place_of

_LATE_SECONDS = 10


def check(facts, counts):
    owners = {}
    for place, steps in facts.steps.items():
        tool, decision = steps[0].get("tool"), facts.decisions.get(place)
        counts["steps"] += 1
        counts["steps that were in flight and ran again"] += len(steps) > 1
        counts["once or approved calls"] += tool in AT_MOST_ONCE
        if tool in AT_MOST_ONCE and len(steps) > 1:
            yield f"once call ran {len(steps)} times: {place}"
        elif tool in WITH_EFFECTS and any(facts.killed_at(a["pid"]) > b["at"] for a, b in pairwise(steps)):
            yield f"call with effects ran again though its worker lived: {place}"
        if tool == "gated" and not all(
            decision and decision["cents"] == step["cents"] and decision["at"] <= step["at"] for step in steps
        ):
            yield f"unapproved call ran: {place}"
        if tool in WITH_EFFECTS:
            keys = {step["key"] for step in steps}
            if len(keys) > 1 or owners.setdefault(keys.pop(), place) != place:
                yield f"idempotency key changed or was shared: {place}"
    yield from _order(facts, counts)


def _order(facts, counts):
    """Once an agent has begun a step, no step before it may begin. `effects` judges calls with effects."""
    latest = {}
    for step in facts.of("step"):
        lane = step["job"], step["agent"]
        if step["position"] >= latest.setdefault(lane, step["position"]):
            latest[lane] = step["position"]
        elif step.get("tool") in WITH_EFFECTS:
            continue
        elif _was_held_up(facts, step):
            counts["model calls and reads that a silence made begin late"] += 1
        else:
            yield f"earlier step ran again: {place_of(step)} in process {step['pid']}"


def _was_held_up(facts, late):
    """Whether two workers were handed a step because one was silent, and the silence has just ended."""
    earlier = [step for step in facts.steps[place_of(late)] if step["at"] < late["at"]]
    pids = {step["pid"] for step in (*earlier, late)}
    return any(
        pids & set(silence["pids"]) and silence["began"] <= late["at"] <= silence["at"] + _LATE_SECONDS
        for silence in facts.of("silence")
        if earlier and earlier[0]["at"] <= silence["at"] + _LATE_SECONDS
    )
