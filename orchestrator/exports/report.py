"""What an export wrote and what it left out, for a program and for people."""

from dataclasses import dataclass, field
from typing import NamedTuple

# What each filter stands for, and how to keep what it takes.
_FILTERS = {
    "failed": ("that failed", "resume the run to try them again"),
    "rejected": ("rejected", "see why with --format rows --keep rejected"),
    "cut-off": ("cut off", "keep them with --keep cut-off, or raise generator.max_tokens"),
    "finish": ("with another finish", "add a --finish"),
    "judged-in-part": ("judged in part", "keep them with --keep judged-in-part"),
    "screened-out": ("not asked every question", "run with search.screen = false"),
    "unscored-step": ("with a step that has no score", "try --labels outcomes"),
    "probe": ("sampled only to test a step", "raise search.subtrees for more of the others"),
    "empty": ("empty", "keep them with --keep empty"),
    "min-score": ("below the least score", "lower --min-score"),
    "duplicate": ("seen before", "leave out --dedupe"),
    "copy": ("identical to another response to the row", "raise generator.temperature"),
    "unpaired": (
        "with no worse response that was finished and scored whole",
        "there are more with search.screen = false, --strategy best_of_n or --repeat",
    ),
    "margin": ("within the margin", "lower --min-margin"),
}


class Lengths(NamedTuple):
    """Of the two sides of the pairs, in characters."""

    chosen: float  # the mean
    rejected: float
    chosen_is_longer: float  # the share of the pairs, in which a tie counts half
    is_biased: bool


@dataclass
class Report:
    format: str
    examples: int = 0
    rows: int = 0  # of the runs
    left_out: dict[str, int] = field(default_factory=dict)  # by filter
    labels: dict[bool, int] | None = None  # for kto and prm
    lengths: Lengths | None = None  # for dpo
    notes: list[str] = field(default_factory=list)

    def findings(self) -> list[str]:
        took_most = sum(self.left_out.values()) > self.examples
        lines = [
            f"left out {count:,} {what}" + (f": {cure}" if took_most else "")
            for name, (what, cure) in _FILTERS.items()
            if (count := self.left_out.get(name))
        ]
        if self.labels and self.examples:
            cure = "" if all(self.labels.values()) else "; for both kinds, set another --threshold"
            lines.append(f"labels: {self.labels[True]:,} true, {self.labels[False]:,} false{cure}")
        if self.lengths:
            chosen, rejected, share, is_biased = self.lengths
            lines.append(
                f"length: chosen {chosen:,.0f} characters and rejected {rejected:,.0f} on average; "
                f"chosen is the longer in {share:.0%} of pairs"
            )
            if is_biased:
                side = "longer" if share > 0.5 else "shorter"
                lines.append(
                    f"the pairs are biased: a trainer may learn just to write {side} texts"
                )
        return lines + self.notes
