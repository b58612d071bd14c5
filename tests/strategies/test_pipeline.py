"""Pipelines: typed values, validation, approval and rollback."""

import re
import threading

import pytest
from pydantic import BaseModel

from perdure import (
    ApprovalError,
    Budget,
    DefinitionError,
    Pipeline,
    RegexGuardrail,
    Step,
    ToolContext,
    text_mention,
    tool,
)
from perdure.testing import fails
from support.processes import pending
from support.shapes import around, echo, speaker


class Order(BaseModel):
    id: str
    cents: int = 5


class Books:
    """Makes steps that record what they did and undid."""

    def __init__(self):
        self.log = []

    def step(self, name, *, undo_fails=False, **options):
        def do(value):
            self.log.append(name)
            return f"{value}>{name}"

        def undo(output, input):
            if undo_fails:
                raise ConnectionError("the bank is down")
            self.log.append(f"undo {name}: {input} to {output}")

        return Step(do, name=name, rollback=undo, **options)


@pytest.fixture
def books():
    return Books()


def explode(value):
    raise ValueError("the card was declined")


def statuses(result):
    return {step.name: step.status for step in result.step_results}


def test_values_pass_between_code_and_agents_as_their_types(runtime):
    def parse(text: str) -> Order:
        return Order(id=text.strip())

    async def total(order: Order, context: ToolContext) -> list[Order]:
        return [order, Order(**context.outputs["parse"])]

    pricer = speaker(
        "pricer", lambda request: request.messages[-1].content.replace("5", "9"), output_type=Order
    )

    result = runtime.run(Pipeline("orders", steps=[parse, pricer, total]), " A7 ")

    assert result.output == [Order(id="A7", cents=9), Order(id="A7")]
    assert [step.output for step in result.step_results[:2]] == [Order(id="A7"), Order(id="A7", cents=9)]
    assert statuses(result) == {"parse": "completed", "pricer": "completed", "total": "completed"}
    assert result.usage.total_tokens == 15


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        (Order(id="A7"), {"id": "A7", "cents": 5}),
        ([1, 2], [1, 2]),
        (0, 0),
        ([{"role": "user", "content": "one"}, {"role": "user", "content": "two"}], "one\ntwo"),
    ],
)
def test_the_first_step_gets_the_prompt_as_it_was_given(runtime, prompt, expected):
    assert (
        runtime.run(Pipeline("p", steps=[lambda value: value, lambda value: value]), prompt).output
        == expected
    )


def test_a_pipeline_with_no_steps_completes_with_no_output(runtime):
    result = runtime.run(Pipeline("empty"), "Go")

    assert (result.is_success, result.output) == (True, None)


def test_a_large_value_passes_whole_through_code_an_agent_and_a_rollback(runtime):
    undone = []
    make = Step(lambda _: "x" * 500_000, name="make", rollback=lambda text: undone.append(len(text)))

    result = runtime.run(Pipeline("big", steps=[make, speaker("copier", echo), len, explode]), "Go")

    assert (result.step_results[2].output, undone) == (500_000, [500_000])


def test_a_failure_rolls_back_the_completed_steps_in_reverse(runtime, books):
    steps = [books.step("a"), str.upper, books.step("b"), explode, books.step("c")]
    handle = runtime.start(Pipeline("orders", steps=steps), "x")
    result = handle.wait()

    assert books.log == ["a", "b", "undo b: X>A to X>A>b", "undo a: x to x>a"]
    assert (result.status, result.stop_reason, result.output) == ("FAILED", "step_failed", None)
    assert "'explode' failed" in result.error and "the card was declined" in result.error
    assert list(statuses(result).values()) == ["rolled_back", "completed", "rolled_back", "failed", "skipped"]
    assert [(event.name, event.content) for event in handle.events() if event.type == "step"][-3:] == [
        ("explode", "failed"),
        ("b", "rolled_back"),
        ("a", "rolled_back"),
    ]


def test_a_failed_rollback_is_reported_and_the_others_still_run(runtime, books):
    steps = [books.step("a"), books.step("b", undo_fails=True), explode]

    result = runtime.run(Pipeline("orders", steps=steps), "x")

    assert statuses(result) == {"a": "rolled_back", "b": "rollback_failed", "explode": "failed"}
    assert re.search("rollback of step 'b' failed.*the bank is down", result.error)


