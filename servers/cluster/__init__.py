"""Places a run's processes on a Ray cluster. Only this package imports Ray."""
