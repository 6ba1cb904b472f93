"""A pair's back end. It computes nothing itself: it queues reads on its members' engines.

There they share steps with all other work, and find in the trie whatever has been computed. So the
large model catches up on unrouted tokens, and a branch goes on from its parent, with no more ado.
"""

import time
from collections.abc import Generator, Iterator
from typing import cast

import torch
from torch import Tensor

from loomwork.clients.errors import JobError
from loomwork.servers.engine.backend import Decide, Load
from loomwork.servers.engine.batcher import MAX_RESERVED_TOKENS
from loomwork.servers.engine.core import Engine
from loomwork.servers.engine.hardware import Hardware
from loomwork.servers.engine.pair.decoder import Decoder
from loomwork.servers.engine.pair.line import Draft, Line
from loomwork.servers.engine.pair.pace import Cost, Pace
from loomwork.servers.engine.sequence import Sequence
from loomwork.servers.engine.text import TextStream
from loomwork.servers.engine.tree import TreeBackend

# Besides `draft_tokens`. It bounds the wait of a routed token, and of a new sequence.
_PASSES_PER_ROUND = 8
_PROBES_PER_STEP = 32  # a member is timed on this fraction of a full step
# Each draft holds whole rows of logits, and a CPU that runs out of memory may give no warning.
_MAX_CPU_LOGITS = 2**24

type _Drafts = dict[Line, list[Draft]]


