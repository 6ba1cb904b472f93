import pytest

from loomwork.clients.errors import RequestRejected
from loomwork.clients.wire import CompletionRequest
from loomwork.servers.engine.sequence import Distribution
from loomwork.servers.routes import completions
from tests.support.engines import load_one
from tests.support.tiny_models import save_tiny


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    config = save_tiny(folder, "llama").generation_config
    config.update(do_sample=True, temperature=0.6, top_k=20)
    config.save_pretrained(folder)
    return load_one(folder)


def test_what_a_request_leaves_out_comes_from_the_generation_config(engine):
    [sequence] = completions.begin(CompletionRequest("a", top_k=0), engine).sequences
    assert sequence.distribution == Distribution(temperature=0.6, top_k=0)


def test_a_sentencepiece_token_keeps_its_space(engine):
    token_ids = engine.tokenizer.convert_tokens_to_ids(["\u2581a", "a", "\u2581"])
    assert [engine.token_text(token_id) for token_id in token_ids] == [" a", "a", " "]


def test_a_huge_text_is_refused_unread(engine):
    with pytest.raises(RequestRejected, match="1000000 characters is far over"):
        completions.begin(CompletionRequest("a" * 10**6), engine)
