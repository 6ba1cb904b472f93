"""Drives an engine directly, and holds it to a plain transformers forward pass."""

import random

import pytest
import torch

from loomwork.clients.wire import ClassifyRequest
from loomwork.orchestrator.hosting import Hosting
from loomwork.orchestrator.settings.models import LoadSettings
from loomwork.servers.engine.assembly import load_engines
from loomwork.servers.engine.sequence import Distribution, Sequence
from loomwork.servers.engine.text import TextStream
from loomwork.servers.routes import classify


def load_one(name, cache_gib=0.01, **settings):
    settings = LoadSettings(**{"dtype": "float32"} | settings)
    return load_engines(Hosting({str(name): settings}, cache_gib=cache_gib))[str(name)]


def finish(engine, sequences):
    for sequence in sequences:
        engine.backend.add(sequence)
    while engine.has_work:
        engine.step()
    assert engine.backend.load.cache_usage == 0
    return sequences


def generate(engine, prompts, n=1, max_tokens=6, seed=None, **fields):
    """Without a seed the siblings differ, and so do their lengths."""
    sequences = [
        Sequence(
            prompt,
            max_tokens + sibling,
            TextStream(engine.tokenizer.backend_tokenizer, []),
            Distribution(temperature=1.5, top_k=40),
            min_tokens=max_tokens + sibling,
            named_token_ids=(5, 6),
            uniform=random.Random(seed or f"{prompt}{sibling}").random,
            **fields,
        )
        for prompt in prompts
        for sibling in range(n)
    ]
    return finish(engine, sequences)


def plain_forward(model):
    return torch.inference_mode()(lambda ids: model(torch.tensor([ids])).logits[0].log_softmax(-1))


def check_picks(picks, rows, tolerance=1e-3):
    for row, pick in zip(rows, picks, strict=True):
        assert pick.logprob == pytest.approx(row[pick.token_id].item(), abs=tolerance)
        expected = {token_id: row[token_id].item() for token_id in pick.others}
        assert pick.others == pytest.approx(expected, abs=tolerance)


def check_sequences(sequences, reference, tolerance=1e-3):
    for sequence in sequences:
        rows, split = reference(sequence.prompt + sequence.output)[:-1], len(sequence.prompt) - 1
        assert len(sequence.picks) == sequence.max_tokens
        assert all(pick.others.keys() == {5, 6} for pick in sequence.picks)
        check_picks(sequence.picks, rows[split:], tolerance)
        if sequence.scores_prompt:
            assert [pick.token_id for pick in sequence.prompt_picks] == sequence.prompt[1:]
            check_picks(sequence.prompt_picks, rows[:split], tolerance)
            for row, pick in zip(rows, sequence.prompt_picks, strict=False):
                top = row.topk(sequence.num_top_prompt_logprobs).values.tolist()
                assert list(pick.others.values()) == pytest.approx(top, abs=tolerance)
                above = [
                    (row > pick.logprob + slack).sum() for slack in (2 * tolerance, -2 * tolerance)
                ]
                assert above[0] < pick.rank <= above[1]


def ragged_prompts(longest=190):
    rng = random.Random(0)
    shared = rng.choices(range(10, 300), k=40)
    return [shared + rng.choices(range(10, 300), k=size) for size in (0, 3, longest - 40)] + [[7]]


def check_a_tree_workload(engine, reference, tolerance=1e-3, longest=190):
    """Siblings, then their children and ragged questions about them, partly from the cache."""
    prompts = ragged_prompts(longest)
    first = generate(engine, prompts, n=3)
    texts = [sequence.prompt + sequence.output for sequence in first[::4]]
    second = generate(engine, [text + [9] * size for text in texts for size in (0, 4)] + prompts)
    rescored = generate(engine, [*texts, [7]], max_tokens=2, num_top_prompt_logprobs=2)
    check_sequences(first + second + rescored, reference, tolerance)


def check_a_classifier(engine, model, tolerance=1e-3):
    prompts = [*ragged_prompts(), [7], [7, 8, 0, 0]]  # the last ends with the padding token
    request = ClassifyRequest(input=[prompt[:] for prompt in prompts])
    sequences = finish(engine, classify.to_sequences(request, engine))
    for prompt, sequence in zip(prompts, sequences, strict=True):
        ids = torch.tensor([prompt])
        expected = model(input_ids=ids, attention_mask=torch.ones_like(ids)).logits[0].tolist()
        assert sequence.class_logits == pytest.approx(expected, abs=tolerance)
