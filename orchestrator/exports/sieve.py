"""The filters of an export, and the count of what each one took."""

import sqlite3
from collections import Counter
from collections.abc import Iterable
from functools import cached_property

from loomwork.orchestrator.exports.options import FINISHES, FLAWS, Options
from loomwork.orchestrator.exports.runs import Response, unlike
from loomwork.orchestrator.hashing import digest
from loomwork.orchestrator.tree import FINISHED


class Sieve:
    """A response is counted under the first filter that takes it."""

    def __init__(self, options: Options) -> None:
        self.taken: Counter[str] = Counter()
        self._options = options
        # A tree is for seeing what happened, flaws included.
        self._kept = FLAWS if options.format in ("trees", "dot") else options.keep
        self._finishes = options.finish or (FINISHES if "cut-off" in self._kept else FINISHED)

    def sift(self, responses: Iterable[Response]) -> list[Response]:
        return [response for response in responses if self.passes(response)]

    def passes_any(self, responses: list[Response]) -> bool:
        """If not, they count as one."""
        reasons = [self.flaw(each) or self._unwanted(each) for each in responses]
        if reasons and all(reasons):
            self.taken[str(reasons[0])] += 1
            return False
        return True

    def without_copies(self, responses: list[Response]) -> list[Response]:
        kept = unlike(responses)
        self.taken["copy"] += len(responses) - len(kept)
        return kept

    def passes(self, response: Response, may_be_unfinished: bool = False) -> bool:
        if not (reason := self.flaw(response, may_be_unfinished)):
            reason = self._unwanted(response)
        if reason:
            self.taken[reason] += 1
        return not reason

    def flaw(
        self, response: Response, may_be_unfinished: bool = False, is_rival: bool = False
    ) -> str | None:
        """In a row that has a result, a response that a gate rejected is a sound bad example."""
        kept = self._kept
        if response.finish not in self._finishes and not may_be_unfinished:
            return "finish" if self._options.finish else "cut-off"
        if response.row.record["status"] == "rejected" and not ("rejected" in kept or is_rival):
            return "rejected"
        if response.path and response.score is None and not response.is_rejected:
            return "screened-out"
        if not response.is_judged_whole and "judged-in-part" not in kept:
            return "judged-in-part"
        is_open = response.thinking and response.finish not in FINISHED
        if not response.answer.strip() and "empty" not in kept and not is_open:
            return "empty"
        return None

    def close(self) -> None:
        if "_seen" in self.__dict__:
            self._seen.close()

    def _unwanted(self, response: Response) -> str | None:
        least = self._options.min_score
        if least is not None and response.value < least:
            return "min-score"
        if self._options.dedupe:
            key = digest(response.prompt, response.framing, response.text.casefold().split())
            if not self._seen.execute("INSERT OR IGNORE INTO seen VALUES (?)", (key,)).rowcount:
                return "duplicate"
        return None

    @cached_property
    def _seen(self) -> sqlite3.Connection:
        """In a temporary file, so that memory does not grow with the run."""
        db = sqlite3.connect("")
        db.execute("CREATE TABLE seen (key BLOB PRIMARY KEY) WITHOUT ROWID")
        return db
