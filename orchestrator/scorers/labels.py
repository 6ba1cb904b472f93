"""From the outputs of a classification head to the log-odds of the label that a job names."""

from loomwork.clients.class_head import Head
from loomwork.clients.errors import JobError
from loomwork.orchestrator.logspace import logsumexp


class Label:
    def __init__(self, label: str | int | None, head: Head, model: str) -> None:
        self.index = _output_index(label, head, model)
        self._is_softmax = head.is_softmax

    def log_odds(self, logits: list[float]) -> float:
        i = self.index
        return logits[i] - (logsumexp(logits[:i] + logits[i + 1 :]) if self._is_softmax else 0)


def _output_index(label: str | int | None, head: Head, model: str) -> int:
    if label is None and head.num_outputs == 1:
        return 0
    if isinstance(label, int) and label < head.num_outputs:
        return label
    if isinstance(label, str):
        for spell in (str, str.casefold):
            for index, name in head.labels.items():
                if spell(name) == spell(label):
                    return index
    known = ", ".join(f"{index} is {name!r}" for index, name in head.labels.items())
    if len(head.labels) < head.num_outputs:
        lack = "none, so give it"
        if known:
            lack = f"only those that won on a few trial texts ({known}), so give any other"
        known = f"its server names {lack} by its index in the id2label of the model's config.json"
    fault = "choose one with scorer.label" if label is None else f"scorer.label is {label!r}"
    raise JobError(f"{fault}. {model} has labels 0 to {head.num_outputs - 1}: {known}")
