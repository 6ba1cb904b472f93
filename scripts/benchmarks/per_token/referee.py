"""The quality of a response. For the rubric, a judge that no search has seen decides."""

import json
import math
from pathlib import Path
from statistics import fmean

import loomwork
from per_token.tasks import PROMPTS, REFEREE, TASKS
from per_token.trials import Trial


def qualities(trials: list[Trial], outcomes: dict[str, list[dict]], path: Path) -> dict[str, list]:
    """For each trial, one for each prompt. The referee's verdicts are kept in the file."""
    stories = {
        trial.key: [
            prompt + outcome["text"]
            for prompt, outcome in zip(PROMPTS[trial.prompts], outcomes[trial.key], strict=True)
        ]
        for trial in trials
        if trial.task == "rubric"
    }
    verdicts = json.loads(path.read_text()) if path.exists() else {}
    if unseen := sorted({story for each in stories.values() for story in each} - verdicts.keys()):
        verdicts |= zip(unseen, _judge(unseen), strict=True)
        path.write_text(json.dumps(verdicts))

    def of(trial: Trial) -> list[float]:
        if trial.task == "rubric":
            return [verdicts[story] for story in stories[trial.key]]
        scores = [outcome["score"] for outcome in outcomes[trial.key]]
        return scores if trial.task == "reward" else [float(score == 0) for score in scores]

    return {trial.key: of(trial) for trial in trials}


def _judge(stories: list[str]) -> list[float]:
    scorer = TASKS["rubric"].scorer | {"model": REFEREE}
    job = {"scorer": [scorer], "search": {"strategy": "score", "response": "{nothing}"}}
    records = loomwork.run(job, [{"prompt": story, "nothing": ""} for story in stories])
    return [
        fmean(1 / (1 + math.exp(-odds)) for odds in record["results"][0]["scores"].values())
        for record in records
    ]
