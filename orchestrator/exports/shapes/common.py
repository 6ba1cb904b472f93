"""What every shape works with."""

from typing import Any

from loomwork.clients.errors import JobError
from loomwork.orchestrator.exports.options import Options
from loomwork.orchestrator.exports.report import Report
from loomwork.orchestrator.exports.runs import Response, Run
from loomwork.orchestrator.exports.sieve import Sieve
from loomwork.orchestrator.prompts import transcript

type Example = dict[str, Any]


class Shaping:
    def __init__(self, options: Options, runs: list[Run], sieve: Sieve, report: Report) -> None:
        for run in runs:
            _check(options, run)
        self.options = options
        self.sieve = sieve
        self.report = report
        # TRL has no conversational form of stepwise data.
        has_chat = any(run.job.input.chat for run in runs) and options.format != "prm"
        self._is_conversational = options.style == "conversational" if options.style else has_chat

    def prompt(self, response: Response) -> object:
        text, messages = response.prompt
        if self._is_conversational:
            return messages or [{"role": "user", "content": text}]
        # A trainer joins the two texts as they are, and here no template parts them.
        if len(messages) > 1:
            return f"{transcript(messages)}\n\nAssistant:\n"
        return f"{text}\n" if messages else text

    def completion(self, response: Response) -> object:
        if self._is_conversational:
            return [{"role": "assistant", "content": response.text}]
        return response.text


def _check(options: Options, run: Run) -> None:
    scorers, format = run.job.scorer, options.format
    if not scorers and (format in ("dpo", "kto", "prm") or options.min_score is not None):
        need = format if options.min_score is None else "--min-score"
        raise JobError(f"{need} needs scores, and the run in {run.folder} had no scorer")
    if format == "prm" and run.job.search.strategy == "enumerate":
        raise JobError("prm needs a search in steps, and enumerate scores only whole completions")
    is_log_odds = all(scorer.kind in ("questions", "bayesian") for scorer in scorers)
    if format in ("kto", "prm") and options.threshold is None and not is_log_odds:
        raise JobError(
            f"{format} needs --threshold, the least score that is labelled true: the scores in "
            f"{run.folder} are not a judge's log-odds, for which 0 is the default"
        )
