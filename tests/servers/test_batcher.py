"""The cache's contract without tensors: a slot "holds" the prefix that was computed in it."""

import math
import random
from unittest.mock import patch

from hypothesis import given
from hypothesis import strategies as st

from loomwork.servers.engine.batcher import Batcher
from loomwork.servers.engine.partition import bucket, lay_out, slice_up
from loomwork.servers.engine.sequence import Pick, Sequence


class NoText:
    def push(self, token_id, may_stop):
        return False


def sequence(prompt, max_tokens, num_read=0):
    return Sequence(list(prompt), max_tokens, NoText(), num_read=min(num_read, len(prompt)))


def step(batcher, memory, next_token=lambda sequence: 0, room=512, num_lanes=1, window=None):
    """Play one step, and return the layout of its last lane."""
    batch = batcher.plan(room)
    assert 0 < sum(map(len, batch.spans.values())) <= room
    paths = {}
    for spans in slice_up(batch.spans, num_lanes):
        layout, own = compute(spans, memory, window)
        paths |= own
        for read, node, offset in batch.places_read(spans):
            read.logits[node.position + offset] = memory[node.slots[offset]]
    for each, tip in batch.tips.items():
        assert paths[tip] == (*each.prompt, *each.output)
        each.take(Pick(next_token(each), 0.0, {}))
    batcher.complete(batch)
    return layout


def compute(spans, memory, window):
    """Check that each query meets exactly the keys of its own prefix."""
    layout = lay_out(spans)
    paths = {}
    for node, span in spans.items():
        above = [t for n in reversed(list(node.lineage())[1:]) for t in n.tokens]
        for back, offset in enumerate(reversed(span)):
            paths[layout.last_index[node] - back] = (*above, *node.tokens[: offset + 1])
    for query, path in paths.items():
        assert (layout.token_ids[query], layout.positions[query]) == (path[-1], len(path) - 1)
        memory[layout.slots[query]] = path
    met = {query: [] for query in paths}
    levels = set()
    for part in (part for parts in bucket(layout.parts_within(window), 5000) for part in parts):
        for query in part.queries:
            assert (query, part.level) not in levels
            levels.add((query, part.level))
            for position, slot in enumerate(part.slots, part.first_position):
                if 0 <= layout.positions[query] - position < (window or math.inf):
                    met[query].append(memory[slot])
    for query, path in paths.items():
        prefixes = [path[: i + 1] for i in range(len(path))]
        assert sorted(met[query], key=len) == prefixes[-(window or len(path)) :]
    return layout, {node: paths[index] for node, index in layout.last_index.items()}


def check_slots_are_conserved(batcher):
    trie = batcher.trie
    slots, stack = list(trie._free), [trie.root]
    slots += [slot for tip in batcher.running.values() for slot in tip.ring]
    slots += [slot for reserve in batcher._reserves.values() for slot in reserve]
    while stack:
        node = stack.pop()
        slots += node.slots
        stack += node.children.values()
    assert sorted(slots) == list(range(trie.num_slots))


@given(
    seed=st.integers(0, 10**6),
    num_slots=st.integers(60, 300),
    room=st.integers(1, 64),
    num_lanes=st.integers(1, 3),
    window=st.sampled_from([None, None, 3, 20]),
    reserve=st.sampled_from([1, 3, 256]),
)
def test_any_workload_finishes_correctly_under_eviction_and_cancellation(
    seed, num_slots, room, num_lanes, window, reserve
):
    with patch("loomwork.servers.engine.batcher.MAX_RESERVED_TOKENS", reserve):
        play_a_random_workload(seed, num_slots, room, num_lanes, window)


def play_a_random_workload(seed, num_slots, room, num_lanes, window):
    rng = random.Random(seed)
    stems = [rng.choices(range(3), k=rng.randint(1, 45)) for _ in range(3)]
    arriving = [
        sequence(rng.choice(stems) + rng.choices(range(3), k=rng.randint(0, 5)), rng.randint(1, 9))
        for _ in range(25)
    ]
    batcher, memory, kept = Batcher(num_slots, 8, window), {}, set(arriving)
    while arriving or batcher.waiting or batcher.running:
        for _ in range(min(len(arriving), rng.randint(1, 6))):
            batcher.add(arriving.pop())
        step(batcher, memory, lambda _: rng.randrange(3), room, num_lanes, window)
        if (live := [*batcher.running, *batcher.waiting]) and rng.random() < 0.1:
            batcher.remove(cancelled := rng.choice(live))
            kept.remove(cancelled)
        check_slots_are_conserved(batcher)
    assert all(len(each.picks) == each.max_tokens for each in kept)
    assert batcher.trie.num_available_slots == num_slots


@given(seed=st.integers(0, 10**6), room=st.integers(1, 30), num_lanes=st.integers(1, 3))
def test_a_read_gets_the_logits_of_its_last_positions_whatever_is_cached(seed, room, num_lanes):
    rng, batcher, memory, reads = random.Random(seed), Batcher(80, 8), {}, []
    stem = rng.choices(range(2), k=20)
    while len(reads) < 30 or batcher.waiting or batcher.running:
        for _ in range(rng.randint(1, 4) if len(reads) < 30 else 0):
            prompt = stem[: rng.randint(1, 20)] + rng.choices(range(2), k=rng.randint(0, 4))
            reads.append(sequence(prompt, 1, rng.randint(1, 6)))
            batcher.add(reads[-1])
            batcher.add(sequence(prompt[: rng.randint(1, 20)], 3))
        step(batcher, memory, lambda _: rng.randrange(2), room, num_lanes)
        batcher.trie.cut(rng.choice(reads).prompt, rng.randint(1, 20))
        check_slots_are_conserved(batcher)
    for read in reads:
        positions = range(len(read.prompt))[-read.num_read :]
        assert read.logits == {i: tuple(read.prompt[: i + 1]) for i in positions}
    assert batcher.trie.num_available_slots == 80


def test_siblings_compute_their_prefix_once_and_attend_to_it_together():
    batcher, memory = Batcher(1000, 64), {}
    siblings = [sequence(range(100), 3) for _ in range(16)]
    for sibling in siblings:
        batcher.add(sibling)
    assert len(step(batcher, memory, siblings.index).token_ids) == 100
    shapes = [(len(part.queries), len(part.slots)) for part in step(batcher, memory).parts]
    assert sorted(shapes) == [(1, 1)] * 16 + [(16, 100)]


def test_a_late_request_joins_the_running_batch():
    batcher, memory = Batcher(100, 8), {}
    batcher.add(sequence([1, 2], 9))
    step(batcher, memory)
    batcher.add(sequence([1, 5, 6], 1))
    assert sorted(step(batcher, memory).token_ids) == [0, 5, 6]


def test_the_least_recently_used_prefix_is_evicted():
    batcher, memory = Batcher(25, 8), {}

    def num_computed(token):
        batcher.add(sequence([token] * 10, 1))
        return len(step(batcher, memory).token_ids)

    assert [num_computed(token) for token in (1, 2, 1, 3, 1, 2)] == [10, 10, 1, 10, 1, 10]


def test_requests_that_may_fill_the_cache_run_together_and_give_way_when_they_do():
    batcher, memory = Batcher(600, 8), {}
    greedy = [sequence([token], 400) for token in (1, 2)]
    for each in greedy:
        batcher.add(each)
    counts = []
    while batcher.running or batcher.waiting:
        step(batcher, memory)
        counts.append((len(batcher.running), len(batcher.waiting)))
    assert counts[0] == (2, 0)
    assert (1, 1) in counts
    assert [len(each.picks) for each in greedy] == [400, 400]
