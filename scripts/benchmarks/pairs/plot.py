"""Draws agreement and speed against the share of tokens that each router sends on."""

from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

# Okabe and Ito's colours
_STYLES = {
    "never": ("#000000", "o"),
    "always": ("#000000", "s"),
    "threshold": ("#0072b2", "^"),
    "margin": ("#e69f00", "v"),
    "svm": ("#009e73", "D"),
    "python": ("#cc79a7", "*"),
}
_PANELS = {
    "agreement": "Agreement with the large model",
    "single": "Tokens/s, one prompt",
    "batch": "Tokens/s, 32 prompts",
}


class Point(NamedTuple):
    router: str
    routed: float
    mismatched: float
    agreement: float
    single: float
    batch: float


def plot(points: list[Point], alone: dict[str, float], path: Path) -> None:
    """`alone` has the speeds of the large model by itself."""
    figure = Figure(figsize=(11, 4), layout="constrained")
    for axes, (name, title) in zip(figure.subplots(1, 3), _PANELS.items(), strict=True):
        for router, (colour, marker) in _STYLES.items():
            own = sorted((p.routed, getattr(p, name)) for p in points if p.router == router)
            axes.plot(*zip(*own, strict=True), color=colour, marker=marker, label=router)
        axes.set(title=title, xlabel="Tokens routed")
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.grid(alpha=0.2)
        if name in alone:
            axes.axhline(alone[name], color="grey", linestyle=":", label="the large model alone")
            axes.set_ylim(bottom=0)
        else:
            axes.yaxis.set_major_formatter(PercentFormatter(1, 0))
    labels = axes.get_legend_handles_labels()
    figure.legend(*labels, loc="outside lower center", ncols=7, frameon=False)
    figure.savefig(path, dpi=100)
