"""One served model: its tokenizer and back end, advanced a step at a time."""

import math

import torch
from torch import Tensor

from loomwork.clients.log import log
from loomwork.servers.engine.architectures import context_length
from loomwork.servers.engine.backend import Backend
from loomwork.servers.engine.hardware import Hardware, is_out_of_memory
from loomwork.servers.engine.loading import LoadedModel
from loomwork.servers.engine.sampler import pick_tokens
from loomwork.servers.engine.sequence import Outcome, Sequence
from loomwork.servers.engine.text import token_text

# Advice to clients: with more sequences in flight, their searches would not fit the cache.
_SLOTS_PER_SEQUENCE = 80
_MIN_IN_FLIGHT = 32
_REGROWTH = 1 / 32  # of the room in a step, after each one that fits in memory


class Engine:
    is_pair = False

    def __init__(self, model: LoadedModel, hardware: Hardware, backend: Backend) -> None:
        self.backend = backend
        self.reader = self  # which answers when probabilities are read, and nothing is sampled
        self.task = model.task
        self.config = model.network.config
        self.tokenizer = model.tokenizer
        self.vocab_size = model.vocab_size
        self.is_on_the_trie = model.on_the_trie is not None
        # Whatever fits the context also fits the cache, so every accepted request can finish.
        context_tokens = context_length(self.config, self.tokenizer)
        self.context_tokens = min(
            context_tokens, self.backend.max_sequence_tokens or context_tokens
        )
        is_cut = self.context_tokens < context_tokens
        self.context_hint = " (all that its cache holds: raise cache_gib)" if is_cut else ""
        fitting = max(_MIN_IN_FLIGHT, self.backend.num_slots // _SLOTS_PER_SEQUENCE)
        self.max_in_flight = min(hardware.max_sequences, fitting)
        self.description = model.description
        self.default_distribution = model.default_distribution
        self.quantize = model.quantize
        self.num_generated_tokens = 0
        self._eos_token_ids = model.eos_token_ids
        self._room = self._max_room = hardware.max_step_tokens

    @property
    def has_work(self) -> bool:
        load = self.backend.load
        return bool(load.waiting or load.running)

    def token_text(self, token_id: int) -> str:
        return token_text(token_id, self.tokenizer.backend_tokenizer)

    def room_after(self, prompt: list[int]) -> int:
        """The most tokens that can be written. Below 1, the prompt itself is too long."""
        if self.task == "causal" or len(prompt) > self.context_tokens:
            return self.context_tokens - len(prompt)
        return min(self.context_tokens, self.backend.num_slots - len(prompt) + 1)

    @torch.inference_mode()
    def step(self) -> list[Sequence]:
        """Compute one batch, and return the sequences that got a token, finished or failed."""
        try:
            advanced = self.backend.step(self._room, self._decide)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            return self._shrink()
        if advanced or not self.is_pair:  # most steps of a pair only wait for its members
            self._room = min(self._max_room, math.ceil(self._room * (1 + _REGROWTH)))
        if self.task != "classifier":
            self.num_generated_tokens += len(advanced)
        return advanced

    def _decide(self, logits: Tensor, rows: dict[Sequence, int]) -> dict[Sequence, Outcome]:
        nan = f"the model gave NaN on {self.description}; use a wider dtype"
        if self.task == "classifier":
            found = _class_logits(logits, rows).items()
            return {sequence: own if math.isfinite(sum(own)) else nan for sequence, own in found}
        picks = pick_tokens(logits, list(rows.values()), list(rows), self._eos_token_ids)
        return {
            sequence: nan if math.isnan(pick.logprob) else pick
            for sequence, pick in zip(rows, picks, strict=True)
        }

    def _shrink(self) -> list[Sequence]:
        """Halve the step, or if it is as small as it can be, fail the one sequence in it."""
        if self._room > 1:
            self._room //= 2
            log.warning("out of memory, so steps are smaller for a while", tokens=self._room)
            return []
        sequence = self.backend.oldest()
        self.backend.remove(sequence)
        sequence.error = (
            f"there is not enough memory to compute a prompt of {len(sequence.prompt)} tokens: "
            "shorten it, or give the cache less"
        )
        self._room = self._max_room
        return [sequence]


def _class_logits(logits: Tensor, rows: dict[Sequence, int]) -> dict[Sequence, list[float]]:
    """Off the trie, a token classifier gives those of each token, which are joined in order."""
    if logits.dim() == 2:
        values = logits.tolist()
        return {sequence: values[row] for sequence, row in rows.items()}
    return {each: logits[row, : len(each.prompt)].flatten().tolist() for each, row in rows.items()}