def test_pipelines_nested_at_any_depth_are_rolled_back_too(runtime, books):
    first = Pipeline("first", steps=[books.step("b"), books.step("c", undo_fails=True)])
    second = Pipeline("second", steps=[books.step("d")])
    failing = Pipeline("failing", steps=[books.step("e"), explode])

    result = runtime.run(Pipeline("outer", steps=[books.step("a"), first, second >> failing]), "x")

    assert [entry.partition(":")[0] for entry in books.log[5:]] == ["undo e", "undo d", "undo b", "undo a"]
    assert books.log[-2] == "undo b: x>a to x>a>b"
    assert statuses(result) == {"a": "rolled_back", "first": "rollback_failed", "second_failing": "failed"}
    assert statuses(result.sub_results["first"]) == {"b": "rolled_back", "c": "rollback_failed"}
    assert "rollback of step 'first/c' failed" in result.error


def test_an_agent_steps_own_rollback_replaces_those_inside_it(runtime, books):
    inner = Step(
        Pipeline("inner", steps=[books.step("a")]), rollback=lambda out: books.log.append("undo all")
    )

    runtime.run(Pipeline("outer", steps=[Pipeline("middle", steps=[inner]), explode]), "x")

    assert books.log == ["a", "undo all"]


def test_cancelling_rolls_back_at_every_level_and_the_pipeline_can_run_again(runtime, books):
    steps = [books.step("b", undo_fails=True), books.step("c", approval_required=True)]
    pipeline = Pipeline("outer", steps=[books.step("a"), Pipeline("inner", steps=steps)])
    pending(handle := runtime.start(pipeline, "x"))

    handle.cancel()
    result = handle.wait()

    assert (result.status, books.log) == ("CANCELLED", ["a", "b", "undo a: x to x>a"])
    assert "rollback of step 'inner/b' failed" in result.error
    handle = runtime.start(pipeline, "y")
    handle.approve(pending(handle)[0].id)
    assert handle.wait().output == "y>a>b>c"


def test_cancelling_reaches_a_running_step(runtime, books):
    started = threading.Event()

    def wait(value, context: ToolContext):
        started.set()
        context.cancelled.wait(60)
        raise RuntimeError("stopped")

    handle = runtime.start(Pipeline("orders", steps=[books.step("a"), wait, books.step("b")]), "x")
    assert started.wait(60)

    handle.cancel()

    assert statuses(handle.wait()) == {"a": "rolled_back", "wait": "failed", "b": "skipped"}
    assert "Step 'wait' failed: Outcome unknown" in handle.wait().error


def test_a_rule_ends_a_pipeline_early_and_undoes_nothing(runtime, books):
    by_rule = Pipeline("p", steps=[books.step("a"), books.step("b")], termination=text_mention(">a"))
    by_gate = Pipeline("p", steps=[speaker("c", "No.", gate=text_mention("no")), books.step("d")])

    results = [runtime.run(pipeline, "x") for pipeline in (by_rule, by_gate)]

    assert [(each.stop_reason, each.output) for each in results] == [
        ("termination", "x>a"),
        ("termination", "No."),
    ]
    assert books.log == ["a"]


def test_a_pipeline_honours_its_deadline(runtime, books):
    steps = [books.step("a", approval_required=True)]

    result = runtime.run(Pipeline("orders", steps=steps), "x", budget=Budget(seconds=0.3))

    assert (result.status, result.stop_reason, books.log) == ("TIMED_OUT", "timeout", [])


def test_a_failing_agent_step_or_output_guardrail_rolls_back(runtime, books):
    broken = Pipeline("p", steps=[books.step("a"), speaker("broken", fails(400))])
    guarded = Pipeline("p", steps=[books.step("b")], guardrails=[RegexGuardrail(["x"], on_fail="raise")])

    assert runtime.run(broken, "x").stop_reason == "step_failed"
    assert runtime.run(guarded, "x").stop_reason == "output_guardrail"
    assert books.log == ["a", "undo a: x to x>a", "b", "undo b: x to x>b"]


@pytest.mark.parametrize("validate", [lambda text: False, lambda text: re.match("y", text), explode])
def test_input_that_fails_validation_is_not_run(runtime, books, validate):
    steps = [books.step("a", validate=lambda text: re.match("x", text)), books.step("b", validate=validate)]

    result = runtime.run(Pipeline("orders", steps=steps), "x")

    assert books.log == ["a", "undo a: x to x>a"]
    assert "did not pass validation" in result.step_results[1].error


def test_a_value_of_the_wrong_type_fails_the_step_and_names_the_field(runtime):
    def ship(order: Order) -> str:
        return order.id

    assert "id: Field required" in runtime.run(Pipeline("orders", steps=[ship]), {"cents": 1}).error


def test_continue_on_error_goes_on_with_the_same_input_and_is_no_success(runtime, books):
    pipeline = Pipeline("orders", steps=[books.step("a"), explode, books.step("b")], continue_on_error=True)

    result = runtime.run(pipeline, "x")

    assert (result.stop_reason, result.output, books.log) == ("step_failed", "x>a>b", ["a", "b"])
    assert "the card was declined" in result.error


