"""Says early in a run when its settings are spoiling the results, and counts for its summary."""

from dataclasses import dataclass, field

from loomwork.clients.log import log
from loomwork.orchestrator.job import Job
from loomwork.orchestrator.records import RowRecord

_MIN_RESULTS = 3  # before a share means anything
_MANY = 0.25  # of the results, or of their tokens
_FOR_MORE = {
    "budget": "raise search.budget",
    "frontier": "raise search.frontier",
    "min_probability": "lower search.min_probability",
    "top_k": "start vLLM with --max-logprobs 2500",
    "exhausted": "the model has no more",
}


@dataclass
class Advice:
    """Of the rows that have ended since this start. Each thing is said once."""

    num_results: int = 0
    num_cut_off: int = 0
    num_short_lists: int = 0
    _num_rows: int = 0
    _num_rejected: int = 0
    _shares_searched: float = 0.0
    _num_shares: int = 0
    _said: set[str] = field(default_factory=set)

    @property
    def share_searched(self) -> float | None:
        return self._shares_searched / self._num_shares if self._num_shares else None

    def take(self, record: RowRecord, job: Job) -> None:
        for result in record.results:
            self.num_results += 1
            self.num_cut_off += result.finish == "length"
            if result.searched is not None:
                self._num_shares += 1
                self._shares_searched += result.searched
        self._num_rows += record.status != "failed"
        self._num_rejected += record.status == "rejected"
        is_most = self._num_rejected >= max(_MIN_RESULTS, (1 - _MANY) * self._num_rows)
        if is_most and record.status == "rejected" and self._is_new("rejected"):
            log.warning(
                f"{self._num_rejected:,} of the first {self._num_rows:,} rows were rejected. Read "
                "a few, to see whether the model or the check is at fault",
                row=record.row,
                by=record.results[0].rejected_by,
            )
        details = record.details if job.search.strategy == "enumerate" else None
        if details and record.results and (limit := details["ended_by"]):
            self.num_short_lists += 1
            if self._is_new(limit):
                log.warning(
                    f"enumerate found {len(record.results):,} of the {job.search.results:,} items "
                    f"that were asked for: {_FOR_MORE[limit]}",
                    row=record.row,
                )
        if self.num_results >= _MIN_RESULTS:
            self._on_lengths(job)

    def _on_lengths(self, job: Job) -> None:
        if self.num_cut_off > _MANY * self.num_results and self._is_new("cut off"):
            role, settings = ("prompter", job.prompter) if job.prompter else ("generator", None)
            log.warning(
                f"{self.num_cut_off:,} of the first {self.num_results:,} results were cut off, and "
                f"an export leaves those out. Raise {role}.max_tokens "
                f"({(settings or job.generator).max_tokens:,}), or end them with {role}.stop"
            )
        if (share := self.share_searched) is None:
            return
        text = f"the search chose {share:.0%} of each response"
        if 1 - share > _MANY and self._is_new("unsearched"):
            log.warning(f"{text}, and the rest was only sampled. Raise search.budget for more")
            self._said.add("searched")
        elif self._is_new("searched"):
            log.info(text)

    def _is_new(self, topic: str) -> bool:
        is_new = topic not in self._said
        self._said.add(topic)
        return is_new
