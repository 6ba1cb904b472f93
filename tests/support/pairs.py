"""Tiny models that often agree, pair engines over them, and a plain way to decode together."""

import random
from functools import cache

import torch

from loomwork.clients.wire import CompletionRequest
from loomwork.orchestrator.hosting import hosting_for
from loomwork.orchestrator.pair import read_pair
from loomwork.orchestrator.settings.models import GeneratorSettings
from loomwork.servers.engine.assembly import load_engines
from loomwork.servers.engine.pair.pace import Cost, Pace
from loomwork.servers.routes import completions
from tests.support.tiny_models import save_tiny

EOS = 2


class Trio:
    """The small and untuned models are the large one, each with its own noise."""

    def __init__(self, folder):
        self.folder, self.models = folder, {}
        for seed, (name, noise) in enumerate({"large": 0, "small": 0.04, "untuned": 0.06}.items()):
            model = save_tiny(folder / name, "llama")
            torch.manual_seed(seed)
            for weight in model.parameters():
                weight.data += noise * torch.randn_like(weight)
            model.lm_head.weight.data *= 2  # so that confidence varies on both sides of a router
            model.save_pretrained(folder / name)
            self.models[name] = model
        self.logits = cache(self._logits)

    def generator(self, small="small", large="large", **collaborate):
        collaborate["large"] = str(self.folder / large)
        if collaborate.get("method") == "proxy":
            collaborate["untuned"] = str(self.folder / "untuned")
        return {"model": str(self.folder / small), "dtype": "float32", "collaborate": collaborate}

    def load(self, cache_gib=0.01, **settings):
        return Hosted(self.generator(**settings), cache_gib)

    @torch.inference_mode()
    def _logits(self, name, tokens):
        return self.models[name](torch.tensor([tokens])).logits[0, -1]

    def next_logits(self, settings, tokens):
        """Those that the token comes from, and whether it is routed."""
        small, large, untuned = (
            self.logits(n, tuple(tokens)) for n in ("small", "large", "untuned")
        )
        first, second = small.softmax(-1).topk(2).values.tolist()
        sureness = {"threshold": first, "margin": first - second}.get(settings.router)
        if not (settings.router == "always" if sureness is None else sureness < settings.threshold):
            return small, False
        if settings.method == "proxy":
            return large + settings.alpha * (small - untuned), True
        if settings.method == "contrastive":
            is_plausible = large.softmax(-1) >= settings.alpha * large.softmax(-1).max()
            contrast = (1 + settings.beta) * large - settings.beta * small
            return contrast.where(is_plausible, -torch.inf), True
        return large, True

    def greedy(self, settings, prompt, max_tokens):
        """The tokens, their routes and their log-probabilities."""
        tokens, routing, logprobs = [], "", []
        while len(tokens) < max_tokens and EOS not in tokens:
            logits, is_routed = self.next_logits(settings, prompt + tokens)
            alone = self.logits("small", tuple(prompt + tokens)).argmax().item()
            tokens.append(logits.argmax().item())
            routing += "m" if tokens[-1] != alone else "a" if is_routed else "s"
            logprobs.append(logits.log_softmax(-1).max().item())
        return tokens, routing, logprobs

    def alone(self, name, prompt, max_tokens):
        output = self.models[name].generate(
            torch.tensor([prompt]), max_new_tokens=max_tokens, do_sample=False
        )
        return output[0, len(prompt) :].tolist()


class Hosted:
    """A pair that drafts as far as it may, since the pace would otherwise depend on the machine."""

    def __init__(self, generator, cache_gib):
        role = GeneratorSettings(**generator)
        pair = read_pair(role)
        self.settings = pair.settings
        self.engines = load_engines(hosting_for([(role, pair)], cache_gib))
        self.pair, self.small, self.large = (
            self.engines[name] for name in (pair.name, *pair.members[:2])
        )
        self.pair.backend.pace = Pace(Cost(0, 0), Cost(1, 0))

    def start(self, prompts, engine=None, **fields):
        engine = engine or self.pair
        request = CompletionRequest(prompts, **{"temperature": 0} | fields)
        sequences = completions.begin(request, engine).sequences
        for sequence in sequences:
            engine.backend.add(sequence)
        return sequences

    def step(self):
        busy = [engine for engine in self.engines.values() if engine.has_work]
        for engine in busy:
            engine.step()
        return bool(busy)

    def write(self, prompts, **fields):
        sequences = self.start(prompts, **fields)
        while self.step():
            pass
        assert all(engine.backend.load.cache_usage == 0 for engine in self.engines.values())
        return sequences


def random_prompts(count, seed=0):
    rng = random.Random(seed)
    return [rng.choices(range(10, 280), k=1 + 3 * i) for i in range(count)]


def routing(sequence):
    return "".join(pick.route for pick in sequence.picks)
