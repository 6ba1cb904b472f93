"""The shapes that pass on what a run returned: rows, sft and trees."""

from collections.abc import Iterable, Iterator

from loomwork.orchestrator.exports.runs import Row, Run
from loomwork.orchestrator.exports.shapes.common import Example, Shaping

_PLACE = ("row", "source_row", "repeat")


def flat_rows(rows: Iterable[Row], shaping: Shaping) -> Iterator[Example]:
    for row in rows:
        record = row.record
        for response in shaping.sieve.sift(row.results()):
            own: Example = dict(response.columns or {})
            if response.thinking is not None:
                own["thinking"] = response.thinking
            # As a value for a template, it has no use for the space that joins it to its prompt.
            is_listed = row.run.job.search.strategy == "enumerate"
            own["response"] = response.answer.lstrip() if is_listed else response.answer
            own["score"] = response.score
            own |= {f"score: {name}": value for name, value in response.result["scores"].items()}
            own |= {"logprob": response.result["logprob"], "finish": response.finish}
            own |= {"rejected_by": response.result["rejected_by"]} if response.is_rejected else {}
            own |= {name: record[name] for name in _PLACE if name in record}
            columns = record["input"]
            yield (
                columns if own.keys().isdisjoint(columns) else _moved_aside(columns, own, row.run)
            ) | own


def sft(rows: Iterable[Row], shaping: Shaping) -> Iterator[Example]:
    for row in rows:
        for response in shaping.sieve.sift(row.results()):
            yield shaping.exchange(response)


def trees(rows: Iterable[Row], shaping: Shaping) -> Iterator[Example]:
    for row in rows:
        if shaping.sieve.passes_any(row.results()):
            tree = row.tree()
            for node in tree["nodes"]:
                for name in ("scores", "coverage"):  # Parquet has no type for an empty object
                    node[name] = node[name] or None
            place = {"run": row.run.name, "row": row.record["row"]}
            yield place | {"input": row.record["input"]} | tree


def _moved_aside(columns: Example, own: Example, run: Run) -> Example:
    """The input's columns, with `input_` before any name that the export has a use for."""
    search, moved = run.job.search, {}
    for name, value in columns.items():
        if name == "response" and search.strategy == "score" and search.response == "{response}":
            continue  # it is the response
        if name in own:
            while (name := f"input_{name}") in columns:
                pass
        moved[name] = value
    return moved
