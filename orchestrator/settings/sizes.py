"""Works out the sizes that a search leaves unset, so that it reaches the end of a response."""

import math

from loomwork.orchestrator.settings.ceilings import MAX_NODES
from loomwork.orchestrator.settings.models import GeneratorSettings
from loomwork.orchestrator.settings.search import STEPWISE, SearchSettings

_WIDTH = 8  # responses' worth of nodes for each result
_CANDIDATES_PER_RESULT = 4
_EXPANSIONS_PER_RESULT = 64
_EXPANSIONS_PER_TOKEN = 4  # so that enumerate can follow a long text to its end


def sized(search: SearchSettings, generator: GeneratorSettings, has_scorer: bool) -> SearchSettings:
    """A fault is a ValueError, since this is done as a job is checked."""
    if not has_scorer:
        _check_needs_no_scorer(search)
    strategy, results = search.strategy, search.results
    depth = math.ceil(generator.max_tokens / generator.usual_step_tokens)
    # Where the width is fixed, a budget is only a cap, and a delimited step may be one token.
    max_depth = generator.max_tokens if generator.step_delimiter else depth
    # These follow one line of descent, so only a subtree of its own keeps a result apart.
    has_one_line = strategy in ("shuttle", "particle", "mcts")
    usual_subtrees = results if has_one_line and search.diversity else 1
    if strategy == "rollouts":
        usual_subtrees = _CANDIDATES_PER_RESULT * results
        usual_subtrees = min(usual_subtrees, search.budget or usual_subtrees)
    subtrees = search.subtrees or usual_subtrees
    each = math.ceil(results / subtrees)
    is_one_beam = strategy == "beam" and subtrees == 1
    beam_width = search.beam_width or (max(2, each) if is_one_beam else each)
    round_budget = search.round_budget or 2 * search.n_expand * beam_width
    affordable = max(1, search.budget // (subtrees * depth)) if search.budget else _WIDTH * each
    particles = search.particles or affordable
    candidates = search.candidates or (_CANDIDATES_PER_RESULT if has_scorer else 1) * results
    along_a_text = generator.max_tokens * _EXPANSIONS_PER_TOKEN
    widths = {
        "weave": round_budget,
        "beam": subtrees * beam_width * search.n_expand,
        "particle": subtrees * particles,
        "mcts": subtrees * round_budget,
    }
    budgets = {name: width * max_depth for name, width in widths.items()} | {
        "rollouts": most_rollouts(subtrees, search.n_expand, max_depth) * max_depth,
        "best_of_n": results * (_WIDTH if has_scorer or search.vote else 1),
        "enumerate": results * _EXPANSIONS_PER_RESULT + along_a_text,
        "propose": candidates * (1 + search.answers),
        "score": 1,
    }
    budget = search.budget or budgets.get(strategy, _WIDTH * max(results, subtrees) * depth)
    # A budget that is only a cap may be cut to the ceiling, if the usual search fits under that.
    usual = {name: width * depth for name, width in widths.items()}
    usual |= {"rollouts": subtrees * depth, "enumerate": results}
    if not search.budget and (num_nodes := usual.get(strategy, budget)) > MAX_NODES:
        raise ValueError(
            f"{strategy} would make {num_nodes:,} nodes for each row, and the limit is "
            f"{MAX_NODES:,}: lower {_causes(search)}"
        )
    budget = min(budget, MAX_NODES)
    if strategy == "propose" and results > candidates:
        raise ValueError(f"search.results is above search.candidates ({candidates})")
    if strategy == "propose" and budget < budgets["propose"]:
        raise ValueError("search.budget is below candidates * (1 + answers); leave it out")
    if max(results, subtrees) > budget and strategy != "enumerate":
        larger = "results" if results > budget else "subtrees"
        raise ValueError(f"search.{larger} is above search.budget ({budget})")
    sizes = {"subtrees": subtrees, "beam_width": beam_width, "round_budget": round_budget}
    sizes |= {"particles": particles, "candidates": candidates, "budget": budget}
    sizes = {name: min(size, MAX_NODES) for name, size in sizes.items()}  # to be read back
    screen = strategy == "shuttle" if search.screen is None else search.screen
    return search.model_copy(update=sizes | {"screen": screen})


def most_rollouts(subtrees: int, n_expand: int, max_depth: int) -> int:
    return subtrees * (1 + n_expand * max_depth.bit_length())


def _causes(search: SearchSettings) -> str:
    """The settings that a default budget has followed from."""
    sizes = "results", "subtrees", "n_expand", "beam_width", "round_budget", "particles"
    given = [name for name in (*sizes, "candidates", "answers") if name in search.model_fields_set]
    causes = " or ".join(f"search.{name}" for name in given)
    if search.strategy in ("best_of_n", "propose"):
        return causes
    return f"{causes and causes + ' or '}generator.max_tokens, or set search.budget"


def _check_needs_no_scorer(search: SearchSettings) -> None:
    lack = "needs a scorer: give a --question"
    if search.strategy in STEPWISE:
        raise ValueError(f"{search.strategy} {lack}, or sample with --strategy best_of_n")
    if search.strategy == "score":
        raise ValueError(f"score {lack}")
    if search.vote == "weighted":
        raise ValueError(f"a weighted vote {lack}")
    if search.target is not None:
        raise ValueError(f"search.target {lack}")
