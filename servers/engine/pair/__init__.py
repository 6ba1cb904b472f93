"""Collaborative decoding: a small and a large model write one text.

Every method is one loop. The small model drafts each token, and `routers` says whether the large
one is consulted. If so, `decoder` holds the draft to the distribution that `methods` gives.
`backend` runs that in rounds on the members' own engines, and `pace` says how far to draft ahead.
"""
