"""A tokenizer that puts a space before every text, and falls back to bytes."""

from types import SimpleNamespace

import pytest

from loomwork.clients.connect import connect
from loomwork.clients.http import Transport, open_session
from loomwork.clients.pool import Patience
from loomwork.clients.requests import Sample
from loomwork.orchestrator.job import InputSettings
from loomwork.orchestrator.prompts import PromptBuilder
from loomwork.orchestrator.settings.models import GeneratorSettings
from loomwork.orchestrator.steps import Stepper
from loomwork.orchestrator.tree import Node
from tests.support.helpers import serving
from tests.support.tiny_models import save_tiny


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    save_tiny(folder, "llama", intermediate_size=48)
    with serving(folder) as url:
        yield url


@pytest.fixture
async def model(url):
    async with open_session() as session:
        yield await connect(None, [Transport(session, url)], Patience())


async def test_a_prompt_gets_one_bos_and_no_stray_space(model):
    builder = PromptBuilder(InputSettings(response_start="once"), model, chat=True)
    plain, odd = [await builder.build({"prompt": text}) for text in ("old", "a <s>old</s> b")]
    text = await model.tokenizer.decode(plain.token_ids)
    assert text.endswith("reply:once")
    assert await model.tokenizer.decode(odd.token_ids) == text.replace("old", "a <s>old</s> b")
    assert (odd.token_ids.count(1), odd.token_ids.count(2)) == (1, 1)


async def test_an_unfinished_character_does_not_take_its_neighbours_with_it(model):
    prompt = await PromptBuilder(InputSettings(), model, False).build({"prompt": "a"})
    token_ids = (await model.tokenizer.encode_continuation("日本語"))[:-1]

    async def sample(*_):
        return [Sample("日本", token_ids, [-1.0] * 8, "length", ends_mid_character=True)]

    stepper = Stepper(GeneratorSettings(), model, SimpleNamespace(sample=sample), prompt)
    root = Node(0, b"", None, stepper.first_step())
    [step] = await stepper.sample(root, stepper.sampling(root, 1, 8))
    assert step.text == "日本"
