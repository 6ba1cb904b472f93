"""A judge and the list of criteria that it is asked about every response."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from loomwork.clients.errors import JobError
from loomwork.clients.log import log
from loomwork.clients.model import Model
from loomwork.orchestrator.access import resolve_chat
from loomwork.orchestrator.scheduler import Ticket
from loomwork.orchestrator.scorers import Case, try_out
from loomwork.orchestrator.scorers.judge_prompt import JudgePrompts
from loomwork.orchestrator.scorers.judges import Judge, Verdict, choose_method, create_judge
from loomwork.orchestrator.settings.questions import JudgeSettings

# Coverage is the share of yes and no in a judge's first token. A willing judge's is near 1.
_DOUBTFUL_COVERAGE = 0.5
EVERY_CRITERION = slice(None)


class Panel(NamedTuple):
    prompts: JudgePrompts
    judge: Judge

    async def ask(
        self, case: Case, responses: Sequence[str], which: slice = EVERY_CRITERION
    ) -> list[tuple[list[Verdict], bool]]:
        """For each response, a verdict for each criterion, and whether its prompts were cut."""
        prompts, cuts = await self.prompts.write(case, responses, which)
        verdicts = await self.judge.ask(case.ticket, prompts)
        n = len(verdicts) // max(1, len(cuts))
        return [(verdicts[i * n : (i + 1) * n], cut) for i, cut in enumerate(cuts)]


async def create_panel[S: JudgeSettings](
    settings: S, model: Model, ticket: Ticket
) -> tuple[Panel, S]:
    """Learn the judge's framing and how to read it, and refuse it if it does not answer."""
    if model.task == "classifier":
        raise JobError(f'{model.name} is a classifier, which answers nothing: set kind = "reward"')
    chat = await resolve_chat(model, settings.chat, "scorer.chat")
    if chat and settings.answer_suffix and not model.tokenizer:
        raise JobError(f"scorer.answer_suffix cannot be sent to the chat API of {model.name}")
    method = choose_method(settings, model, chat)
    settings = settings.model_copy(update={"chat": chat, "method": method})
    if settings.framing and not chat:
        raise JobError("scorer.chat_template_kwargs needs a chat template, and none is in use")
    frame = await model.template.frame(settings.framing) if chat and model.template else None
    panel = Panel(JudgePrompts(model, settings, frame), await create_judge(settings, model))
    await _check_coverage(panel, settings, model, ticket)
    return panel, settings


async def _check_coverage(
    panel: Panel, settings: JudgeSettings, model: Model, ticket: Ticket
) -> None:
    trials = await try_out(panel.ask, settings.columns, ticket, f"the judge {model.name}")
    coverage, name = min(
        (fmean(verdicts[i].coverage for verdicts, _ in trials), criterion.name)
        for i, criterion in enumerate(settings.asked)
    )
    if coverage < settings.min_coverage:
        raise JobError(
            f"the judge {model.name} begins only {coverage:.1%} of its answers to {name!r} with "
            f"{settings.yes[0]} or {settings.no[0]}, so its scores would be noise. "
            f"{await _cure(settings, model)}"
        )
    log.info(
        "judge",
        model=model.name,
        chat_template=settings.chat,
        coverage=round(coverage, 2),
        dialect=model.abilities.dialect,
        method=settings.method,
    )
    if coverage < _DOUBTFUL_COVERAGE:
        cure = await _cure(settings, model)
        log.warning(f"most of the judge's answers are neither yes nor no. {cure}")


async def _cure(settings: JudgeSettings, model: Model) -> str:
    if not settings.chat and await resolve_chat(model, "auto", "scorer.chat"):
        return "It has a chat template that is not in use: set scorer.chat = true"
    if settings.chat and not model.tokenizer:
        return (
            "Ask a question that yes or no answers, and end scorer.template with a request for "
            'just that. A model that reasons first needs scorer.method = "votes" and room in '
            "scorer.vote_tokens"
        )
    return (
        "Ask a question that yes or no answers, end scorer.template with a request for just "
        'that, or start the answer for it with scorer.answer_suffix (such as "\\nAnswer:"). Switch '
        "off a reasoning model's thinking in scorer.chat_template_kwargs. Or choose a stronger "
        "scorer.model"
    )
