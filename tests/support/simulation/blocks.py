"""vLLM's prefix cache: whole blocks named by a chain of hashes, and evicted by age."""

from collections import Counter, OrderedDict

BLOCK_TOKENS = 32


def block_names(tokens, known=()):
    """Of each whole block. `known` are those of the first ones."""
    names = list(known)
    for end in range((len(names) + 1) * BLOCK_TOKENS, len(tokens) + 1, BLOCK_TOKENS):
        names.append(hash((names[-1] if names else 0, *tokens[end - BLOCK_TOKENS : end])))
    return names


class BlockCache:
    """A sequence takes all its blocks when it starts, so none is ever preempted."""

    def __init__(self, num_tokens):
        self.num_blocks = num_tokens // BLOCK_TOKENS
        self.num_queried = self.num_hit = 0
        self._holders = Counter()
        self._unheld = OrderedDict()
        self._num_private = 0

    def take(self, prompt, written):
        """The prompt tokens to compute and the sequence's blocks, or None if there is no room."""
        names = block_names(prompt)
        num_private = -(-(len(prompt) + len(written)) // BLOCK_TOKENS) - len(names)
        num_new = sum(name not in self._holders for name in names) + num_private
        if len(self._holders) + self._num_private + num_new > self.num_blocks:
            return None
        num_hit = 0
        for name in names[: (len(prompt) - 1) // BLOCK_TOKENS]:  # the last token is always computed
            if name not in self._holders and name not in self._unheld:
                break
            num_hit += BLOCK_TOKENS
        for name in names:
            self._unheld.pop(name, None)
        self._holders.update(names)
        self._num_private += num_private
        while len(self._holders) + len(self._unheld) + self._num_private > self.num_blocks:
            self._unheld.popitem(last=False)
        self.num_queried += len(prompt)
        self.num_hit += num_hit
        return len(prompt) - num_hit, (names, num_private)

    def give_back(self, prompt, written, blocks):
        names, num_private = blocks
        self._num_private -= num_private
        # The last token that was written has no keys yet.
        for name in reversed(block_names([*prompt, *written[:-1]], names)[len(names) :]):
            if name not in self._holders:
                self._unheld[name] = None
        for name in reversed(names):
            self._holders[name] -= 1
            if not self._holders[name]:
                del self._holders[name]
                self._unheld[name] = None
