"""The most that a strategy can ask for one row, and the disk that its record can take."""

from typing import NamedTuple

from loomwork.orchestrator.job import Job
from loomwork.orchestrator.settings.questions import JudgeSettings
from loomwork.orchestrator.settings.search import STEPWISE
from loomwork.orchestrator.settings.sizes import most_rollouts

_TEXT_BYTES = 8  # of a token. English takes about four.
_NODE_BYTES = 64  # compressed
_PART_BYTES = 24  # compressed: a question's score and coverage
_LINE_BYTES = 400  # of a record or a result, besides its text and the names of its scores
_TRACED_BYTES = 64  # compressed: one candidate token of both models
_PAGE_WASTE = 2  # SQLite may leave half of a page empty


class Work(NamedTuple):
    """Of the generator. Each sample is counted with a whole prompt, as some servers charge."""

    num_samples: int
    num_generated: int
    num_tokens_before: int  # of the response, in a sample's prompt
    num_scorings: int


def work_of(job: Job) -> Work:
    search, length = job.search, job.generator.max_tokens
    budget, results = search.budget, search.results
    if search.strategy == "rollouts":
        count = min(budget, most_rollouts(search.subtrees, search.n_expand, length)) + results
        return Work(budget + results, count * length, length, count)
    if search.strategy in STEPWISE:  # and then each result is carried on to its end
        generated = budget * min(job.generator.step_tokens, length) + results * length
        return Work(budget + results, generated, length, budget + results)
    if search.strategy == "best_of_n":  # a result that was screened out is scored again
        return Work(budget, budget * length, 0, budget + results * bool(search.screen))
    if search.strategy == "enumerate":
        return Work(budget, budget, length, results)
    if search.strategy == "propose":
        num_answers = search.candidates * search.answers
        return Work(num_answers, num_answers * length, 0, num_answers)
    if search.strategy == "score":
        return Work(0, 0, 0, 1)
    return Work(budget + results, (budget + results) * length, length, budget + results)


def tree_bytes(job: Job, num_prompt_tokens: int) -> int:
    """A tree, or about as much as the journal from which it grows."""
    work, num_nodes = work_of(job), job.search.budget + job.search.results + 1
    num_tokens = num_prompt_tokens + work.num_generated
    if job.prompter:  # a candidate is there three times, its prompt once and its answers twice
        num_tokens += job.search.candidates * (3 * job.prompter.max_tokens + num_prompt_tokens)
        num_tokens += work.num_generated
    if job.search.strategy == "enumerate":
        num_tokens += job.search.results * job.generator.max_tokens
    per_node = _NODE_BYTES + _PART_BYTES * len(_score_names(job))
    return _PAGE_WASTE * (num_tokens * _TEXT_BYTES + num_nodes * per_node)


def record_bytes(job: Job, num_prompt_tokens: int) -> int:
    """A row's line without its input, in results.jsonl and in SQLite, and its traces."""
    names = sum(len(name.encode()) + _PART_BYTES for name in _score_names(job))
    length = num_prompt_tokens if job.search.strategy == "score" else job.generator.max_tokens
    result = _LINE_BYTES + names + length * _TEXT_BYTES * (2 if job.generator.thinking else 1)
    if job.prompter:
        result *= 1 + job.search.answers
        result += (2 * job.prompter.max_tokens + num_prompt_tokens) * _TEXT_BYTES
    pair = job.generator.collaborate
    traced = length * (pair.trace_top_k + 1) * _TRACED_BYTES if pair and pair.trace else 0
    return stored_bytes(_LINE_BYTES + job.search.results * (result + traced))


def stored_bytes(num_line_bytes: int) -> int:
    return (1 + _PAGE_WASTE) * num_line_bytes


def _score_names(job: Job) -> list[str]:
    return [
        name
        for scorer in job.scorer
        for name in (
            [each.name for each in scorer.asked]
            if isinstance(scorer, JudgeSettings)
            else [scorer.kind]
        )
    ]
