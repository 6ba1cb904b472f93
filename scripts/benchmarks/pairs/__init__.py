"""What the benchmarks of collaborative decoding share."""
