"""A job from its settings to its results: scheduling, strategies, scorers and the run store."""
