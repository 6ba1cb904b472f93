"""What every shape works with."""

from typing import Any

import msgspec

from loomwork.clients.errors import JobError
from loomwork.clients.requests import Message
from loomwork.clients.tool_calls import read_calls
from loomwork.orchestrator.exports.options import Options
from loomwork.orchestrator.exports.report import Report
from loomwork.orchestrator.exports.runs import Response, Run
from loomwork.orchestrator.exports.sieve import Sieve
from loomwork.orchestrator.messages import transcript

type Example = dict[str, Any]

_NO_TOOLS = "plain prompts do not show their tools; write --style conversational instead"
_MIXED_ARGUMENTS = (
    "only some runs have chat_template_kwargs, and TRL refuses the nulls of the others; "
    "export them apart"
)


class Shaping:
    def __init__(self, options: Options, runs: list[Run], sieve: Sieve, report: Report) -> None:
        for run in runs:
            _check(options, run)
        self.options = options
        self.runs = runs
        self.sieve = sieve
        self.report = report
        # TRL has no conversational form of stepwise data.
        has_chat = any(run.job.input.chat for run in runs) and options.format != "prm"
        self._is_conversational = options.style == "conversational" if options.style else has_chat
        if options.thinking == "apart" and not (
            self._is_conversational or options.format == "rows"
        ):
            raise JobError("--thinking apart needs messages: add --style conversational")
        if self._is_conversational and len({bool(run.job.input.framing) for run in runs}) > 1:
            report.notes.append(_MIXED_ARGUMENTS)

    def prompt(self, response: Response) -> object:
        text, messages = response.prompt
        if self._is_conversational:
            return messages or [{"role": "user", "content": text}]
        # A trainer joins the two texts as they are, and here no template parts them.
        if len(messages) > 1:
            return f"{transcript(messages)}\n\nAssistant:\n"
        return f"{text}\n" if messages else text

    def completion(self, response: Response) -> object:
        if not self._is_conversational:
            return response.text
        thought = response.text.removesuffix(response.answer)
        content, calls = read_calls(response.answer)
        if not (calls and "tools" in response.framing):
            content, calls = response.answer, []
        message: Message = {"role": "assistant", "content": thought + content}
        if self.options.thinking == "apart":
            message |= {"content": content, "reasoning_content": response.thinking or ""}
        return [message | {"tool_calls": calls} if calls else message]

    def framing(self, response: Response) -> Example:
        """As TRL takes it. The tools are JSON text, which any table holds unchanged."""
        if not (framing := response.framing):
            return framing
        if "tools" in framing:
            framing["tools"] = msgspec.json.encode(framing["tools"]).decode()
            if not self._is_conversational and _NO_TOOLS not in self.report.notes:
                self.report.notes.append(_NO_TOOLS)
        return framing if self._is_conversational else {}

    def exchange(self, response: Response) -> Example:
        example = {"prompt": self.prompt(response), "completion": self.completion(response)}
        return example | self.framing(response)


def _check(options: Options, run: Run) -> None:
    format = options.format
    if not run.job.scorer and (format in ("dpo", "kto", "prm") or options.min_score is not None):
        need = format if options.min_score is None else "--min-score"
        raise JobError(f"{need} needs scores, and the run in {run.folder} had no scorer")
    if format == "prm" and run.job.search.strategy == "enumerate":
        raise JobError("prm needs a search in steps, and enumerate scores only whole completions")
