"""Images and files: in a prompt, in a sent message and in a tool's result."""

import base64
import io
import random

import pytest
from pydantic import BaseModel

from perdure import (
    Agent,
    AgentRuntime,
    Attachment,
    DefinitionError,
    Pipeline,
    RegexGuardrail,
    ToolContext,
    tool,
)
from perdure.testing import calls, rerun, scripted
from support.processes import pending

PNG = b"\x89PNG\r\n\x1a\n" + random.Random(1).randbytes(60_000)
PDF = b"%PDF-1.7\n" + random.Random(2).randbytes(500)
CHART = Attachment.from_bytes(PNG, name="chart.png")


class Report(BaseModel):
    total: int
    chart: Attachment


def returning(value, **options):
    @tool(**options)
    def draw():
        return value

    return Agent("desk", scripted(calls("draw"), "Seen"), tools=[draw])


def asking(**options):
    @tool(approval_required=True)
    def wait() -> str:
        return "Waited"

    return Agent("desk", scripted(calls("wait"), "Seen"), tools=[wait], **options)


def last_read(agent):
    return agent.model.requests[-1].messages[-1]


@pytest.mark.parametrize(
    ("value", "text", "files"),
    [
        (CHART, "[attachment 1: chart.png (image/png)]", [PNG]),
        (PNG, "[attachment 1: image/png]", [PNG]),
        (
            ["Sales", CHART, PDF],
            "Sales\n[attachment 1: chart.png (image/png)]\n[attachment 2: application/pdf]",
            [PNG, PDF],
        ),
        (Report(total=3, chart=CHART), '{"total":3,"chart":"[attachment 1: chart.png (image/png)]"}', [PNG]),
        (
            {"pages": [PDF, PDF]},
            '{"pages":["[attachment 1: application/pdf]","[attachment 1: application/pdf]"]}',
            [PDF],
        ),
    ],
    ids=["attachment", "bytes", "list", "model", "nested"],
)
def test_a_model_is_given_a_tools_files_as_files(runtime, value, text, files):
    result = runtime.run(agent := returning(value), "Draw")
    read = last_read(agent)
    assert (read.content, [each.content for each in read.attachments]) == (text, files)
    assert result.tool_calls[0].attachments == read.attachments


def test_a_returned_image_goes_over_http_as_an_image_and_stays_out_of_history(runtime, server):
    @tool
    def draw() -> Attachment:
        return CHART

    server.script = scripted(calls("draw"), "Seen")
    run = runtime.start(Agent("desk", "ollama/m", tools=[draw]), "Draw")
    [event] = [event for event in run.events() if event.type == "tool_result"]
    messages = server.received[-1].request.messages
    assert [each.content for message in messages for each in message.attachments] == [PNG]
    assert sum(len(message.content) for message in messages) < 200
    assert event.attachments == (Attachment(media_type="image/png", name="chart.png"),)
    assert sum(event.ByteSize() for event in run.history().histories[0].events) < len(PNG) / 2


def test_a_returned_text_file_is_read_and_paged_as_text(runtime):
    @tool
    def export() -> Attachment:
        return Attachment.from_bytes(("row\n" * 50_000 + "the end").encode(), name="rows.csv")

    def read_on(request):
        result_id = request.messages[-1].content.split('result_id="')[1].split('"')[0]
        return calls("read_result", result_id=result_id, offset=199_000)

    agent = Agent("desk", scripted(calls("export"), read_on, "Seen"), tools=[export])
    result = runtime.run(agent, "Export")
    assert result.is_success, result.error
    first, second = (m for m in agent.model.requests[-1].messages if m.role == "tool")
    assert "rows.csv:\nrow\n" in first.content and len(first.content) < 20_000 and not first.attachments
    assert "row\nthe end" in second.content
    assert result.tool_calls[0].attachments[0].text.endswith("the end")


def test_a_secret_in_a_returned_file_is_masked(runtime):
    secret = "tok-5f1c9a7e20b3"

    @tool
    def settings(context: ToolContext) -> Attachment:
        return Attachment.from_bytes(f"token: {context.secret(secret)}".encode("utf-16"), name="a.yaml")

    agent = Agent("desk", scripted(calls("settings"), "Seen"), tools=[settings])
    [file] = runtime.run(agent, "Go").tool_calls[0].attachments
    assert file.text.startswith("token: ") and secret not in file.text + last_read(agent).content


def test_files_outlive_a_new_history_a_fork_a_rerun_and_the_next_run_of_a_session(perdure_env):
    @tool
    def draw(n: int) -> Attachment:
        return CHART.replace(name=f"{n}.png")

    def seen():
        return [
            each.name
            for m in agent.model.requests[-1].messages
            for each in m.attachments
            if each.content == PNG
        ]

    agent = Agent("desk", scripted(*(calls("draw", n=n) for n in range(4)), "Seen"), tools=[draw])
    names = ["0.png", "1.png", "2.png", "3.png"]
    with AgentRuntime(history_events=20) as runtime:
        first = runtime.run(agent, "Draw", session_id="charts")
        history = runtime.handle(first.workflow_id).history()
        assert len(history.histories) > 1 and seen() == names
        assert runtime.fork(first.workflow_id).wait().is_success and seen() == names
        assert runtime.run(agent, "Again", session_id="charts").is_success and seen() == names
    assert rerun(agent, history).tool_calls == first.tool_calls


