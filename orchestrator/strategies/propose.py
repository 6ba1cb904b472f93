"""A prompter writes candidate prompts, the generator answers each, and the scorers rate that."""

from collections.abc import Coroutine
from statistics import fmean
from typing import Any

from msgspec import to_builtins

from loomwork.clients.errors import RowError
from loomwork.clients.tasks import gather
from loomwork.orchestrator.context import Context
from loomwork.orchestrator.records import describe_node
from loomwork.orchestrator.strategies.results import by_score, commit
from loomwork.orchestrator.tree import Node, Score


async def propose(context: Context) -> list[Node]:
    settings = context.settings
    candidates: dict[str, Node] = {}
    for node in await context.generate(context.root, settings.candidates, to_end=True):
        if not node.rejected_by:
            candidates.setdefault(context.answer_of(node).strip(), node)
    candidates.pop("", None)
    if not candidates:
        raise RowError("the prompter wrote only empty or rejected candidates")

    starts = await _survivors(
        {node: context.begin(node, candidate=text) for text, node in candidates.items()}
    )
    rated = await _survivors({node: _rate(context, node, start) for node, start in starts.items()})
    results = commit(context, by_score(rated)[: settings.results])
    for start in map(starts.__getitem__, results):
        start.state = by_score(start.children)[0].state = "committed"
    return results


async def _survivors[T](work: dict[Node, Coroutine[Any, Any, T]]) -> dict[Node, T]:
    """A candidate that is too long or is refused does not fail the others."""

    async def attempt(candidate: Node) -> T | RowError:
        try:
            return await work[candidate]
        except RowError as error:
            candidate.details = {"error": str(error)}
            return error

    outcomes = await gather(map(attempt, work))
    pairs = zip(work, outcomes, strict=True)
    done = {candidate: each for candidate, each in pairs if not isinstance(each, RowError)}
    if not done:
        raise RowError(str(outcomes[0]))
    return done


async def _rate(context: Context, candidate: Node, start: Node) -> None:
    settings = context.settings
    answers = by_score(await context.expand(start, settings.answers, to_end=True))
    candidate.details = {
        "prompt": context.prompt_of(start),
        "perplexity": await context.perplexity(start, context.answer_of(candidate).strip()),
        "answers": to_builtins(list(map(context.result_of, answers))),
    }
    candidate.rejected_by = answers[0].rejected_by
    passing = [answer for answer in answers if not answer.rejected_by]
    counted = passing[:1] if settings.aggregate == "best" else passing
    if scores := [answer.score for answer in counted if answer.score]:
        parts = {name: fmean(score.parts[name] for score in scores) for name in scores[0].parts}
        truncated = any(score.truncated for score in scores)
        candidate.score = Score(fmean(score.value for score in scores), parts, {}, truncated)
    await context.emit("node", **describe_node(candidate))
