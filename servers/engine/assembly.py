"""Builds the engines of a process: one for each model, and one for each pair of those."""

from functools import cache

import torch

from loomwork.clients.errors import JobError
from loomwork.orchestrator.hosting import Hosting
from loomwork.orchestrator.pair import Pair
from loomwork.servers.engine.backend import CacheBudget
from loomwork.servers.engine.core import Engine
from loomwork.servers.engine.hardware import Hardware, default_cache_bytes, detect
from loomwork.servers.engine.loading import LoadedModel, load
from loomwork.servers.engine.pair.backend import PairBackend
from loomwork.servers.engine.pair.decoder import Decoder
from loomwork.servers.engine.pair.routers import Router, create_router
from loomwork.servers.engine.plain import PlainBackend
from loomwork.servers.engine.tree import TreeBackend


def load_engines(hosting: Hosting) -> dict[str, Engine]:
    """By the names under which they are served. The first answers a request that names none."""
    hardware, gib = detect(), hosting.cache_gib
    routers = [create_router(pair) for pair in hosting.pairs]  # a mistake shows before the wait
    loaded = {name: load(name, settings, hardware) for name, settings in hosting.models.items()}

    @cache  # the first model's cache must not shrink the budget of the next
    def budget(device: torch.device) -> int:
        return int(gib * 2**30) if gib else default_cache_bytes(device, len(loaded))

    engines = {name: model_engine(model, hardware, budget) for name, model in loaded.items()}
    pairs: dict[str, Engine] = {
        pair.name: PairEngine(pair, router, loaded, engines, hardware)
        for pair, router in zip(hosting.pairs, routers, strict=True)
    }
    return pairs | engines


@torch.inference_mode()
def model_engine(model: LoadedModel, hardware: Hardware, budget: CacheBudget) -> Engine:
    if model.on_the_trie:
        return Engine(
            model, hardware, TreeBackend(model.on_the_trie, model.device, hardware, budget)
        )
    return Engine(model, hardware, PlainBackend(model, hardware, budget))


class PairEngine(Engine):
    """Its members are served by their own names too, from the same weights and caches."""

    is_pair = True

    @torch.inference_mode()
    def __init__(
        self,
        pair: Pair,
        router: Router,
        loaded: dict[str, LoadedModel],
        engines: dict[str, Engine],
        hardware: Hardware,
    ) -> None:
        models = {name: loaded[name] for name in pair.members}
        vocab_size = min(model.vocab_size for model in models.values())
        _check_members(models, vocab_size)
        small, large = pair.small, pair.settings.large
        # In proxy tuning, it is the small model that has been taught to follow a template.
        order = (small, large) if pair.settings.method == "proxy" else (large, small)
        lead = next((name for name in order if models[name].tokenizer.chat_template), order[0])
        eos = {each for name in order for each in models[name].eos_token_ids if each < vocab_size}
        tokenizer = models[lead].tokenizer.backend_tokenizer
        decoder = Decoder(pair.settings, router, sorted(eos), tokenizer)
        members = [engines[name] for name in pair.members]
        super().__init__(models[lead], hardware, PairBackend(members, decoder, hardware))
        self.reader = engines[lead]
        self.vocab_size = vocab_size
        shortest = min(members, key=lambda each: each.context_tokens)
        if shortest.context_tokens == self.context_tokens:
            self.context_hint = shortest.context_hint


def _check_members(models: dict[str, LoadedModel], vocab_size: int) -> None:
    """Beyond `vocab_size`, a model has only padding, or tokens that the pair never writes."""
    vocabularies = {}
    for name, model in models.items():
        if model.task != "causal" or not model.on_the_trie:
            raise JobError(
                f"{name} cannot be in a pair, which needs causal models of a type that shares "
                f"prefixes here; its type is {model.network.config.model_type} ({model.task})"
            )
        vocabulary = model.tokenizer.get_vocab().items()
        vocabularies[name] = {i: token for token, i in vocabulary if i < vocab_size}
    (first, ours), *others = vocabularies.items()
    for name, theirs in others:
        if differences := ours.items() ^ theirs.items():
            i, _ = min(differences)
            raise JobError(
                f"{first} and {name} cannot be a pair, since their tokenizers differ: token {i} "
                f"is {ours.get(i)!r} in one and {theirs.get(i)!r} in the other"
            )
