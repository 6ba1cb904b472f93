"""The quality of a response. For a rubric, a judge that no search has seen decides."""

import json
import math
from pathlib import Path
from statistics import fmean

import loomwork
from per_token.tasks import PROMPTS, TASKS, Task
from per_token.trials import Trial


def qualities(trials: list[Trial], outcomes: dict[str, list[dict]], path: Path) -> dict[str, list]:
    """For each trial, one for each prompt. The referees' verdicts are kept in the file."""
    verdicts = json.loads(path.read_text()) if path.exists() else {}
    found = {}
    for name, task in TASKS.items():
        own = [trial for trial in trials if trial.task == name]
        if task.referee:
            stories = {trial.key: _stories(trial, outcomes[trial.key]) for trial in own}
            known = verdicts.setdefault(task.referee, {})
            if unseen := sorted({s for each in stories.values() for s in each} - known.keys()):
                known |= zip(unseen, _judge(task, unseen), strict=True)
                path.write_text(json.dumps(verdicts))
            found |= {key: [known[story] for story in each] for key, each in stories.items()}
            continue
        for trial in own:
            scores = [outcome["score"] for outcome in outcomes[trial.key]]
            found[trial.key] = scores if name == "reward" else [float(s == 0) for s in scores]
    return found


def _stories(trial: Trial, outcomes: list[dict]) -> list[str]:
    pairs = zip(PROMPTS[trial.prompts], outcomes, strict=True)
    return [prompt + outcome["text"] for prompt, outcome in pairs]


def _judge(task: Task, stories: list[str]) -> list[float]:
    job = {"scorer": [task.scorer | {"model": task.referee}], "search": {"strategy": "score"}}
    records = loomwork.run(job, [{"prompt": story, "response": ""} for story in stories])
    return [
        fmean(1 / (1 + math.exp(-odds)) for odds in record["results"][0]["scores"].values())
        for record in records
    ]
