"""The processes that a run starts: what they are, and how they are kept running."""
