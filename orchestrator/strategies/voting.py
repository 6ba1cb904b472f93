"""Best-of-N by a vote on the answer that each response gives."""

import math
import re
from collections import defaultdict

from loomwork.orchestrator.context import Context
from loomwork.orchestrator.logspace import logsumexp
from loomwork.orchestrator.strategies.results import by_score, commit
from loomwork.orchestrator.tree import Node


def elect(context: Context) -> list[Node]:
    """The winning answer's responses first, by score. Of tied answers, the best scored wins."""
    settings = context.settings
    voters: dict[str | None, list[Node]] = defaultdict(list)
    for node in by_score(context.root.children):
        # The last thing in a response that was cut off is no answer.
        counts = node.step.finish != "length" and not node.rejected_by
        answer = answer_in(context.answer_of(node), settings.answer_pattern) if counts else None
        voters[answer].append(node)
    abstainers = voters.pop(None, [])
    # A score is read as log-odds, and its probability is the weight of its vote.
    is_weighted = settings.vote == "weighted"
    tallies = {
        answer: logsumexp([-logsumexp([0, -node.value]) if is_weighted else 0.0 for node in nodes])
        for answer, nodes in voters.items()
    }
    total = logsumexp([-math.inf, *tallies.values()])
    ranked, shares = [], {}
    for answer in sorted(tallies, key=lambda answer: -tallies[answer]):
        shares[answer] = math.exp(tallies[answer] - total)
        for node in voters[answer]:
            node.details = {"answer": answer, "vote_share": shares[answer]}
            ranked.append(node)
    for node in abstainers:
        node.details = {"answer": None, "vote_share": 0.0}
    context.details.update(votes=shares, abstained=len(abstainers))
    context.keeps_order = True
    return commit(context, (ranked + abstainers)[: settings.results])


def answer_in(text: str, pattern: str | None) -> str | None:
    """The last match, or its first group that took part. Case and spacing do not count."""
    if pattern is not None:
        if not (matches := list(re.finditer(pattern, text))):
            return None
        text = next((group for group in matches[-1].groups() if group is not None), matches[-1][0])
    return " ".join(text.casefold().split()) or None
