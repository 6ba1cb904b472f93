"""Ways to score a story's next 48 tokens, and the openings to continue."""

import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

GENERATOR = "HuggingFaceTB/SmolLM2-135M-Instruct"
JUDGES = "google/flan-t5-small", "google/flan-t5-base"  # with one vocabulary
REWARD_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

RESPONSE_TOKENS = 48
SAMPLING = {"temperature": 1.0, "top_k": 50}
QUESTIONS = (
    "Is there an animal in the story?",
    "Does the story mention food?",
    "Does the story mention the weather?",
)
QUESTION_TEMPLATE = "Story: {prompt}{response}\n\n{question} Answer yes or no."


def _openings(scenes: str, subjects: str) -> list[str]:
    pairs = itertools.product(subjects.split(";"), scenes.split(";"))
    return [f"{scene}, {subject}" for subject, scene in pairs]


# The two sets have no scene and no subject in common.
PROMPTS = {
    "tuning": _openings(
        "When the news came;After the trial;On the last bus home;Behind the mill;"
        "A week later;In the empty house",
        "Tom;the nurse;my uncle;Greta;the twins;a stranger;Omar;his mother",
    ),
    "test": _openings(
        "When the ferry left;After the war;At the end of the road;On the day of the exam;"
        "Long past midnight;Outside the factory;Before the funeral;In the old town;"
        "As the bells rang;Halfway up the hill;That winter;At the station",
        "Mara;the sailor;my sister;Daniel;the two boys;the widow;our teacher;Ines",
    ),
}
PROMPTS["half of test"] = PROMPTS["test"][:48]


@dataclass(frozen=True)
class Task:
    scorer: dict[str, Any]
    span: tuple[float, float]  # of its scores, for peers that want them between 0 and 1
    quality: str
    referee: str | None = None
    test_prompts: str = "test"


TASKS = {
    "rubric": Task(
        {"model": JUDGES[0], "questions": list(QUESTIONS), "template": QUESTION_TEMPLATE},
        span=(-2.5, 1.0),
        quality="The referee's mean probability of yes",
        referee=JUDGES[1],
    ),
    "rubric, larger judge": Task(
        {"model": JUDGES[1], "questions": list(QUESTIONS), "template": QUESTION_TEMPLATE},
        span=(-3.5, 2.5),
        quality="The referee's mean probability of yes",
        referee="HuggingFaceTB/SmolLM2-1.7B-Instruct",
        test_prompts="half of test",
    ),
    "reward": Task(
        {"kind": "reward", "model": REWARD_MODEL, "label": 1, "template": "{prompt}{response}"},
        span=(-9.5, 9.5),
        quality="The reward: log-odds of positive",
    ),
    "constraint": Task(
        {"kind": "python", "function": f"{Path(__file__).with_name('plain_words.py')}:long_words"},
        span=(-8.0, 0.0),
        quality="The share that passes",
    ),
}
