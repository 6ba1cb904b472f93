"""The SVM from its training to the engine, on traces whose rule is known."""

import msgspec
import numpy as np
import pytest
import torch

from loomwork.clients.errors import JobError
from loomwork.clients.wire import Likeliest, TracedToken
from loomwork.orchestrator import svm_training
from loomwork.orchestrator.pair import Pair
from loomwork.servers.engine.pair.routers import create_router

LOGITS = 3 * torch.randn(40, 30, 50, generator=torch.Generator().manual_seed(0))


def train(monkeypatch, disagrees, rows=range(40)):
    def token(row, logits):
        small = Likeliest([0] * 10, logits.log_softmax(-1).topk(10).values.tolist())
        large = Likeliest([int(disagrees(row, np.exp(small.logprobs[0])))], [0.0])
        return TracedToken(0, "", True, False, small, large)

    traces = [
        {"input": {"id": row}, "tokens": msgspec.json.encode([token(row, x) for x in LOGITS[row]])}
        for row in rows
    ]
    monkeypatch.setattr(svm_training, "traces_in", lambda folders: traces)
    return svm_training.train_svm([], 0.25, 0)


def test_the_engine_routes_by_the_rule_that_was_learnt(monkeypatch):
    svm, report = train(monkeypatch, lambda row, top: top < 0.35)
    assert (report.rows, report.tokens) == (10, 300)
    assert report.accuracy > 0.9
    logits = LOGITS.flatten(0, 1)
    routed = np.array(create_router(Pair("", None, svm))(logits))
    assert (routed == (logits.softmax(-1).amax(-1) < 0.35).numpy()).mean() > 0.9


def test_a_row_that_is_there_twice_is_never_on_both_sides(monkeypatch):
    _, report = train(monkeypatch, lambda row, top: top < 0.35, [*range(40), *range(40)])
    assert (report.training_rows, report.rows, report.tokens) == (30, 10, 600)


@pytest.mark.parametrize(("rows", "message"), [([0, 0], "two rows"), ([0, 1], "always agree")])
def test_traces_with_nothing_to_learn_are_refused(monkeypatch, rows, message):
    with pytest.raises(JobError, match=message):
        train(monkeypatch, lambda row, top: False, rows)
