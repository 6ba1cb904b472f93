"""A batch of sequences that go through a model's own forward pass together, token by token."""

import inspect
from typing import Any

import torch
from torch import Tensor
from transformers import Cache
from transformers.modeling_outputs import BaseModelOutput

from loomwork.servers.engine.batcher import MAX_SCORED_TOKENS
from loomwork.servers.engine.loading import LoadedModel
from loomwork.servers.engine.sampler import score_prompt
from loomwork.servers.engine.sequence import Sequence


class Cohort:
    """Equal inputs share a row until their first token. All have written equally many tokens."""

    def __init__(self, model: LoadedModel, sequences: list[Sequence], num_slots: int) -> None:
        self.num_slots = num_slots
        self._model = model
        self._parameters = inspect.signature(model.network.forward).parameters
        rows: dict[tuple[int, ...], int] = {}
        self.rows = {each: rows.setdefault(tuple(each.tokens), len(rows)) for each in sequences}
        self._prompt_width = max(len(each.prompt) for each in sequences)
        self._num_rows = 0  # in the last pass
        self._cache: dict[str, Cache] = {}  # under the name that the model gives it
        self._encoded: Tensor | None = None

    def compute(self) -> Tensor:
        """The next logits. `rows` says whose they are."""
        if self._num_rows:
            self._keep_rows()
        sequences = list({row: sequence for sequence, row in self.rows.items()}.values())
        self._num_rows = len(sequences)
        task = self._model.task
        if task == "classifier":
            token_ids, mask = self._pad([each.prompt for each in sequences], on_left=False)
            logits: Tensor = self._model.network(input_ids=token_ids, attention_mask=mask).logits
            return logits
        return self._continue(sequences) if task == "causal" else self._answer(sequences)

    def _continue(self, sequences: list[Sequence]) -> Tensor:
        token_ids, mask = self._pad([each.tokens for each in sequences], on_left=True)
        new = slice(-1 if self._cache else 0, None)
        is_scored = sequences[0].scores_prompt and not sequences[0].picks  # then it is alone
        optional = {
            "attention_mask": None if mask.all() else mask,  # recurrent models misread one
            "position_ids": (mask.cumsum(1) - 1).clamp(min=0)[:, new],
            "logits_to_keep": 0 if is_scored else 1,
        }
        accepted = {name: value for name, value in optional.items() if name in self._parameters}
        logits = self._forward(input_ids=token_ids[:, new], **accepted)
        if is_scored:
            for start in range(0, logits.shape[1], MAX_SCORED_TOKENS):
                score_prompt(sequences[0], logits[0, start : start + MAX_SCORED_TOKENS], start)
        return logits[:, -1]

    def _answer(self, sequences: list[Sequence]) -> Tensor:
        network = self._model.network
        token_ids, mask = self._pad([each.prompt for each in sequences], on_left=False)
        if self._encoded is None:
            encoder = network.get_encoder()
            self._encoded = encoder(input_ids=token_ids, attention_mask=mask).last_hidden_state
        start = network.generation_config.decoder_start_token_id
        written = torch.tensor([[start, *each.output] for each in sequences], device=mask.device)
        encoded: Any = self._encoded
        return self._forward(
            encoder_outputs=BaseModelOutput(encoded),
            attention_mask=mask,
            decoder_input_ids=written[:, -1:] if self._cache else written,
        )[:, -1]

    def _forward(self, **inputs: Any) -> Tensor:
        """A model that returns no cache of transformers' kind reads all its tokens each time."""
        goes_on = any(len(each.picks) + 1 < each.max_tokens for each in self.rows)
        output = self._model.network(
            **inputs, **self._cache, use_cache=goes_on or bool(self._cache)
        )
        self._cache = {
            name: value
            for name, value in output.items()
            if isinstance(value, Cache) and name in self._parameters
        }
        logits: Tensor = output.logits
        return logits

    def _keep_rows(self) -> None:
        """Give each remaining sequence a row of its own."""
        kept = list(self.rows.values())
        if kept != list(range(self._num_rows)):
            indexes: Any = torch.tensor(kept, device=self._model.device)
            for cache in self._cache.values():
                cache.reorder_cache(indexes)
            if self._encoded is not None:
                self._encoded = self._encoded[kept]
            self.rows = {sequence: row for row, sequence in enumerate(self.rows)}

    def _pad(self, lists: list[list[int]], on_left: bool) -> tuple[Tensor, Tensor]:
        """Token ids and their mask. The padding stays as it began, even if the longest has left."""
        pad = getattr(self._model.network.config.get_text_config(), "pad_token_id", None)
        pad = pad if isinstance(pad, int) and 0 <= pad < self._model.vocab_size else 0
        width = self._prompt_width + (len(next(iter(self.rows)).picks) if on_left else 0)
        token_ids = torch.full((len(lists), width), pad)
        mask = torch.zeros_like(token_ids)
        for row, tokens in enumerate(lists):
            own = slice(width - len(tokens), None) if on_left else slice(len(tokens))
            token_ids[row, own], mask[row, own] = torch.tensor(tokens), 1
        return token_ids.to(self._model.device), mask.to(self._model.device)
