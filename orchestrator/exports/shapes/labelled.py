"""The shapes that label every response in a tree, or every step, as good or bad."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from loomwork.clients.errors import JobError
from loomwork.orchestrator.exports.options import Options
from loomwork.orchestrator.exports.runs import Response, Row, Run, by_prompt, by_source
from loomwork.orchestrator.exports.shapes.common import Example, Shaping
from loomwork.orchestrator.exports.sieve import Sieve


class _Rule(NamedTuple):
    threshold: float
    is_by_outcomes: bool


def _rule_for(options: Options, run: Run) -> _Rule:
    """Where gates alone decide, what passes them is good."""
    kinds, labels = {scorer.kind for scorer in run.job.scorer}, options.labels
    if is_rollouts := run.job.search.strategy == "rollouts":  # it scores no step
        labels = labels or "outcomes"
    if options.threshold is not None:
        return _Rule(options.threshold, labels == "outcomes")
    raters = [scorer for scorer in run.job.scorer if scorer.kind == "process_reward"]
    if options.format == "prm" and labels != "outcomes" and raters:
        return _Rule(raters[0].least or 0, False)
    if kinds <= {"questions", "bayesian"}:
        return _Rule(0, labels == "outcomes")
    if labels != "score" and (is_rollouts or all(scorer.required for scorer in run.job.scorer)):
        return _Rule(-math.inf, True)
    raise JobError(
        f"{options.format} needs --threshold, the least score that is labelled true: the scores in "
        f"{run.folder} are not a judge's log-odds, for which 0 is the default"
    )


def kto(rows: Iterable[Row], shaping: Shaping) -> Iterator[Example]:
    sieve, rules = shaping.sieve, {run: _rule_for(shaping.options, run) for run in shaping.runs}
    counts = shaping.report.labels = {True: 0, False: 0}
    for repeats in by_source(rows):
        leaves = (each for row in repeats for each in row.leaves())
        for group in by_prompt(sieve.sift(leaves)).values():
            for response in sieve.without_copies(group):
                counts[label := response.is_good(rules[response.row.run].threshold)] += 1
                yield shaping.exchange(response) | {"label": label}


def prm(rows: Iterable[Row], shaping: Shaping) -> Iterator[Example]:
    sieve, rules = shaping.sieve, {run: _rule_for(shaping.options, run) for run in shaping.runs}
    counts = shaping.report.labels = {True: 0, False: 0}
    for row in rows:
        threshold, is_by_outcomes = rules[row.run]
        branches, good = (_by_outcomes if is_by_outcomes else _by_scores)(row, threshold, sieve)
        for group in by_prompt(branches).values():
            for branch in sieve.without_copies(group):
                if (rated := branch.path[-1].whole_step_scores) and not is_by_outcomes:
                    steps = [(end, score >= threshold) for end, score in rated]
                else:
                    steps = [(n.keep + len(n.text), n.node in good) for n in branch.path[1:]]
                texts, labels = _cut(branch, steps)
                if branch.is_rejected and labels:
                    labels[-1] = False
                for label in labels:
                    counts[label] += 1
                yield {"prompt": shaping.prompt(branch), "completions": texts, "labels": labels}


def _by_scores(row: Row, threshold: float, sieve: Sieve) -> tuple[list[Response], set[int]]:
    """A branch that was given up at a bad step is kept too, to show where a response fails."""
    branches, good_nodes = [], set[int]()
    has_rater = any(scorer.kind == "process_reward" for scorer in row.run.job.scorer)
    for leaf in row.leaves(with_unfinished=True):
        if not leaf.has_ended and leaf.value >= threshold:
            continue
        steps = leaf.path[1:]
        scores = {node.node: node.score for node in steps if node.score is not None}
        leaf.is_judged_whole = not any(node.truncated for node in steps)
        # Beside responses that are split in steps, one that a gate kept from the rater stands out.
        is_by_nodes = len(scores) + (leaf.is_rejected and not has_rater) == len(steps)
        is_rated = leaf.path[-1].whole_step_scores or is_by_nodes
        if (leaf.score is not None or leaf.is_rejected) and not is_rated:
            sieve.taken["unscored-step"] += 1
        elif sieve.passes(leaf, may_be_unfinished=not leaf.has_ended):
            branches.append(leaf)
            if not leaf.is_outvoted:
                good_nodes.update([node for node, score in scores.items() if score >= threshold])
    return branches, good_nodes


def _by_outcomes(row: Row, threshold: float, sieve: Sieve) -> tuple[list[Response], set[int]]:
    """A step is good if any finished response that goes through it is."""
    whole = row.leaves()
    good = [leaf for leaf in whole if leaf.is_good(threshold) and not sieve.flaw(leaf)]
    if row.run.job.search.strategy == "rollouts":
        # A probe is one draw, which says too little of its own steps, and it repeats a beginning.
        probes = {id(e) for e in whole if not (e.path[-1].details or sieve.flaw(e))}
        if row.record["status"] == "ok":
            sieve.taken["probe"] += len(probes)
            whole = [leaf for leaf in whole if id(leaf) not in probes]
    return sieve.sift(whole), {node.node for leaf in good for node in leaf.path}


def _cut(response: Response, steps: list[tuple[int, bool]]) -> tuple[list[str], list[bool]]:
    """Texts that join to the response, from where each step ends in it, and their labels.

    A stop string can take back the end of an earlier step, and a dropped thought whole steps.
    """
    texts, labels, start = list[str](), list[bool](), 0
    for end, label in steps:
        text = response.text[start : max(start, end - response.num_dropped)]
        start += len(text)
        if texts and not (text.strip() and texts[-1].strip()):  # mere space is no step
            texts[-1] += text
            labels[-1] &= label
        elif text:
            texts.append(text)
            labels.append(label)
    return texts, labels
