import pytest
from transformers import AutoTokenizer

from loomwork.servers.engine.text import TextStream
from tests.support.helpers import MODEL
from tests.support.tiny_models import sentencepiece_tokenizer


@pytest.mark.parametrize(
    "load", [lambda: AutoTokenizer.from_pretrained(MODEL), sentencepiece_tokenizer]
)
def test_text_is_the_same_wherever_the_prompt_ends(load):
    tokenizer = load().backend_tokenizer
    text = "a 日本語, then 😀🧵 and é."
    token_ids = tokenizer.encode(text, add_special_tokens=False).ids

    def written(start, end):
        stream = TextStream(tokenizer, token_ids[:start])
        for token_id in token_ids[start:end]:
            stream.push(token_id, may_stop=True)
        return stream.text

    for split in range(1, len(token_ids)):
        assert "a" + written(1, split) + written(split, None) == text
