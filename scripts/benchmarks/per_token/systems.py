"""What is compared. Every choice here was made on the tuning prompts."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from per_token.tasks import RESPONSE_TOKENS, TASKS
from per_token.trials import Trial


class Sizes(NamedTuple):
    """A width is in responses' worth of steps."""

    step: int  # of all systems but TreeQuest
    particle_temperature: float
    whole: tuple[int, ...]  # the widths of those that score only whole responses
    its_hub: tuple[int, ...]
    weave: tuple[int, ...]
    shuttle: tuple[int, ...]
    target: float | None = None
    with_target: tuple[int, ...] = ()


SIZES = {
    "rubric": Sizes(16, 0.03, (2, 4, 8, 16), (2, 4, 8), (4, 8), (3, 6, 12)),
    # Not tuned: the settings above, with the temperature scaled to this judge's wider scores.
    "rubric, larger judge": Sizes(16, 0.1, (4, 8, 16), (4, 8), (8,), (6, 12)),
    "reward": Sizes(
        16, 0.3, (2, 4, 8, 16), (2, 4, 8, 16), (4, 8, 16), (2, 4, 8, 16), 7.0, (4, 8, 16)
    ),
    "constraint": Sizes(
        4, 0.1, (2, 4, 8, 16), (2, 3, 4, 6, 8), (4, 8), (2, 3, 4, 6, 8), 0.0, (2, 3, 4, 8)
    ),
}


def comparison(task: str) -> Iterator[Trial]:
    """On the test prompts, each system from its smallest size to its largest."""

    def trial(system: str, **options: Any) -> Trial:
        return Trial(TASKS[task].test_prompts, task, system, options)

    sizes = SIZES[task]
    step, temperature = sizes.step, sizes.particle_temperature
    yield trial("Plain sampling", strategy="best_of_n", budget=1)
    for width in sizes.whole:
        yield trial("Best-of-N", strategy="best_of_n", budget=width)
        yield trial("TreeQuest", width=width, step=16, rollouts=True)
    for width in sizes.its_hub:
        yield trial("its_hub beam", width=width, step=step, keep=max(1, width // 4))
        yield trial("its_hub particle", width=width, step=step, temperature=temperature)
    for width in sizes.weave:
        yield trial("Weave", strategy="weave", step=step, n_expand=width // 2)
    for width in sizes.shuttle:
        yield trial("Shuttle", **_shuttle(step, width))
    for width in sizes.with_target:
        yield trial("Shuttle with a target", **_shuttle(step, width), target=sizes.target)


def levers(task: str) -> Iterator[Trial]:
    """On the tuning prompts, one change at a time."""
    if task == "rubric, larger judge":
        return iter(())
    step = SIZES[task].step
    weave = {"strategy": "weave", "step": step, "n_expand": 2}
    variants = {
        "Shuttle": _shuttle(step, 4),
        "Shuttle, twice as wide": _shuttle(step, 8),
    }
    if task == "rubric":
        variants |= {
            "Shuttle, wider still": _shuttle(step, 14),
            "Shuttle, the same with `target = -0.8`": _shuttle(step, 14) | {"target": -0.8},
            "Shuttle, `screen = false`": _shuttle(step, 5) | {"screen": False},
            "Shuttle, the same twice as wide": _shuttle(step, 10) | {"screen": False},
            "Best of 8": {"strategy": "best_of_n", "budget": 8},
            "Best of 16": {"strategy": "best_of_n", "budget": 16},
            "Best of 16, `screen = true`": {"strategy": "best_of_n", "budget": 16, "screen": True},
        }
    else:
        variants |= {
            "Shuttle, the same with a target": _shuttle(step, 8) | {"target": SIZES[task].target},
            "Shuttle, steps of 8 tokens": _shuttle(8, 4),
            "Weave": weave,
            'Weave, `backup = "mean"`': weave | {"backup": "mean"},
            "Weave, `redraw = true`": weave | {"redraw": True},
            "Weave, `temperature = 0`": weave | {"temperature": 0.0},
            "Weave, 4 children and no look-ahead": weave | {"n_expand": 4, "round_budget": 4},
        }
    return (Trial("tuning", task, name, options) for name, options in variants.items())


def _shuttle(step: int, width: int) -> dict[str, Any]:
    return {"step": step, "budget": width * RESPONSE_TOKENS // step}
