"""A job's rows, from whatever holds them. `docs/input.md` lists the kinds."""

from loomwork.orchestrator.inputs.sources import RowSource
from loomwork.orchestrator.inputs.survey import Input, open_input

__all__ = ["Input", "RowSource", "open_input"]
