"""The local inference engine.

`trie`, `batcher` and `partition` decide what to compute and touch no tensors. `runner`, with
`attention` and `sampler`, owns the device. `core` joins them, and `loop` runs them on a thread.
"""
