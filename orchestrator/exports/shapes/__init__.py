"""Makes a run's rows into the examples of each format."""

from collections.abc import Callable, Iterable, Iterator

from loomwork.orchestrator.exports.runs import Row
from loomwork.orchestrator.exports.shapes.common import Example, Shaping
from loomwork.orchestrator.exports.shapes.labelled import kto, prm
from loomwork.orchestrator.exports.shapes.pairs import dpo
from loomwork.orchestrator.exports.shapes.unlabelled import flat_rows, sft, trees

SHAPES: dict[str, Callable[[Iterable[Row], Shaping], Iterator[Example]]] = {
    "rows": flat_rows,
    "sft": sft,
    "dpo": dpo,
    "kto": kto,
    "prm": prm,
    "trees": trees,
    "dot": trees,
}
