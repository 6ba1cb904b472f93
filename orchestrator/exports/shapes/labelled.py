"""The shapes that label every response in a tree, or every step, as good or bad."""

from collections.abc import Iterable, Iterator

from loomwork.orchestrator.exports.runs import Response, Row, TreeNode, by_prompt, by_source
from loomwork.orchestrator.exports.shapes.common import Example, Shaping
from loomwork.orchestrator.exports.sieve import Sieve


def kto(rows: Iterable[Row], shaping: Shaping) -> Iterator[Example]:
    sieve, threshold = shaping.sieve, shaping.options.threshold or 0
    counts = shaping.report.labels = {True: 0, False: 0}
    for repeats in by_source(rows):
        leaves = (each for row in repeats for each in row.leaves())
        for group in by_prompt(sieve.sift(leaves)).values():
            for response in sieve.without_copies(group):
                counts[label := response.is_good(threshold)] += 1
                prompt, completion = shaping.prompt(response), shaping.completion(response)
                yield {"prompt": prompt, "completion": completion, "label": label}


def prm(rows: Iterable[Row], shaping: Shaping) -> Iterator[Example]:
    sieve, threshold = shaping.sieve, shaping.options.threshold or 0
    choose = _by_outcomes if shaping.options.labels == "outcomes" else _by_scores
    counts = shaping.report.labels = {True: 0, False: 0}
    for row in rows:
        branches, good_nodes = choose(row, threshold, sieve)
        for group in by_prompt(branches).values():
            for branch in sieve.without_copies(group):
                texts, nodes = _steps(branch)
                labels = [node.node in good_nodes for node in nodes]
                for label in labels:
                    counts[label] += 1
                yield {"prompt": shaping.prompt(branch), "completions": texts, "labels": labels}


def _by_scores(row: Row, threshold: float, sieve: Sieve) -> tuple[list[Response], set[int]]:
    """A branch that was given up at a bad step is kept too, to show where a response fails."""
    branches, good_nodes = [], set[int]()
    for leaf in row.leaves(with_unfinished=True):
        if not leaf.has_ended and leaf.value >= threshold:
            continue
        steps = leaf.path[1:]
        scores = {node.node: node.score for node in steps if node.score is not None}
        leaf.is_judged_whole = not any(node.truncated for node in steps)
        if leaf.score is not None and len(scores) < len(steps):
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
    return sieve.sift(whole), {node.node for leaf in good for node in leaf.path}


def _steps(response: Response) -> tuple[list[str], list[TreeNode]]:
    """Texts that join to the response. A stop string can take back the end of an earlier step."""
    texts, nodes, end = [], [], len(response.text)
    for node in reversed(response.path[1:]):
        start = 0 if node is response.path[1] else min(node.keep, end)
        if start < end:
            texts.append(response.text[start:end])
            nodes.append(node)
        end = start
    return texts[::-1], nodes[::-1]
