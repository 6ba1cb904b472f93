"""The parts of the benchmark of quality against tokens."""
