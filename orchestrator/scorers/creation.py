"""Makes a job's scorers from their settings and connected models."""

from loomwork.orchestrator.models import Models
from loomwork.orchestrator.scheduler import Ticket
from loomwork.orchestrator.scorers import Scorer
from loomwork.orchestrator.scorers.bayesian import BayesianScorer
from loomwork.orchestrator.scorers.perplexity import PerplexityScorer
from loomwork.orchestrator.scorers.process_reward import ProcessRewardScorer
from loomwork.orchestrator.scorers.questions import QuestionScorer
from loomwork.orchestrator.scorers.reward import RewardScorer
from loomwork.orchestrator.settings.scorers import ScorerSettings


async def create_scorer(
    number: int, settings: ScorerSettings, models: Models, ticket: Ticket
) -> tuple[Scorer, ScorerSettings]:
    """The settings come back with the choices that they left open made."""
    if settings.kind == "python" or settings.kind == "answer":
        return models.own_scorers[number], models.own_scorers[number].settings
    role = f"scorer.{number}"
    model = models.by_role[role]
    scorer: QuestionScorer | BayesianScorer | RewardScorer | ProcessRewardScorer | PerplexityScorer
    match settings.kind:
        case "questions":
            scorer = await QuestionScorer.create(settings, model, ticket)
        case "bayesian":
            scorer = await BayesianScorer.create(settings, model, ticket)
        case "reward":
            scorer = await RewardScorer.create(settings, model, ticket)
        case "process_reward":
            scorer = await ProcessRewardScorer.create(settings, model, ticket)
        case "perplexity":
            scorer = await PerplexityScorer.create(settings, model, ticket)
    return scorer, models.as_served(role, scorer.settings)
