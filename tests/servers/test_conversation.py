"""What a chat template is given. The expected values are those that vLLM 0.32.0 gives it."""

import json

import pytest

from loomwork.clients.chat_wire import ChatRequest
from loomwork.clients.errors import RequestRejected
from loomwork.clients.wire import TokenizeRequest
from loomwork.servers.routes import chat, tokens
from tests.support.engines import load_one
from tests.support.tiny_models import save_tiny, sentencepiece_tokenizer

USER = {"role": "user", "content": "hi"}


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("llama"), sentencepiece_tokenizer()
    tokenizer.chat_template = "{{ [messages, tools, mood | default('unset')] | tojson }}"
    save_tiny(folder, "llama", tokenizer, max_position_embeddings=1024)
    return load_one(folder)


def given(engine, messages, **fields):
    token_ids = tokens.tokenize(TokenizeRequest(messages=messages, **fields), engine).tokens
    assert chat.begin(ChatRequest(messages, **fields), engine).sequences[0].prompt == token_ids
    return engine.tokenizer.decode(token_ids)


def calling(arguments):
    call = {"type": "function", "function": {"name": "f", "arguments": arguments}, "id": "c1"}
    return {"role": "assistant", "content": None, "tool_calls": [call], "refusal": None}


def test_tools_and_calls_have_vllms_fields_in_its_order(engine):
    result = {"name": "f", "tool_call_id": "c1", "role": "tool", "content": "4", "other": 1}
    tools = [
        {"function": {"parameters": {"type": "object"}, "name": "f", "strict": None, "other": 1}},
        {"function": {"strict": True, "name": "g", "description": "d"}, "type": "function"},
    ]
    history = [USER, calling('{"b":1,"a":"é"}'), result]
    assert given(engine, history, tools=tools, chat_template_kwargs={"mood": False}) == (
        '[[{"role": "user", "content": "hi"}, {"role": "assistant", "content": "", "tool_calls": '
        '[{"id": "c1", "function": {"arguments": {"b": 1, "a": "é"}, "name": "f"}, "type": '
        '"function"}]}, {"role": "tool", "content": "4", "tool_call_id": "c1", "name": "f"}], '
        '[{"type": "function", "function": {"name": "f", "description": null, "parameters": '
        '{"type": "object"}}}, {"type": "function", "function": {"name": "g", "description": "d", '
        '"parameters": null, "strict": true}}], false]'
    )


@pytest.mark.parametrize("arguments", ["", "{", "[1]"])
def test_arguments_that_are_no_object_become_an_empty_one(engine, arguments):
    assert '"arguments": {}' in given(engine, [calling(arguments)])


@pytest.mark.parametrize("unset", [None, "auto"])
def test_what_is_empty_is_left_out_and_a_developer_joins_the_system(engine, unset):
    parts = [{"type": "text", "text": text} for text in ("a", "", "b")]
    history = [{"role": "assistant", "tool_calls": []}, {"role": "developer", "content": "d"}]
    history.append({"role": "system", "content": parts})
    expected = [{"role": "system", "content": "d\n\na\nb"}, {"role": "assistant", "content": ""}]
    text = given(engine, history, chat_template_kwargs={"mood": unset})
    assert json.loads(text) == [expected, None, "unset"]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": [USER, {"content": "a"}]}, r"`role` - at `\$.messages\[1\]`"),
        ({"messages": [USER | {"content": 1}]}, r"messages\[0\].content"),
        ({"messages": [USER | {"content": [{"type": "image_url"}]}]}, "image_url"),
        ({"messages": [calling({"a": 1})]}, "function.arguments"),
        ({"tools": [{"name": "f"}]}, r"`function` - at `\$.tools\[0\]`"),
        *(
            ({"chat_template_kwargs": {name: "{{ 1 }}"}}, f"cannot set {name}")
            for name in ("chat_template", "tokenize", "tools", "messages", "tokenizer_kwargs")
        ),
    ],
)
def test_a_wrong_shape_or_a_template_is_refused(engine, fields, cause):
    with pytest.raises(RequestRejected, match=cause):
        tokens.tokenize(TokenizeRequest(**{"messages": [USER]} | fields), engine)
