"""The local inference engine.

`core` steps one model through a back end, and `loop` does that for every model on one thread.
For the `tree` back end, `trie`, `batcher` and `partition` decide what to compute and touch no
tensors. `plain` is the back end for the models that `architectures` does not vouch for.
`pair` is the back end of two models that write together, and `assembly` puts them all in place.
"""
