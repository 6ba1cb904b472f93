"""The logits from which a routed token comes."""

import math

import torch
from torch import Tensor

from loomwork.orchestrator.settings.collaborate import CollaborateSettings
from loomwork.servers.engine.pair.line import Draft
from loomwork.servers.engine.sampler import forbid_


def combine(
    settings: CollaborateSettings,
    drafts: list[Draft],
    eos_token_ids: list[int],
    large: Tensor,
    untuned: Tensor | None = None,
) -> Tensor:
    """A row for each draft. This may overwrite its arguments."""
    if settings.method in ("speculative", "oracle"):
        return large
    alpha, beta = settings.alpha or 0.0, settings.beta or 0.0
    large, small = large.float(), torch.stack([draft.logits for draft in drafts]).float()
    if untuned is not None:
        return large.add_(small.sub_(untuned), alpha=alpha)
    # Were the bar set by a token that may not come, such as an early EOS, none might clear it.
    best = large.amax(-1, keepdim=True)
    for i, draft in enumerate(drafts):
        if not draft.may_stop or draft.distribution.allowed_token_ids:
            best[i] = forbid_(large[i, None].clone(), draft, eos_token_ids).amax()
    is_implausible = large < best + (math.log(alpha) if alpha else -math.inf)
    return large.mul_(1 + beta).sub_(small, alpha=beta).masked_fill_(is_implausible, -torch.inf)
