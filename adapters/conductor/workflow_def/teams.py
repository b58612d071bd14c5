"""The tasks of a handoff, sequential or parallel team. Each member is a sub-workflow.

Each builder takes the team's AgentConfig and its members' WorkflowDefs, and returns the team's tasks and
the workflow's outputs.
"""

from collections.abc import Sequence

from perdure.adapters.conductor.workflow_def import blocks, scripts
from perdure.adapters.conductor.workflow_def.blocks import Task, inline, output, ref, task
from perdure.core.base import JsonObject
from perdure.core.runs import Peer

DONE = "DONE"

_CHOOSE = (
    "Read the conversation and choose who should work next.\n{members}\n\n"
    f"Reply with one name and nothing else, or with {DONE} once the request has been dealt with."
)
_CLOSE = "Write the final answer to the user's request, from the work shown in the conversation."


def sequential(config: JsonObject, members: Sequence[JsonObject]) -> tuple[list[Task], JsonObject]:
    """Run the members in order, each with the previous one's result as its prompt."""
    name, inputs = blocks.identifier(config["name"]), blocks.run_inputs()
    tasks: list[Task] = []
    for number, member in enumerate(members):
        if tasks:
            last = tasks[-1]
            tasks.append(inline(f"{last['taskReferenceName']}_coerce", scripts.COERCE, {"raw": output(last)}))
            inputs = inputs | {"prompt": output(tasks[-1])}
        tasks.append(
            blocks.sub_workflow(f"{name}_step_{number}_{blocks.identifier(member['name'])}", member, inputs)
        )
    return tasks, {"result": output(tasks[-1])}


def parallel(config: JsonObject, members: Sequence[JsonObject]) -> tuple[list[Task], JsonObject]:
    """Run all members on the same prompt at once, and combine their results."""
    name = blocks.identifier(config["name"])
    runs = [
        blocks.sub_workflow(
            f"{name}_parallel_{number}_{blocks.identifier(member['name'])}", member, blocks.run_inputs()
        )
        for number, member in enumerate(members)
    ]
    fork = task(f"{name}_fork", "FORK_JOIN", {}, forkTasks=[[run] for run in runs])
    join = task(f"{name}_fork_join", "JOIN", {}, joinOn=[run["taskReferenceName"] for run in runs])
    results = {run["name"]: output(run) for run in runs}
    aggregate = inline(f"{name}_aggregate", scripts.AGGREGATE, {"agentResults": results}, names=list(results))
    return [fork, join, aggregate], {
        key: output(aggregate, f"result.{key}") for key in ("result", "subResults")
    }


def handoff(
    config: JsonObject, members: Sequence[JsonObject], peers: Sequence[Peer]
) -> tuple[list[Task], JsonObject]:
    """Let the team's model pick members until it answers DONE, then have it write the final answer."""
    name, conversation = blocks.identifier(config["name"]), blocks.variable("conversation")
    choices = [*(peer.name for peer in peers), DONE]
    router = blocks.sub_workflow(f"{name}_router", _router(config, peers), {"conversation": conversation})
    choice = {"choice": output(router)}
    annotate = inline(
        f"{name}_route_annotate", scripts.ANNOTATE, choice | {"conversation": conversation}, choices=choices
    )
    cases = {member["name"]: _turn(name, number, member) for number, member in enumerate(members)}
    cases[DONE] = [inline(f"{name}_done_noop", "return null;", {})]
    choose = scripts.script(scripts.CHOOSE, choices=choices)
    body = [
        router,
        annotate,
        blocks.assign(f"{name}_route_set", conversation=output(annotate)),
        blocks.switch(f"{name}_switch", choose, choice, cases, _turn(name, 0, members[0], "_default")),
    ]
    condition = scripts.while_choosing(f"{name}_loop", f"{name}_router", config["maxTurns"], choices)
    closing = [*blocks.system(config.get("instructions", ""), _CLOSE), blocks.user(conversation)]
    final = blocks.chat(f"{name}_final", config, closing, **blocks.model_options(config))
    start = blocks.assign(f"{name}_init", conversation=ref("workflow.input.prompt"))
    return [start, blocks.repeat(f"{name}_loop", condition, router, body), final], {"result": output(final)}


def _router(config: JsonObject, peers: Sequence[Peer]) -> JsonObject:
    name = f"{blocks.identifier(config['name'])}_router"
    listing = "\n".join(f"- {peer.name}: {peer.description}" for peer in peers)
    brief = blocks.system(config.get("instructions", ""), _CHOOSE.format(members=listing))
    llm = blocks.chat(
        f"{name}_llm", config, [*brief, blocks.user(ref("workflow.input.conversation"))], temperature=0
    )
    definition = blocks.workflow(
        name, f"Chooses a member of {config['name']}", [llm], {"result": output(llm)}
    )
    return definition | {"inputParameters": ["conversation"]}


def _turn(team: str, number: int, member: JsonObject, suffix: str = "") -> list[Task]:
    conversation = blocks.variable("conversation")
    name = f"{team}_handoff_{number}_{blocks.identifier(member['name'])}{suffix}"
    run = blocks.sub_workflow(name, member, blocks.run_inputs() | {"prompt": conversation})
    inputs = {"conversation": conversation, "response": output(run)}
    append = inline(f"{team}_hconcat_{number}{suffix}", scripts.APPEND_TURN, inputs, speaker=member["name"])
    return [run, append, blocks.assign(f"{team}_hset_{number}{suffix}", conversation=output(append))]
