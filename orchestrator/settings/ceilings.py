"""The most that a whole-number setting may be, in whichever section it stands.

Each is well above real use, so that only a slip is refused, before it takes a machine's memory.
"""

MAX_NODES = 1_000_000  # of one row

_OF_A_SEARCH = ["budget", "results", "subtrees", "n_expand", "beam_width", "round_budget"]
_OF_A_SEARCH += ["max_lookahead", "particles", "candidates", "answers", "frontier", "batch"]
_LENGTHS = ("max_tokens", "min_tokens", "step_tokens", "vote_tokens", "context_tokens")
_PROCESSES = ("workers", "replicas", "gpus", "tensor_parallel", "pipeline_parallel", "server_cpus")
_CEILINGS: dict[str | None, int] = {
    **dict.fromkeys(_OF_A_SEARCH, MAX_NODES),
    **dict.fromkeys(["repeat", "max_in_flight"], 1_000_000),
    **dict.fromkeys(_LENGTHS, 100_000_000),
    **dict.fromkeys([*_PROCESSES, "votes", "concurrency"], 10_000),
}
_STORABLE = 2**63 - 1


def ceiling_of(setting: str | None) -> int:
    return _CEILINGS.get(setting, _STORABLE)
