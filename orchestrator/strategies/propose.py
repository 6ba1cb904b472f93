"""A prompter writes candidate prompts, the generator answers each, and the scorers rate that."""

from statistics import fmean

from msgspec import to_builtins

from loomwork.clients.errors import RowError
from loomwork.clients.tasks import gather
from loomwork.orchestrator.context import Context
from loomwork.orchestrator.records import to_result
from loomwork.orchestrator.strategies.results import by_score, commit
from loomwork.orchestrator.tree import Node, Score


async def propose(context: Context) -> list[Node]:
    settings = context.settings
    candidates: dict[str, Node] = {}
    for node in await context.generate(context.root, settings.candidates, to_end=True):
        candidates.setdefault(node.text.strip(), node)
    candidates.pop("", None)
    if not candidates:
        raise RowError("the prompter wrote only empty candidates")

    async def begin(text: str, node: Node) -> Node | RowError:
        try:
            return await context.begin(node, candidate=text)
        except RowError as error:  # one that is too long need not fail the others
            node.details = {"error": str(error)}
            return error

    outcomes = await gather(begin(text, node) for text, node in candidates.items())
    if not (starts := [each for each in outcomes if isinstance(each, Node)]):
        raise RowError(str(outcomes[0]))
    rated = await gather(_rate(context, start) for start in starts)
    results = commit(context, by_score(rated)[: settings.results])
    for start in starts:
        if start.origin in results:
            start.state = by_score(start.children)[0].state = "committed"
    return results


async def _rate(context: Context, start: Node) -> Node:
    candidate, settings = start.origin, context.settings
    assert candidate
    answers = by_score(await context.expand(start, settings.answers, to_end=True))
    candidate.details = {
        "prompt": context.prompt_of(start),
        "perplexity": await context.perplexity(start, candidate.text.strip()),
        "answers": to_builtins(list(map(to_result, answers))),
    }
    counted = answers[:1] if settings.aggregate == "best" else answers
    if scores := [answer.score for answer in counted if answer.score]:
        parts = {name: fmean(score.parts[name] for score in scores) for name in scores[0].parts}
        truncated = any(score.truncated for score in scores)
        candidate.score = Score(fmean(score.value for score in scores), parts, {}, truncated)
    return candidate
