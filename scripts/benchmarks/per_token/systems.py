"""What is compared. Every choice here was made on the tuning prompts."""

from collections.abc import Iterator
from typing import Any

from per_token.tasks import RESPONSE_TOKENS
from per_token.trials import Trial

# A task's step size is that of all systems. A width is in responses' worth of steps.
STEP = {"rubric": 16, "reward": 16, "constraint": 4}
WIDTHS = {"rubric": (2, 4, 8), "reward": (2, 4, 8, 16), "constraint": (2, 3, 4, 6, 8)}
SHUTTLE_WIDTHS = {"rubric": (3, 6, 12), "reward": (2, 4, 8, 16), "constraint": (2, 3, 4, 6, 8)}
PARTICLE_TEMPERATURE = {"rubric": 0.03, "reward": 0.3, "constraint": 0.1}
TARGETS = {"reward": (7.0, (4, 8, 16)), "constraint": (0.0, (2, 3, 4, 8))}  # and their widths


def comparison(task: str) -> Iterator[Trial]:
    """On the test prompts, each system from its smallest size to its largest."""

    def trial(system: str, **options: Any) -> Trial:
        return Trial("test", task, system, options)

    step, temperature = STEP[task], PARTICLE_TEMPERATURE[task]
    yield trial("Plain sampling", strategy="best_of_n", budget=1)
    for n in (2, 4, 8, 16):
        yield trial("Best-of-N", strategy="best_of_n", budget=n)
        yield trial("TreeQuest", width=n, step=16, rollouts=True)
    for width in WIDTHS[task]:
        yield trial("its_hub beam", width=width, step=step, keep=max(1, width // 4))
        yield trial("its_hub particle", width=width, step=step, temperature=temperature)
    for n_expand in (2, 4, 8) if task == "reward" else (2, 4):
        yield trial("Weave", strategy="weave", step=step, n_expand=n_expand)
    for width in SHUTTLE_WIDTHS[task]:
        yield trial("Shuttle", **_shuttle(step, width))
    target, widths = TARGETS.get(task, (None, ()))
    for width in widths:
        yield trial("Shuttle with a target", **_shuttle(step, width), target=target)


def levers(task: str) -> Iterator[Trial]:
    """On the tuning prompts, one change at a time."""
    step = STEP[task]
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
            "Shuttle, the same with a target": _shuttle(step, 8) | {"target": TARGETS[task][0]},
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
