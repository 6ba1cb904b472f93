"""The run folder. SQLite is the record; results.jsonl is a copy that can be rebuilt from it."""

from loomwork.orchestrator.store.reader import read_results, read_status, read_traces, read_tree
from loomwork.orchestrator.store.writer import RunStore, open_store

__all__ = ["RunStore", "open_store", "read_results", "read_status", "read_traces", "read_tree"]
