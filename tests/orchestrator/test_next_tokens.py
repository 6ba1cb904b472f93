"""Token texts from a tokenizer that puts a space before every text, and falls back to bytes."""

from types import SimpleNamespace

import pytest

from loomwork.clients.connect import connect
from loomwork.clients.errors import JobError
from loomwork.clients.http import Transport, open_session
from loomwork.clients.pool import Patience
from loomwork.clients.requests import Reading
from loomwork.orchestrator import vocabulary
from loomwork.orchestrator.next_tokens import NextTokens
from loomwork.orchestrator.prompts import RowPrompt
from loomwork.orchestrator.settings.models import GeneratorSettings
from loomwork.orchestrator.steps import Stepper
from loomwork.orchestrator.tree import Node
from tests.support.tiny_models import sentencepiece_tokenizer
from tests.support.toy_tokens import TokenServer

tokenizer = sentencepiece_tokenizer()


@pytest.fixture
async def model(monkeypatch):
    monkeypatch.setattr("tests.support.toy_tokens.EOS", tokenizer.eos_token_id)
    monkeypatch.setattr("tests.support.toy_server.encode", _encode)
    monkeypatch.setattr("tests.support.toy_tokens.decode", tokenizer.decode)
    monkeypatch.setattr("tests.support.toy_server.decode", tokenizer.decode)
    async with TokenServer().running() as server, open_session() as session:
        yield await connect(None, [Transport(session, server.url)], Patience())


def _encode(text):
    return tokenizer.encode(text, add_special_tokens=False)


@pytest.mark.parametrize(
    ("written", "stop", "text", "finishes"),
    [
        ("a  b a日本\n語</s>", [], " a  b a日本\n語", ["eos"]),
        ("a<s>b", [], " a<s>b", []),
        ("b a日本", ["a日本"], " b ", ["stop"]),
    ],
)
async def test_a_path_reads_as_it_does_when_decoded_whole(model, written, stop, text, finishes):
    token_ids = _encode(written)
    ahead = iter(token_ids)

    async def read(*_):
        return [Reading([-1.0, -2.0, -3.0], 1, token_ids=(next(ahead), 3 + 0xE6, 3 + 0x80))]

    settings = GeneratorSettings(stop=stop)
    stepper = Stepper(settings, model, SimpleNamespace(read=read), RowPrompt("x", "", (1, 270)))
    reader, node = NextTokens(settings, model), Node(0, b"", None, stepper.first_step())
    for _ in token_ids:
        [[step, *_]] = await reader.after(stepper, [node], 20)
        node = node.add_child(0, b"", step)
    assert node.text == text
    assert [each.step.finish for each in node.lineage() if each.has_ended] == finishes


async def test_a_text_that_holds_the_separator_spoils_no_other(model):
    known = vocabulary.Vocabulary(model)
    await known.prepare()
    texts = ["a", f"b {vocabulary._SEPARATOR} c", "d"]
    await known.learn([tuple(_encode(text)) for text in texts])
    assert list(known.texts.values()) == [f" {text}" for text in texts]


async def test_a_longer_list_than_the_server_allows_is_refused(model):
    with pytest.raises(JobError, match="1 to 20 tokens"):
        await NextTokens(GeneratorSettings(), model).after(None, [], 21)
