"""From run folders to a file that a trainer reads. `docs/export.md` describes the formats."""
