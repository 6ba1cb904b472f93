"""From a request's text or messages to checked token ids, and back."""

from typing import Any, cast

from loomwork.clients import wire
from loomwork.clients.errors import RequestRejected
from loomwork.clients.requests import Message
from loomwork.servers.engine.core import Engine
from loomwork.servers.routes import conversation

_MAX_CHARS_PER_TOKEN = 64
_MAX_CHARS_TO_COUNT = 2**22  # clients count the tokens of a long text in order to cut it


def tokenize(request: wire.TokenizeRequest, engine: Engine) -> wire.Tokenized:
    if request.messages:
        text = render(
            request.messages,
            engine,
            request.add_generation_prompt,
            request.tools,
            request.chat_template_kwargs,
        )
        add_special_tokens = False
    elif request.prompt is not None:
        text, add_special_tokens = request.prompt, True
    else:
        raise RequestRejected("give either prompt or messages")
    if request.add_special_tokens is not None:
        add_special_tokens = request.add_special_tokens
    [token_ids] = _encode([text], add_special_tokens, engine, _MAX_CHARS_TO_COUNT)
    return wire.Tokenized(token_ids, len(token_ids), engine.context_tokens)


def detokenize(request: wire.DetokenizeRequest, engine: Engine) -> wire.Detokenized:
    check_token_ids(request.tokens, engine)
    tokenizer = engine.tokenizer.backend_tokenizer
    return wire.Detokenized(tokenizer.decode(request.tokens, skip_special_tokens=False))


def to_prompts(inputs: wire.Inputs, add_special_tokens: bool, engine: Engine) -> list[list[int]]:
    listed = [inputs] if isinstance(inputs, str) else inputs
    kinds = set(map(type, listed))
    if len(kinds) != 1:
        raise RequestRejected("a prompt must be text, token ids, or a list of either kind")
    if kinds != {int} and len(listed) > wire.MAX_PROMPTS:
        raise RequestRejected(f"a request can have {wire.MAX_PROMPTS} prompts at most")
    if kinds == {str}:
        prompts = _encode(cast(list[str], listed), add_special_tokens, engine)
    else:
        prompts = cast(list[list[int]], [listed] if kinds == {int} else listed)
    for prompt in prompts:
        if not prompt:
            raise RequestRejected("a prompt is empty")
        if engine.room_after(prompt) < 1:
            raise RequestRejected(
                f"a prompt has {len(prompt)} tokens, which leaves no room in this model's "
                f"maximum context length of {engine.context_tokens}{engine.context_hint}"
            )
        check_token_ids(prompt, engine)
    return prompts


def check_token_ids(token_ids: list[int], engine: Engine) -> None:
    if token_ids and max(token_ids) >= engine.vocab_size:
        raise RequestRejected(f"token id {max(token_ids)} is out of the vocabulary")


def render(
    messages: list[Message],
    engine: Engine,
    add_generation_prompt: bool = True,
    tools: list[dict[str, Any]] | None = None,
    variables: dict[str, Any] | None = None,
) -> str:
    return conversation.render(messages, engine.tokenizer, add_generation_prompt, tools, variables)


def _encode(
    texts: list[str], add_special_tokens: bool, engine: Engine, min_limit: int = 0
) -> list[list[int]]:
    # Refused unread, since tokenizing holds up every other request.
    max_chars = max(min_limit, engine.context_tokens * _MAX_CHARS_PER_TOKEN)
    if (longest := max(map(len, texts))) > max_chars:
        raise RequestRejected(
            f"a text of {longest} characters is far over this model's maximum context length of "
            f"{engine.context_tokens} tokens"
        )
    encode = engine.tokenizer.backend_tokenizer.encode_batch_fast
    return [encoding.ids for encoding in encode(texts, add_special_tokens=add_special_tokens)]
