"""The run folder. SQLite is the record; results.jsonl is a copy that can be rebuilt from it."""
