"""/classify, for sequence classifiers and reward models."""

import math
import time
import uuid
from typing import Any

from loomwork.clients import wire
from loomwork.clients.errors import RequestRejected
from loomwork.orchestrator.logspace import logsumexp
from loomwork.servers.engine.architectures import classifies_tokens
from loomwork.servers.engine.core import Engine
from loomwork.servers.engine.sequence import Sequence
from loomwork.servers.engine.text import TextStream
from loomwork.servers.routes.tokens import render, to_prompts


def to_sequences(request: wire.ClassifyRequest, engine: Engine) -> list[Sequence]:
    if engine.task != "classifier":
        raise RequestRejected("this model has no classification head: use /v1/completions")
    if classifies_tokens(engine.config):
        raise RequestRejected("this model has a head for each token: use /pooling")
    if request.messages and request.input is None:
        text = render(request.messages, engine, add_generation_prompt=False)
        prompts = to_prompts(text, request.add_special_tokens is True, engine)
    elif request.input is not None and not request.messages:
        prompts = to_prompts(request.input, request.add_special_tokens is not False, engine)
    else:
        raise RequestRejected("give either input or messages")
    if engine.is_on_the_trie:
        # transformers, which trained the head, reads it at the last token that is not padding.
        pad = getattr(engine.config.get_text_config(), "pad_token_id", None)
        for prompt in prompts:
            while len(prompt) > 1 and prompt[-1] == pad:
                prompt.pop()
    return [to_sequence(prompt, engine) for prompt in prompts]


def to_sequence(prompt: list[int], engine: Engine) -> Sequence:
    return Sequence(prompt, 1, TextStream(engine.tokenizer.backend_tokenizer, []))


def to_reply(
    request: wire.ClassifyRequest, engine: Engine, sequences: list[Sequence]
) -> wire.Classification:
    data, names = [], engine.config.id2label
    for index, sequence in enumerate(sequences):
        logits = sequence.class_logits
        label = names.get(logits.index(max(logits)))
        values = logits if request.use_activation is False else activate(logits, engine.config)
        data.append(wire.Classified(index, label, values, len(logits)))
    num_tokens = sum(len(sequence.prompt) for sequence in sequences)
    usage, name = wire.Usage(num_tokens, 0, num_tokens), f"classify-{uuid.uuid4().hex}"
    created, labels = int(time.time()), label_names(engine)
    return wire.Classification(request.model or "", data, usage, name, created, labels=labels)


def label_names(engine: Engine) -> list[str]:
    return [str(name) for _, name in sorted(engine.config.id2label.items())]


def activate(logits: list[float], config: Any) -> list[float]:
    """As vLLM chooses: nothing for a regression, sigmoids for lone labels, or else a softmax."""
    if config.problem_type == "regression":
        return logits
    if config.problem_type == "multi_label_classification" or len(logits) == 1:
        return [math.exp(logit - logsumexp([logit, 0])) for logit in logits]
    total = logsumexp(logits)
    return [math.exp(logit - total) for logit in logits]
