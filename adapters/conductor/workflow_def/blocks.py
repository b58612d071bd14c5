"""Builders for the tasks of a Conductor WorkflowDef, and for the `${...}` references between them."""

import re

from perdure.activities.tools.network.credentials import REFERENCE
from perdure.adapters.conductor.schema import present
from perdure.adapters.conductor.workflow_def.scripts import script
from perdure.core.base import Json, JsonObject

Task = JsonObject

INPUTS = ("prompt", "session_id", "media")


def identifier(name: str) -> str:
    """A name made safe to use in a reference and as a JavaScript identifier."""
    return re.sub(r"^(?=\d)|[^A-Za-z0-9_]", "_", name)


def ref(path: str) -> str:
    return "${" + path + "}"


def output(task: Task, path: str = "result") -> str:
    """A reference to a field of a task's output, or to the whole output if `path` is empty."""
    return ref(f"{task['taskReferenceName']}.output.{path}".rstrip("."))


def variable(name: str) -> str:
    return ref(f"workflow.variables.{name}")


def run_inputs() -> JsonObject:
    """Input parameters that pass the workflow's own inputs on to a task."""
    return {name: ref(f"workflow.input.{name}") for name in INPUTS}


def literal(value: Json) -> Json:
    """A user's text or data, escaped so that Conductor finds no reference in it."""
    if isinstance(value, dict):
        return {key: literal(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(literal, value))
    return value.replace("${", "$${") if isinstance(value, str) else value


def with_secrets(template: str) -> str:
    """Rewrite each `${NAME}` in a template as a reference to the workflow's secret of that name."""
    return REFERENCE.sub(lambda found: ref(f"workflow.secrets.{found[1]}"), template)


def task(name: str, kind: str, inputs: JsonObject, **fields: Json) -> Task:
    """A task of type `kind`, whose reference name is `name`."""
    return {
        "name": kind.lower(),
        "taskReferenceName": name,
        "type": kind,
        "inputParameters": inputs,
        **fields,
    }


def inline(name: str, body: str, inputs: JsonObject, **constants: Json) -> Task:
    """An INLINE task that runs the JavaScript `body`, with `constants` as variables."""
    return task(
        name, "INLINE", {"evaluatorType": "graaljs", "expression": script(body, **constants), **inputs}
    )


def assign(name: str, **variables: Json) -> Task:
    """A SET_VARIABLE task."""
    return task(name, "SET_VARIABLE", variables)


def switch(
    name: str, expression: str, inputs: JsonObject, cases: dict[str, list[Task]], default: list[Task]
) -> Task:
    """A SWITCH task that runs the case which the JavaScript `expression` names."""
    fields = {"evaluatorType": "graaljs", "expression": expression}
    return task(name, "SWITCH", inputs, **fields, decisionCases=cases, defaultCase=default)


def branch(name: str, flag: str, case: str, then: list[Task], otherwise: list[Task]) -> Task:
    """An if/else: a SWITCH that runs `then`, labelled `case`, if the reference `flag` is true."""
    expression = script(f"return $.flag === true ? '{case}' : 'default';")
    return switch(name, expression, {"flag": flag}, {case: then}, otherwise)


def repeat(name: str, condition: str, watched: Task, body: list[Task]) -> Task:
    """A DO_WHILE task. Its `condition` can read the loop's iteration and the output of `watched`."""
    inputs = {each: ref(each) for each in (name, watched["taskReferenceName"])}
    return task(name, "DO_WHILE", inputs, evaluatorType="graaljs", loopCondition=condition, loopOver=body)


def chat(name: str, config: JsonObject, messages: list[JsonObject], **inputs: Json) -> Task:
    """An LLM_CHAT_COMPLETE task that calls the model of the AgentConfig `config`."""
    provider, _, model = literal(config["model"]).partition("/")
    given = {"llmProvider": provider, "model": model, "messages": messages, **inputs}
    return task(name, "LLM_CHAT_COMPLETE", given, retryCount=3)


def model_options(config: JsonObject) -> JsonObject:
    return present(
        **{key: literal(config.get(key)) for key in ("temperature", "maxTokens", "reasoningEffort")}
    )


def system(*paragraphs: str) -> list[JsonObject]:
    """A list of one system message, or an empty list if there is no text."""
    text = "\n\n".join(filter(None, paragraphs))
    return [{"role": "system", "message": literal(text)}] if text else []


def user(message: str, **fields: Json) -> JsonObject:
    return {"role": "user", "message": message, **fields}


def sub_workflow(name: str, definition: JsonObject, inputs: JsonObject) -> Task:
    """A SUB_WORKFLOW task with the child's definition embedded."""
    child = {"name": definition["name"], "version": 1, "workflowDefinition": definition}
    return task(name, "SUB_WORKFLOW", inputs, subWorkflowParam=child) | {"name": definition["name"]}


def workflow(name: str, description: str, tasks: list[Task], outputs: JsonObject) -> JsonObject:
    return {
        "name": name,
        "description": literal(description),
        "version": 1,
        "schemaVersion": 2,
        "inputParameters": list(INPUTS),
        "tasks": tasks,
        "outputParameters": outputs,
        "timeoutSeconds": 0,
        "timeoutPolicy": "ALERT_ONLY",
        "restartable": True,
    }