class PairBackend:
    def __init__(self, members: list[Engine], decoder: Decoder, hardware: Hardware) -> None:
        """`members` are the small model, and then those that check its drafts."""
        self._small, *self._checkers = (cast(TreeBackend, each.backend) for each in members)
        self._decoder = decoder
        self._vocab_size = min(each.vocab_size for each in members)
        self._max_drafts = hardware.max_sequences
        if hardware.device.type == "cpu":
            self._max_drafts = min(self._max_drafts, _MAX_CPU_LOGITS // self._vocab_size)
        self._no_text = TextStream(decoder.tokenizer, [])
        self.num_slots = min(each.backend.num_slots for each in members)
        context_tokens = min(self.num_slots, *(each.context_tokens for each in members))
        self.max_sequence_tokens: int | None = context_tokens
        size = min(hardware.max_step_tokens // _PROBES_PER_STEP, context_tokens // 2)
        drafting, *checking = (self._measure(each, max(2, size)) for each in members)
        self.pace = Pace(drafting, Cost(*map(sum, zip(*checking, strict=True))))
        self._running: dict[Sequence, Line] = {}
        self._waiting: dict[Sequence, Line] = {}
        self._num_held_slots = 0
        self._round: Iterator[None] = iter(())
        self._reads: dict[Line, list[tuple[TreeBackend, Sequence]]] = {}
        self._advanced: list[Sequence] = []  # once for each token

    @property
    def load(self) -> Load:
        small = self._small.load
        usage = min(1, self._num_held_slots / self.num_slots) if self._running else 0
        counts = small.num_prompt_tokens, small.num_shared_prompt_tokens
        return Load(self._running, self._waiting, usage, *counts)

    def add(self, sequence: Sequence) -> None:
        self._waiting[sequence] = Line(sequence)

    def remove(self, sequence: Sequence) -> None:
        self._waiting.pop(sequence, None)
        if line := self._running.pop(sequence, None):
            line.drafts.clear()
            for member, read in self._reads.pop(line, ()):
                member.remove(read)
            self._unpin(line)

    def oldest(self) -> Sequence:
        return next(iter(self._running or self._waiting))

    def step(self, room: int, decide: Decide) -> list[Sequence]:
        """Go on as far as the members have answered. An exception ends the round."""
        if next(self._round, True) and (self._running or self._waiting):
            self._round = self._play_round(min(room, self._max_drafts))
            next(self._round)
        advanced, self._advanced = self._advanced, []
        return advanced

    def _play_round(self, max_drafts: int) -> Iterator[None]:
        """Some passes of the small model, and one of the others over all that is undecided."""
        lines = drafting = self._admit(max_drafts)
        num_ahead = self._decoder.settings.draft_tokens or 0
        self.pace.begin_round()
        for _ in range(num_ahead + _PASSES_PER_ROUND):
            wanted = {line: [line.next_draft()] for line in drafting}
            new, logits = yield from self._read([self._small], wanted)
            if new:
                self._decoder.draft([draft for [draft] in new.values()], *logits)
            self.pace.note_pass({line: draft for line, [draft] in new.items()})
            for line, drafts in new.items():
                line.drafts += drafts
                self._commit(line)
            drafting = self.pace.worth_drafting([x for x in new if x.may_draft(num_ahead)])
            if not drafting or sum(len(x.drafts) for x in lines) + len(drafting) > max_drafts:
                break

        wanted = {x: [each for each in x.drafts if not each.outcome] for x in lines if x.drafts}
        checked, logits = yield from self._read(self._checkers, wanted)
        if checked:
            self._decoder.check([each for drafts in checked.values() for each in drafts], *logits)
        for line, drafts in checked.items():
            drafted, read = line.drafts[-1].tokens, drafts[-1].tokens
            num_good = len(self._commit(line)[-1].tokens)
            if num_good < len(drafted):
                self._small.retract(line, drafted, num_good)
                for member in self._checkers:
                    member.retract(line, read, num_good)
                if line.sequence.is_over:
                    self._unpin(line)

    def _unpin(self, line: Line) -> None:
        for member in (self._small, *self._checkers):
            member.unpin(line)

    def _admit(self, max_sequences: int) -> list[Line]:
        """The oldest that fit every member's cache together, so that none evicts another."""
        lines = self._running | self._waiting
        running: dict[Sequence, Line] = {}
        prefixes, self._num_held_slots = set[int](), 0
        for sequence, line in lines.items():
            line.drafts.clear()  # of a round that ran out of memory
            num_slots = min(sequence.max_tokens, len(sequence.picks) + MAX_RESERVED_TOKENS)
            num_slots += line.share_prompt(prefixes)
            is_full = self._num_held_slots + num_slots > self.num_slots
            if running and (is_full or len(running) == max_sequences):
                break
            self._num_held_slots += num_slots
            running[sequence] = line
        for sequence in self._running.keys() - running.keys():
            self._unpin(lines[sequence])
        self._running, self._waiting = running, {s: x for s, x in lines.items() if s not in running}
        return list(running.values())

    def _read(
        self, members: list[TreeBackend], wanted: _Drafts
    ) -> Generator[None, None, tuple[_Drafts, list[Tensor]]]:
        """The lines that are still running afterwards, and each member's logits at their drafts."""
        self._reads = {line: [] for line in wanted}
        for line, reads in self._reads.items():
            first, last = wanted[line][0].tokens, wanted[line][-1].tokens
            num_read = len(last) - len(first) + 1
            for member in members:
                read = Sequence(last, 1, self._no_text, num_read=num_read, reader=line)
                member.add(read)
                reads.append((member, read))
        while not all(read.is_over for reads in self._reads.values() for _, read in reads):
            yield
        answered, self._reads = self._reads, {}
        rows: list[list[Tensor]] = [[] for _ in members]
        kept = {}
        for line, reads in answered.items():
            if error := next((read.error for _, read in reads if read.error), None):
                line.sequence.take(error)
                self._advanced.append(line.sequence)
                self.remove(line.sequence)
                continue
            kept[line] = wanted[line]
            for own, (_, read) in zip(rows, reads, strict=True):
                own += [read.logits[len(draft.tokens) - 1] for draft in wanted[line]]
        logits = [torch.stack(own)[:, : self._vocab_size] for own in rows if own]
        return kept, [each.to(self._small.device) for each in logits]

    def _commit(self, line: Line) -> list[Draft]:
        taken = line.commit()
        for draft in taken:
            self.pace.learn(draft)
            self._advanced.append(line.sequence)
        if line.sequence.is_over:
            self.remove(line.sequence)
        return taken

    def _measure(self, member: Engine, size: int) -> Cost:
        """What a pass costs depends on the device far more than on the model's size."""

        def seconds(tokens: list[int]) -> float:
            start = time.perf_counter()
            read = Sequence(tokens, 1, self._no_text, num_read=len(tokens))
            member.backend.add(read)
            while not read.is_over:
                member.step()
            if read.error:
                raise JobError(read.error)
            read.logits[0][0].item()  # a GPU works on by itself until it is asked
            return time.perf_counter() - start

        # The first pass of a shape also compiles its kernels.
        one, many = (min(seconds([0] * count) for _ in range(2)) for count in (1, size))
        per_token = max(0.0, many - one) / (size - 1)
        return Cost(max(0.0, one - per_token), per_token)
