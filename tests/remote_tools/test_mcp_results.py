"""What a model gets of an MCP tool's result: each thing once, and files as files."""

import base64
import json
import random

import pytest

from perdure import Agent, mcp_tool
from perdure.activities.tools.mcp.mending import tool_result
from perdure.activities.tools.mcp.results import result_value
from perdure.core.attachments import Attachment
from perdure.testing import calls, scripted
from support.durable import results_in
from support.mcp_desk import HttpDesk, serving

DATA = base64.b64encode(b"\x89PNG\r\n" + random.Random(1).randbytes(200)).decode()
IMAGE = {"type": "image", "data": DATA, "mimeType": "image/png"}
PNG = Attachment(media_type="image/png", data=DATA)
BLOB = {"type": "resource", "resource": {"uri": "file:///tmp/a%20b.pdf", "blob": DATA}}
PDF = Attachment(media_type="application/pdf", data=DATA, name="a b.pdf")
BODY = "It was a long report, with many lines.\n" * 5


def value_of(content, structured=None):
    blocks = [{"type": "text", "text": each} if isinstance(each, str) else each for each in content]
    return result_value(tool_result({"content": blocks, "structuredContent": structured}))


@pytest.mark.parametrize(
    ("content", "structured", "value"),
    [
        (["5"], {"result": 5}, "5"),
        (['{ "a": 1 }'], {"a": 1}, '{ "a": 1 }'),
        (["Found one."], {"a": 1}, 'Found one.\n{"a": 1}'),
        ([""], {"a": 1}, {"a": 1}),
        (["a"], {"result": ["a"]}, ["a"]),
        (["a", "a"], None, "a\na"),
        (["3"], {"open": 3}, '3\n{"open": 3}'),
        ([BODY], {"content": BODY}, BODY),
        (["one", "two"], {"content": "one\ntwo"}, "one\ntwo"),
        (["one"], {"content": [{"type": "text", "text": "one"}]}, "one"),
        ([BODY], {"path": "a", "body": BODY}, {"path": "a", "body": BODY}),
        (["[1, 2]"], {"items": [1, 2], "more": True}, {"items": [1, 2], "more": True}),
        (['Found:\n```json\n{"a": 1}\n```'], {"a": 1}, 'Found:\n```json\n{"a": 1}\n```'),
        ([f"a:\n{BODY}"], {"n": 5, "body": BODY}, f'a:\n{BODY}\n{{"n": 5, "body": "[as above]"}}'),
        ([{"type": "resource_link", "name": "log", "uri": "file:///a"}], None, "[link: log, file:///a]"),
        (
            [{"type": "resource", "resource": {"uri": "file:///a", "text": BODY}}],
            {"content": BODY},
            f"[resource: file:///a]\n{BODY}",
        ),
        (["Look:", IMAGE, "Nice."], None, ["Look:", PNG, "Nice."]),
        ([IMAGE], {"content": [IMAGE]}, [PNG]),
        ([BLOB], {"content": [BLOB]}, [PDF]),
        ([{**IMAGE, "type": "audio", "mimeType": "audio/wav"}], None, [PNG.replace(media_type="audio/wav")]),
        ([IMAGE], {"width": 4, "png": DATA}, [PNG, {"width": 4, "png": "[attached]"}]),
        ([IMAGE, json.dumps({"png": DATA})], {"png": DATA}, [PNG, '{"png": "[attached]"}']),
        ([], {"shot": IMAGE}, [PNG, {"shot": {**IMAGE, "data": "[attached]"}}]),
        ([json.dumps(IMAGE)], IMAGE, [PNG, {**IMAGE, "data": "[attached]"}]),
        ([{**IMAGE, "data": f"data:image/png;base64,{DATA[:60]}\n{DATA[60:].rstrip('=')}"}], None, [PNG]),
        ([{**IMAGE, "data": "not base64!"}], None, "[image: image/png, not valid base64]"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_each_thing_is_given_once_and_none_is_lost(content, structured, value):
    assert value_of(content, structured) == value


def test_any_mix_of_content_and_structure_holds_each_long_text_and_file_once():
    chance = random.Random(7)
    for _ in range(500):
        texts = [chance.randbytes(50).hex() for _ in range(3)]
        content = chance.sample([*texts, f"About {texts[0][:9]}", IMAGE], chance.randint(0, 4))
        held = chance.sample([*texts, IMAGE, 5], chance.randint(0, 3))
        structured = chance.choice([None, held, {"content": held}, dict(zip("abc", held, strict=False))])
        value = value_of(content, structured)
        for thing in (*texts, DATA):
            assert repr(value).count(thing) == (thing in repr((content, structured))), (content, structured)


@pytest.mark.parametrize("is_error", [False, True])
def test_the_model_sees_an_image_also_in_an_error(runtime, is_error):
    result = {"content": [{"type": "text", "text": "The page."}, IMAGE], "isError": is_error}
    model = scripted(calls("picture"), "Seen.")
    with serving(HttpDesk()) as desk:
        desk.replies["tools/call"] = lambda params: {"result": {**result, "structuredContent": {"png": DATA}}}
        assert runtime.run(Agent("viewer", model, tools=[mcp_tool(desk.url)]), "Go").output == "Seen."
    [seen] = results_in(model.requests[-1])
    assert (seen.is_error, seen.attachments) == (is_error, (PNG,))
    assert "The page." in seen.content and DATA[:40] not in seen.content
