"""The columns that a job names, and how they are found under another spelling."""

import difflib
import re
from collections.abc import Collection, Iterable
from functools import lru_cache

from loomwork.clients.errors import JobError
from loomwork.orchestrator.job import Job
from loomwork.orchestrator.prompts import no_column
from loomwork.orchestrator.settings.json_source import column_named
from loomwork.orchestrator.templates import DEFAULT_TEMPLATE, Template

_MAX_REMEMBERED_HEADERS = 1024
_COULD_BE_A_NAME = re.compile(r"[^\W\d][\w .?#()/%-]*")
_NEAR_MISS = 0.8  # by the measure of difflib
_SETTINGS_FOR = {"prompt": "input.template", "response": "search.response"}


class Columns:
    def __init__(self, job: Job) -> None:
        self._is_own = job.search.is_own  # such a strategy may add columns
        self._needed: set[str] = set()
        self._prompt_may_be_messages = False
        named: set[str] = set()
        texts = [job.search.response] if job.search.strategy == "score" else []
        for prompt in filter(None, (job.input, job.prompter)):
            is_default = prompt.template == DEFAULT_TEMPLATE
            self._prompt_may_be_messages |= is_default
            texts += prompt.templates[is_default:]
            named |= {"prompt", "messages"} if is_default else set()
            named |= {"system"} if prompt.uses_system_column else set()
            named |= {prompt.tools_column} if prompt.tools_column else set()
        writers = filter(None, (job.generator, job.prompter))
        given = [
            job.input.tools,
            job.prompter and job.prompter.tools,
            *(w.json_schema for w in writers),
        ]
        self._needed.update(filter(None, map(column_named, given)))
        for template in map(Template, texts):
            self._needed |= template.names
            named |= template.fields
        for scorer in job.scorer:
            if scorer.kind != "python":
                self._needed |= scorer.columns
        if job.search.strategy == "propose":
            self._needed.discard("candidate")
        self.named = frozenset(named | self._needed)
        self._optional = set(filter(_COULD_BE_A_NAME.fullmatch, named - self._needed))
        self._optional -= {"prompt", "messages", "system", "tools"}
        self._in_prompt = Template((job.prompter or job.input).template).fields
        self._spellings = {_loosely(name): name for name in sorted(self.named)}
        self.respelt = lru_cache(_MAX_REMEMBERED_HEADERS)(self._respelt)

    def is_header(self, cells: Iterable[str]) -> bool:
        found = {self._spellings.get(_loosely(cell), "") for cell in cells} - {""}
        return bool(found) and not self.fault_in(found)

    def fault_in(self, columns: Collection[str]) -> str | None:
        """Why no row with only these columns could be searched."""
        needs_prompt = self._prompt_may_be_messages and "messages" not in columns
        missing = self._needed.union(["prompt"] if needs_prompt else []).difference(columns)
        if self._is_own or not (missing := missing or self._misspelt(columns)):
            return None
        setting = _SETTINGS_FOR.get(name := min(missing))
        hint = f". Name another with --set '{setting}={{NAME}}'" if setting else ""
        return no_column(name, columns) + hint

    def _misspelt(self, columns: Collection[str]) -> set[str]:
        """Braces such as `{first name}` may be text, unless they were plainly meant as a column."""
        if not (absent := self._optional.difference(columns)):
            return absent
        if self._in_prompt.isdisjoint(columns) and absent & self._in_prompt:
            return absent & self._in_prompt
        others = [_loosely(column) for column in columns if column not in self.named]
        return {n for n in absent if difflib.get_close_matches(_loosely(n), others, 1, _NEAR_MISS)}

    def _respelt(self, columns: tuple[str, ...]) -> tuple[str, ...] | None:
        """As the job spells them, or None if they are so already."""
        changes: dict[str, str] = {}
        for column in columns:
            name = self._spellings.get(_loosely(column))
            if not name or name in columns or column in self.named:
                continue
            if (other := changes.setdefault(name, column)) != column:
                raise JobError(f"both {other!r} and {column!r} could be the column {name!r}")
        names = {column: name for name, column in changes.items()}
        return tuple(names.get(column, column) for column in columns) if names else None


def _loosely(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name.strip().casefold())
