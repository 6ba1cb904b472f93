"""Trains the SVM router on traces, to foresee where the two models' likeliest tokens differ."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray
from sklearn.svm import SVC

from loomwork.clients.errors import JobError
from loomwork.clients.wire import TracedToken
from loomwork.orchestrator.exports.traces import traces_in
from loomwork.orchestrator.hashing import row_digest
from loomwork.orchestrator.svm import NUM_FEATURES, Svm

# Training time grows with the square of this, and a router's time for each token in step with it.
_MAX_OF_A_CLASS = 4000
_MAX_TEST_TOKENS = 100_000
_DECIMALS = 6

# A line for each token: its features, and then 1 if the models disagree.
type _Table = NDArray[Any]


@dataclass(frozen=True)
class Report:
    """All but the first two are of the rows that were held out."""

    training_rows: int
    training_tokens: int
    rows: int
    tokens: int
    disagreeing: float  # as a share of the tokens, as the next three are
    routed: float
    accuracy: float
    agreement: float  # with the large model, if it chooses wherever the router says
    balanced_accuracy: float | None  # None unless both classes occur
    recall: float | None  # the share of the disagreements that are routed


def train_svm(folders: Sequence[Path], held_out: float, seed: int) -> tuple[Svm, Report]:
    """Whole rows are held out, since the tokens of one are much alike."""
    rng, rows = np.random.default_rng(seed), _read_rows(folders)
    if len(rows) < 2:
        raise JobError("a router needs the traces of two rows or more, since some are held out")
    rng.shuffle(rows)
    num_held = min(max(1, round(held_out * len(rows))), len(rows) - 1)
    test, rest = np.concatenate(rows[:num_held]), np.concatenate(rows[num_held:])
    classes = [rest[rest[:, -1] == label] for label in (0, 1)]
    if not (size := min(*map(len, classes), _MAX_OF_A_CLASS)):
        fact = "always agree" if len(classes[0]) else "never agree"
        raise JobError(f"in the training rows the models {fact}, so there is nothing to learn")
    training = np.concatenate([rng.permutation(each)[:size] for each in classes])
    features, test = training[:, :-1], rng.permutation(test)[:_MAX_TEST_TOKENS]
    gamma = 1 / (NUM_FEATURES * features.var(dtype=float))  # scikit-learn's "scale"
    fitted = SVC(gamma=gamma).fit(features, training[:, -1])
    svm = Svm(
        gamma=gamma,
        intercept=fitted.intercept_[0],
        weights=fitted.dual_coef_[0].round(_DECIMALS).tolist(),
        vectors=fitted.support_vectors_.round(_DECIMALS).tolist(),
    )
    is_routed, disagrees = fitted.predict(test[:, :-1]) == 1, test[:, -1] == 1
    recall = float(is_routed[disagrees].mean()) if disagrees.any() else None
    balanced = None
    if recall is not None and not disagrees.all():
        balanced = (recall + 1 - float(is_routed[~disagrees].mean())) / 2
    return svm, Report(
        training_rows=len(rows) - num_held,
        training_tokens=len(training),
        rows=num_held,
        tokens=len(test),
        disagreeing=float(disagrees.mean()),
        routed=float(is_routed.mean()),
        accuracy=float((is_routed == disagrees).mean()),
        agreement=float((is_routed | ~disagrees).mean()),
        balanced_accuracy=balanced,
        recall=recall,
    )


def _read_rows(folders: Sequence[Path]) -> list[_Table]:
    """Rows with equal inputs count as one, so that no prompt is on both sides."""
    rows = defaultdict(list)
    for trace in traces_in(folders):
        tokens = msgspec.json.decode(trace["tokens"], type=list[TracedToken])
        table = np.zeros((len(tokens), NUM_FEATURES + 1), dtype=np.float32)
        for line, token in zip(table, tokens, strict=True):
            line[:-1] = np.exp(token.small.logprobs[:NUM_FEATURES])
            line[-1] = token.small.token_ids[0] != token.large.token_ids[0]
        rows[row_digest(trace["input"])].append(table)
    return [np.concatenate(tables) for tables in rows.values()]
