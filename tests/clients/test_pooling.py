import pytest

from loomwork.clients.errors import BadReply
from loomwork.clients.http import Transport, open_session
from loomwork.clients.token_logits import TokenLogits
from loomwork.clients.vllm import VllmClient
from loomwork.clients.vllm_pooling import read_token_logits
from tests.support.toy_readers import ToyTokenClassifier

QUERY = TokenLogits(ord("\n"), 2)
PROMPTS = [tuple(b"z\nbb\n"), tuple(b"zz\nz")]


@pytest.fixture
async def served():
    async with ToyTokenClassifier().running() as server, open_session() as session:
        yield server, VllmClient(Transport(session, server.url), "toy")


@pytest.mark.parametrize("step_tag", [None, QUERY.token_id])
async def test_all_places_or_only_the_separators_read_alike(served, step_tag):
    server, client = served
    server.step_tag = step_tag
    readings = await read_token_logits(client, [*PROMPTS, "a health check"], QUERY)
    assert [each.logprobs for each in readings] == [[0, 1, 2, 1], [0, 2], [0, 0]]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda rows: rows[1:],
        lambda rows: rows[-1],
        lambda rows: [row[:1] for row in rows],
        lambda rows: [[None, 0] for _ in rows],
    ],
)
async def test_a_reply_of_the_wrong_shape_is_not_read(served, spoil):
    server, client = served
    server.spoil = spoil
    with pytest.raises(BadReply):
        await read_token_logits(client, PROMPTS, QUERY)
