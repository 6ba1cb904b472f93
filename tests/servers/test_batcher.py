"""The cache's contract without tensors: a slot "holds" the prefix that was computed in it."""

import random

from hypothesis import given
from hypothesis import strategies as st

from loomwork.servers.engine.batcher import Batcher
from loomwork.servers.engine.partition import bucket, lay_out
from loomwork.servers.engine.sequence import Pick, Sequence


class NoText:
    def push(self, token_id, may_stop):
        return False


def sequence(prompt, max_tokens):
    return Sequence(list(prompt), max_tokens, NoText())


def step(batcher, memory, next_token=lambda sequence: 0):
    """Play one step, and check that each query meets exactly the keys of its own prefix."""
    batch = batcher.plan()
    layout = lay_out(batch.spans)
    paths = {}
    for node, span in batch.spans.items():
        above = [t for n in reversed(list(node.lineage())[1:]) for t in n.tokens]
        for back, offset in enumerate(reversed(span)):
            paths[layout.last_index[node] - back] = (*above, *node.tokens[: offset + 1])
    for query, path in paths.items():
        assert (layout.token_ids[query], layout.positions[query]) == (path[-1], len(path) - 1)
        memory[layout.slots[query]] = path
    met = {query: [] for query in paths}
    levels = set()
    for part in (part for parts in bucket(layout.parts, 5000) for part in parts):
        for query in part.queries:
            assert (query, part.level) not in levels
            levels.add((query, part.level))
            visible = part.slots[: layout.positions[query] + 1 - part.first_position]
            met[query] += [memory[slot] for slot in visible]
    for query, path in paths.items():
        assert sorted(met[query], key=len) == [path[: i + 1] for i in range(len(path))]
    for each, tip in batch.tips.items():
        assert paths[layout.last_index[tip]] == (*each.prompt, *each.output)
        each.append(Pick(next_token(each), 0.0, {}), is_eos=False)
    batcher.complete(batch)
    return layout


def check_slots_are_conserved(trie):
    slots, stack = list(trie._free), [trie.root]
    while stack:
        node = stack.pop()
        slots += node.slots
        stack += node.children.values()
    assert sorted(slots) == list(range(trie.num_slots))


@given(st.integers(0, 10**6), st.integers(60, 300), st.integers(8, 64))
def test_any_workload_finishes_correctly_under_eviction_and_cancellation(seed, num_slots, room):
    rng = random.Random(seed)
    stems = [rng.choices(range(3), k=rng.randint(1, 45)) for _ in range(3)]
    arriving = [
        sequence(rng.choice(stems) + rng.choices(range(3), k=rng.randint(0, 5)), rng.randint(1, 9))
        for _ in range(25)
    ]
    batcher, memory, kept = Batcher(num_slots, 8, room), {}, set(arriving)
    while arriving or batcher.waiting or batcher.running:
        for _ in range(min(len(arriving), rng.randint(1, 6))):
            batcher.add(arriving.pop())
        assert len(step(batcher, memory, lambda _: rng.randrange(3)).token_ids) <= room
        if (live := [*batcher.running, *batcher.waiting]) and rng.random() < 0.1:
            batcher.remove(cancelled := rng.choice(live))
            kept.remove(cancelled)
        check_slots_are_conserved(batcher.trie)
    assert all(len(each.picks) == each.max_tokens for each in kept)
    assert batcher.trie.num_available_slots == num_slots
    assert batcher._num_reserved_slots == 0


def test_siblings_compute_their_prefix_once_and_attend_to_it_together():
    batcher, memory = Batcher(1000, 64, 512), {}
    siblings = [sequence(range(100), 3) for _ in range(16)]
    for sibling in siblings:
        batcher.add(sibling)
    assert len(step(batcher, memory, siblings.index).token_ids) == 100
    shapes = [(len(part.queries), len(part.slots)) for part in step(batcher, memory).parts]
    assert sorted(shapes) == [(1, 1)] * 16 + [(16, 100)]


def test_a_late_request_joins_the_running_batch():
    batcher, memory = Batcher(100, 8, 16), {}
    batcher.add(sequence([1, 2], 9))
    step(batcher, memory)
    batcher.add(sequence([1, 5, 6], 1))
    assert sorted(step(batcher, memory).token_ids) == [0, 5, 6]


def test_the_least_recently_used_prefix_is_evicted():
    batcher, memory = Batcher(25, 8, 16), {}

    def num_computed(token):
        batcher.add(sequence([token] * 10, 1))
        return len(step(batcher, memory).token_ids)

    assert [num_computed(token) for token in (1, 2, 1, 3, 1, 2)] == [10, 10, 1, 10, 1, 10]
