"""The trie's steps on a GPU, where launching an operation often costs more than running it.

`table` writes a step as one array, from which the Triton kernels in `attention` read all that
varies. So `graphs` can replay a whole pass. Import these only if `Hardware.has_kernels`.
"""