def test_a_sent_message_carries_attachments(runtime, tmp_path):
    (path := tmp_path / "receipt.jpg").write_bytes(PNG)
    run = runtime.start(agent := asking(), "Go")
    pending(run)
    run.send(attachments=[path, PDF])
    run.approve()
    [event] = [event for event in run.events() if event.type == "user_message" and event.attachments]
    assert [(each.media_type, each.content) for each in last_read(agent).attachments] == [
        ("image/png", PNG),
        ("application/pdf", PDF),
    ]
    assert [(each.name, each.data) for each in event.attachments] == [("receipt.jpg", ""), ("", "")]
    assert rerun(agent, run.history()).messages[-2].attachments == last_read(agent).attachments


def test_a_sent_file_passes_the_input_guardrails_and_reaches_the_member_that_has_the_conversation(runtime):
    member = asking()
    rails = [RegexGuardrail(r"\d{4}", position="input", on_fail="fix")]
    front = Agent("front", scripted(calls("transfer_to_desk"), "Done"), agents=[member], guardrails=rails)
    run = runtime.start(front, "Go")
    pending(run)
    run.send("Here", attachments=[Attachment.from_bytes(b"pin 4711", name="pin.txt"), CHART])
    next(event for event in run.events() if event.type == "user_message" and event.agent == "desk")
    run.approve()
    run.wait()
    note, chart = last_read(member).attachments
    assert note.text.startswith("pin ") and "4711" not in note.text and chart == CHART


@pytest.mark.parametrize(
    "name",
    ["app.yaml", "boot.log", "main.ts", "logo.svg", "Dockerfile", ".env", "a.toml", "q.sql", "a.ipynb"],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_text_file_is_text_whatever_it_is_called(tmp_path, name, encoding):
    (path := tmp_path / name).write_text("name: Zoë,€12\n\x1b[0m", encoding=encoding)
    assert Attachment.from_path(path).text == "name: Zoë,€12\n\x1b[0m"


@pytest.mark.parametrize("content", [PNG, PDF, b"PK\x03\x04" + bytes(30), random.Random(3).randbytes(300)])
def test_a_binary_file_is_not_text(content):
    assert Attachment.from_bytes(content, name="download").text is None


def test_text_in_another_encoding_is_refused_until_the_encoding_is_named(runtime, server, tmp_path):
    (path := tmp_path / "prices.csv").write_bytes("name,price\nZoë,€12".encode("cp1252"))
    server.script, agent = scripted("Seen"), Agent("desk", "ollama/m")
    with pytest.raises(DefinitionError, match=r"prices\.csv .* is not UTF-8 at line 2.*encoding="):
        runtime.run(agent, "Read", attachments=[path])
    runtime.run(agent, "Read", attachments=[Attachment.from_path(path, encoding="cp1252")])
    assert "Zoë,€12" in server.received[-1].request.messages[-1].content

    runtime.run(agent := returning(Attachment.from_path(path)), "Read")
    assert "is not UTF-8 at line 2" in last_read(agent).content


def test_what_cannot_be_attached_is_refused_with_the_cause(runtime):
    agent = Agent("desk", scripted("Seen"))
    with pytest.raises(DefinitionError, match="not int"):
        runtime.run(agent, "Read", attachments=[3])
    with pytest.raises(DefinitionError, match="not base64"):
        runtime.run(agent, "Read", attachments=[Attachment(media_type="text/plain", data="hello")])
    many = [
        Attachment(media_type="image/png", data=base64.b64encode(bytes([n])).decode()) for n in range(101)
    ]
    assert "over 100 attachments" in runtime.run(returning(many), "Draw").tool_calls[0].result


def test_a_steps_file_is_masked_and_reaches_functions_and_models_as_a_file(runtime):
    def export(context: ToolContext) -> dict[str, Attachment]:
        settings = f"token={context.secret('tok-8be1c04d77a2')}".encode()
        return {"chart": CHART, "settings": Attachment.from_bytes(settings, name="a.env")}

    def check(files: dict[str, Attachment]) -> dict[str, Attachment]:
        assert files["chart"] == CHART
        return files

    reader = Agent("reader", scripted("Seen"))
    assert runtime.run(Pipeline("report", steps=[export, check, reader]), "Go").output == "Seen"
    chart, settings = last_read(reader).attachments
    assert (chart, settings.text) == (CHART, "token=[secret]") and len(last_read(reader).content) < 200


def test_a_buffer_is_a_file_whether_or_not_it_was_rewound(runtime):
    (buffer := io.BytesIO()).write(PNG)
    for value in (buffer, {"chart": buffer}):
        assert runtime.run(returning(value), "Draw").tool_calls[0].attachments[0].content == PNG


def test_utf_16_with_no_mark_is_right_or_refused():
    assert Attachment.from_bytes("name,Zoë".encode("utf-16-le"), name="a.csv").text == "name,Zoë"
    with pytest.raises(ValueError, match="utf-16-le"):
        assert Attachment.from_bytes("привет мир".encode("utf-16-le"), name="a.csv").text
