"""Translates between the wire protocol's bodies and the engine's sequences."""

import itertools
import random
import time
import uuid
from typing import cast

from loomwork.clients import wire
from loomwork.clients.errors import RequestRejected
from loomwork.servers.engine.core import Engine
from loomwork.servers.engine.sequence import Distribution, Sequence
from loomwork.servers.engine.text import TextStream


def to_sequences(request: wire.CompletionRequest, engine: Engine) -> list[Sequence]:
    """One sequence for each choice, in the order of the reply. Rejects what vLLM rejects."""
    distribution = Distribution(
        1.0 if request.temperature is None else request.temperature,
        request.top_k or 0,
        request.top_p or 1.0,
        request.repetition_penalty or 1.0,
    )
    if request.stream:
        raise RequestRejected("stream is not supported")
    if request.n > 1 and distribution.temperature == 0:
        raise RequestRejected("n must be 1 at temperature 0")
    if request.min_tokens > request.max_tokens:
        raise RequestRejected("min_tokens must not be above max_tokens")
    if request.logprob_token_ids and request.logprobs is None:
        raise RequestRejected("logprob_token_ids needs logprobs to be set")
    check_token_ids(request.logprob_token_ids or [], engine)
    prompts = _prompts(request, engine)
    if len(prompts) > wire.MAX_PROMPTS or len(prompts) * request.n > wire.MAX_CHOICES:
        raise RequestRejected(
            f"a request can have {wire.MAX_PROMPTS} prompts and {wire.MAX_CHOICES} choices at most"
        )
    stop = [request.stop] if isinstance(request.stop, str) else request.stop or []
    return [
        Sequence(
            prompt,
            min(request.max_tokens, engine.context_tokens - len(prompt)),
            TextStream(
                engine.tokenizer.backend_tokenizer, prompt, stop, request.skip_special_tokens
            ),
            distribution,
            request.min_tokens,
            min(request.logprobs or 0, engine.vocab_size),
            tuple(request.logprob_token_ids or ()),
            random.random if request.seed is None else random.Random(request.seed + j).random,
        )
        for prompt, j in itertools.product(prompts, range(request.n))
    ]


def check_token_ids(token_ids: list[int], engine: Engine) -> None:
    if token_ids and max(token_ids) >= engine.vocab_size:
        raise RequestRejected(f"token id {max(token_ids)} is out of the vocabulary")


def _prompts(request: wire.CompletionRequest, engine: Engine) -> list[list[int]]:
    listed = [request.prompt] if isinstance(request.prompt, str) else request.prompt
    kinds = set(map(type, listed))
    if kinds == {str}:
        encodings = engine.tokenizer.backend_tokenizer.encode_batch_fast(
            listed, add_special_tokens=request.add_special_tokens
        )
        prompts = [encoding.ids for encoding in encodings]
    elif len(kinds) == 1:
        prompts = cast(list[list[int]], [listed] if kinds == {int} else listed)
    else:
        raise RequestRejected("prompt must be text, token ids, or a list of either kind")
    for prompt in prompts:
        if not prompt:
            raise RequestRejected("a prompt is empty")
        if len(prompt) >= engine.context_tokens:
            raise RequestRejected(
                f"a prompt has {len(prompt)} tokens, which leaves no room in this model's "
                f"maximum context length of {engine.context_tokens}"
            )
        check_token_ids(prompt, engine)
    return prompts


def to_completion(
    request: wire.CompletionRequest, name: str, engine: Engine, sequences: list[Sequence]
) -> wire.Completion:
    choices = []
    for index, sequence in enumerate(sequences):
        assert sequence.finish_reason
        choice = wire.Choice(
            index, sequence.text.text, sequence.finish_reason, sequence.text.stop_reason
        )
        if request.logprobs is not None:
            choice.logprobs = _logprobs(sequence, engine, request.return_tokens_as_token_ids)
        if request.return_token_ids:
            choice.token_ids, choice.prompt_token_ids = sequence.output, sequence.prompt
        choices.append(choice)
    num_prompt = sum(len(sequence.prompt) for sequence in sequences[:: request.n])
    num_output = sum(len(sequence.picks) for sequence in sequences)
    usage = wire.Usage(num_prompt, num_output, num_prompt + num_output)
    return wire.Completion(name, choices, usage, f"cmpl-{uuid.uuid4().hex}", int(time.time()))


def _logprobs(sequence: Sequence, engine: Engine, as_token_ids: bool) -> wire.Logprobs:
    decode = engine.tokenizer.backend_tokenizer.decode

    def name(token_id: int) -> str:
        return wire.token_key(token_id) if as_token_ids else str(decode([token_id], False))

    logprobs = wire.Logprobs([], [], [])
    for pick in sequence.picks:
        token, logprob = name(pick.token_id), max(pick.logprob, wire.LOGPROB_FLOOR)
        others = {name(other): max(lp, wire.LOGPROB_FLOOR) for other, lp in pick.others.items()}
        logprobs.tokens.append(token)
        logprobs.token_logprobs.append(logprob)
        logprobs.top_logprobs.append({token: logprob} | others)
    return logprobs


def tokenize(request: wire.TokenizeRequest, engine: Engine) -> wire.Tokenized:
    if request.messages:
        text, add_special_tokens = _render(request.messages, engine), False
    elif request.prompt is not None:
        text, add_special_tokens = request.prompt, True
    else:
        raise RequestRejected("give either prompt or messages")
    if request.add_special_tokens is not None:
        add_special_tokens = request.add_special_tokens
    encoding = engine.tokenizer.backend_tokenizer.encode(
        text, add_special_tokens=add_special_tokens
    )
    return wire.Tokenized(encoding.ids, len(encoding), engine.context_tokens)


def _render(messages: list[dict[str, str]], engine: Engine) -> str:
    if not engine.tokenizer.chat_template:
        raise RequestRejected("this model has no chat template")
    try:
        return str(
            engine.tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=False
            )
        )
    except Exception as error:  # a template is the model's own program, and raises what it likes
        raise RequestRejected(f"the model does not accept these messages: {error}") from error
