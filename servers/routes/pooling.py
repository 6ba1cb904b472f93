"""/pooling, for token classifiers and process reward models."""

import itertools
import time
import uuid
from collections.abc import Awaitable, Callable

from loomwork.clients import wire
from loomwork.clients.errors import RequestRejected
from loomwork.clients.pooling_wire import QWEN_SEPARATOR, Pooled, Pooling, PoolingRequest
from loomwork.servers.engine.architectures import classifies_tokens, is_qwen_prm
from loomwork.servers.engine.core import Engine
from loomwork.servers.engine.sequence import Sequence
from loomwork.servers.routes.classify import activate, label_names, to_sequence
from loomwork.servers.routes.tokens import to_prompts

# Each prefix is a copy of its tokens, so only so many exist at a time.
_MAX_PREFIXES = 512

type Complete = Callable[[list[Sequence]], Awaitable[None]]
type _Rows = list[list[float]]


async def answer(request: PoolingRequest, engine: Engine, complete: Complete) -> Pooling:
    if not classifies_tokens(engine.config):
        route = "/classify" if engine.task == "classifier" else "/v1/completions"
        raise RequestRejected(f"this model has no head for each token: use {route}")
    prompts = to_prompts(request.input, request.add_special_tokens, engine)
    tag = request.at_token_id
    if is_qwen_prm(engine.config):  # as vLLM's STEP pooling does
        tag = engine.tokenizer.backend_tokenizer.token_to_id(QWEN_SEPARATOR)
    places = [[i for i, each in enumerate(prompt) if tag in (None, each)] for prompt in prompts]
    read = _read_prefixes if engine.is_on_the_trie else _read_whole
    data = []
    for index, rows in enumerate(await read(prompts, places, engine, complete)):
        is_raw = request.use_activation is False
        data.append(Pooled(index, rows if is_raw else [activate(r, engine.config) for r in rows]))
    num_tokens = sum(map(len, prompts))
    return Pooling(
        request.model or "",
        data,
        wire.Usage(num_tokens, 0, num_tokens),
        f"pool-{uuid.uuid4().hex}",
        int(time.time()),
        labels=label_names(engine),
        bos_token=engine.tokenizer.bos_token or "",
    )


async def _read_prefixes(
    prompts: list[list[int]], places: list[list[int]], engine: Engine, complete: Complete
) -> list[_Rows]:
    """A causal model's output at a place is that at the end of the prefix up to it.

    The trie computes what the prefixes share once. A place that it has cached costs one token.
    """
    rows: list[_Rows] = [[] for _ in prompts]
    wanted = ((number, place) for number, own in enumerate(places) for place in own)
    for group in itertools.batched(wanted, _MAX_PREFIXES, strict=False):
        prefixes = [tuple(prompts[number][: place + 1]) for number, place in group]
        sequences = {each: to_sequence(list(each), engine) for each in dict.fromkeys(prefixes)}
        await complete(list(sequences.values()))
        for (number, _), prefix in zip(group, prefixes, strict=True):
            rows[number].append(sequences[prefix].class_logits)
    return rows


async def _read_whole(
    prompts: list[list[int]], places: list[list[int]], engine: Engine, complete: Complete
) -> list[_Rows]:
    sequences, width = [to_sequence(prompt, engine) for prompt in prompts], engine.config.num_labels
    await complete(sequences)
    return [
        [sequence.class_logits[place * width : (place + 1) * width] for place in own]
        for sequence, own in zip(sequences, places, strict=True)
    ]