def test_retries_keep_one_idempotency_key_and_a_tool_brings_its_own_settings(runtime):
    keys = []

    @tool(name="charge_card", retries=1)
    def charge(order: str, context: ToolContext) -> str:
        keys.append(context.idempotency_key)
        if len(keys) == 1:
            raise ConnectionError
        return "charged"

    result = runtime.run(Pipeline("orders", steps=[charge]), "A7")

    assert (result.output, statuses(result)) == ("charged", {"charge_card": "completed"})
    assert len(keys) == 2 and keys[0] == keys[1]


def gated(ran, **options):
    def pay(order: Order, context: ToolContext) -> int:
        ran.append((order.cents, context.approved_by))
        return order.cents

    return Step(pay, **{"approval_required": True, **options})


def test_an_approved_step_runs_once_with_what_the_approver_allowed(runtime):
    ran, undone = [], []
    pay = gated(ran, rollback=lambda cents, input: undone.append(input["cents"]))
    handle = runtime.start(around("sequential", Pipeline("orders", steps=[pay, explode])), Order(id="A7"))
    [approval] = pending(handle)
    assert (approval.tool_name, approval.args, ran) == ("pay", {"input": {"id": "A7", "cents": 5}}, [])

    handle.approve(approval.id, args={"input": {"id": "A7", "cents": 3}}, by="tests")
    handle.wait()

    assert (ran, undone) == ([(3, "tests")], [3])


@pytest.mark.parametrize(
    ("args", "problem"),
    [({"cents": 3}, 'the one key "input"'), ({"input": {"id": "A7", "cents": 99}}, "validation")],
)
def test_an_approvers_edit_that_does_not_fit_runs_nothing(runtime, args, problem):
    ran = []
    pay = gated(ran, validate=lambda order: order["cents"] < 10)
    handle = runtime.start(Pipeline("orders", steps=[pay]), Order(id="A7"))

    with pytest.raises(ApprovalError, match=problem):
        handle.approve(pending(handle)[0].id, args=args)

    assert problem in pending(handle)[0].edit_error and ran == []


def test_a_rejected_step_rolls_back_and_a_parents_model_hears_why(runtime, books):
    pipeline = Pipeline("orders", steps=[books.step("a"), books.step("b", approval_required=True)])
    pipeline.continue_on_error = True
    handle = runtime.start(around("handoff", pipeline), "x")

    handle.reject("Too much.", pending(handle)[0].id)
    result = handle.wait()

    assert (result.sub_results["orders"].stop_reason, books.log) == ("rejected", ["a", "undo a: x to x>a"])
    assert result.is_success and "Too much." in result.output


def test_a_function_decides_which_inputs_need_approval_and_expiry_never_approves(runtime):
    def is_large(order: Order) -> bool:
        return order.cents > 100

    ran = []
    pipeline = Pipeline(
        "orders", steps=[gated(ran, approval_required=is_large, approval_timeout_seconds=0.2)]
    )

    assert runtime.run(pipeline, Order(id="A7")).output == 5
    assert "expired" in runtime.run(pipeline, Order(id="A7", cents=500)).error
    assert ran == [(5, None)]


@tool(approval_required=True)
def refund(order: str) -> str:
    return order


def test_a_tool_that_needs_approval_still_does_as_a_step(runtime):
    handle = runtime.start(Pipeline("orders", steps=[Step(refund, approval_required=False)]), "A7")

    handle.approve(pending(handle)[0].id)

    assert handle.wait().output == "A7"


@pytest.mark.parametrize(
    ("steps", "problem"),
    [
        (lambda: [explode, explode], "holds the name 'explode' 2 times"),
        (lambda: ["trim"], "takes a function or an agent"),
        (lambda: [lambda a, b: a], "parameter 'b' that nothing would fill"),
        (lambda: [Step(explode, rollback="undo")], "must be a function"),
        (lambda: [Step(explode, rollback=refund)], "rollback of step 'explode' needs approval"),
        (lambda: [Step(explode, retry=1)], "no option 'retry'"),
        (lambda: [Step(explode, effect="once", retries=1)], "cannot have `retries`"),
        (lambda: [Step(explode, approval_required="yes")], "must be True, False or a function"),
        (lambda: [Step(speaker("a"), approval_required=True)], "`approval_required` would do nothing"),
        (lambda: [Step(speaker("a"), timeout_seconds=5)], "`timeout_seconds` would do nothing"),
    ],
)
def test_a_wrong_step_is_refused_before_the_run(steps, problem):
    with pytest.raises(DefinitionError, match=problem):
        Pipeline("orders", steps=steps()).compile()
