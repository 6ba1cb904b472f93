"""Draws quality against tokens, one panel for each task."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, ScalarFormatter

from per_token.curves import Curve, quality_interval
from per_token.tasks import TASKS

# The colours are Okabe and Ito's, which people with any colour vision can tell apart.
_STYLES = {
    "Plain sampling": ("#000000", "x", ""),
    "Best-of-N": ("#000000", ".", ":"),
    "its_hub beam": ("#56b4e9", "v", "--"),
    "its_hub particle": ("#0072b2", "^", "--"),
    "TreeQuest": ("#009e73", "d", "--"),
    "Weave": ("#cc79a7", "s", "-"),
    "Shuttle": ("#d55e00", "o", "-"),
    "Shuttle with a target": ("#e69f00", "*", "-"),
}


def plot(curves: dict[str, dict[str, Curve]], path: Path) -> None:
    figure = Figure(figsize=(10, 8.4), layout="constrained")
    panels = figure.subplots(2, len(curves) // 2).ravel()
    for axes, (task, systems) in zip(panels, curves.items(), strict=True):
        for system, curve in systems.items():
            colour, marker, line = _STYLES[system]
            tokens, quality = curve.computed.mean(1), curve.quality.mean(1)
            axes.plot(tokens, quality, color=colour, marker=marker, linestyle=line, label=system)
            axes.vlines(tokens, *quality_interval(curve), color=colour, alpha=0.5, linewidth=1)
        axes.set(title=task.capitalize(), xscale="log", ylabel=TASKS[task].quality)
        axes.set_xlabel("Tokens computed for a prompt")
        axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter=ScalarFormatter())
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.grid(alpha=0.2)
    labels = panels[-1].get_legend_handles_labels()
    figure.legend(*labels, loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=110)
