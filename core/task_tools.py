"""The tools with which a supervisor's model manages its tasks."""

from typing import Literal, get_args

from pydantic import Field

from perdure.core.base import Frozen, JsonObject
from perdure.core.definitions import AgentDef, ToolDef
from perdure.core.turns import as_peer

TaskStatus = Literal["running", "completed", "failed", "cancelled", "timed_out"]


class CreateTask(Frozen):
    """The arguments of `create_task`."""

    agent: str
    prompt: str = Field(min_length=1)
    description: str = ""
    background: bool = False


class ListTasks(Frozen):
    """The arguments of `list_tasks`."""

    status: TaskStatus | None = None


class NamedTask(Frozen):
    """The arguments of `wait_for_task` and `cancel_task`."""

    task_id: str


class MessageTask(NamedTask):
    """The arguments of `message_task`."""

    message: str = Field(min_length=1)


NAMES = ("create_task", "wait_for_task", "message_task", "list_tasks", "cancel_task")


def _tool(name: str, description: str, required: list[str], /, **properties: JsonObject) -> ToolDef:
    schema = {"type": "object", "properties": properties, "required": required}
    return ToolDef(name=name, description=description, input_schema=schema)


def task_tools(agent: AgentDef) -> tuple[ToolDef, ...]:
    """The tools for one supervisor, with its members listed in the description of `create_task`."""
    text = {"type": "string"}
    members = "\n".join(f"- {peer.name}: {peer.description}" for peer in map(as_peer, agent.agents))
    return (
        _tool(
            "create_task",
            "Give a task to an agent, which sees only the prompt, and get its answer. Several calls in one "
            f"turn run at once. The agents are:\n{members}",
            ["agent", "prompt"],
            agent={**text, "enum": [member.name for member in agent.agents]},
            prompt=text,
            description={**text, "description": "A few words for the task list."},
            background={
                "type": "boolean",
                "description": "Return the task's id now, and its answer when it ends.",
            },
        ),
        _tool("wait_for_task", "Wait for a task and get its answer.", ["task_id"], task_id=text),
        _tool(
            "message_task",
            "Send a running task a message, which it reads before its next turn.",
            ["task_id", "message"],
            task_id=text,
            message=text,
        ),
        _tool(
            "list_tasks",
            "List your tasks, or only those with a status.",
            [],
            status={**text, "enum": list(get_args(TaskStatus))},
        ),
        _tool("cancel_task", "Cancel a running task.", ["task_id"], task_id=text),
    )
