import random
from collections import Counter

import pytest
import torch

from loomwork.servers.engine.sampler import pick_tokens, top_k
from loomwork.servers.engine.sequence import Distribution, Sequence

P = torch.tensor([0.25, 0.6, 0.05, 0.1])
N = 20_000


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, P),
        ({"distribution": Distribution(top_p=0.8)}, [5, 12, 0, 0]),
        ({"distribution": Distribution(top_k=3)}, [0.25, 0.6, 0, 0.1]),
        ({"distribution": Distribution(top_k=2, top_p=0.7)}, [0, 1, 0, 0]),
        ({"distribution": Distribution(temperature=0.5)}, P**2),
        ({"distribution": Distribution(temperature=0)}, [0, 1, 0, 0]),
        ({"distribution": Distribution(repetition_penalty=2)}, [0.25, 0.36, 0.05, 0.1]),
        ({"distribution": Distribution(allowed_token_ids=(0, 3))}, [0.25, 0, 0, 0.1]),
        ({"min_tokens": 1}, [0, 0.6, 0.05, 0.1]),
    ],
)
def test_tokens_follow_the_distribution_and_logprobs_stay_raw(fields, expected):
    uniform = random.Random(0).random
    sequences = [Sequence([1], 9, None, uniform=uniform, **fields) for _ in range(N)]
    picks = pick_tokens(P.log()[None], [0] * N, sequences, eos_token_ids=[0])
    counts = Counter(pick.token_id for pick in picks)
    for token, weight in enumerate(expected):
        share = float(weight / sum(expected))
        assert counts[token] / N == pytest.approx(share, abs=0.012 if share else 0)
    for token, logprob in {(pick.token_id, pick.logprob) for pick in picks}:
        assert logprob == pytest.approx(P[token].log().item(), abs=1e-5)


@pytest.mark.parametrize("size", [49152, 50257])
@pytest.mark.parametrize("k", [1, 50])
def test_top_k_by_groups_equals_torchs(k, size):
    logits = torch.randn(9, size, generator=torch.Generator().manual_seed(0))
    logits[0, 100:160] += 20
    logits[1, -1] += 20
    values, indices = top_k(logits, k)
    assert torch.equal(values, logits.topk(k).values)
    assert torch.equal(indices, logits.topk(k).indices)


def test_a_list_that_is_longer_than_the_vocabulary_has_all_of_it():
    [pick] = pick_tokens(P.log()[None], [0], [Sequence([1], 1, None, num_top_logprobs=99)], [0])
    assert list(pick.others) == [1, 0, 3, 2]
