"""What vLLM's dialect tells of single tokens: the likeliest next ones, and which end a text."""

import math
from collections.abc import Sequence
from operator import itemgetter

from loomwork.clients import wire
from loomwork.clients.requests import Prompt, Reading, TopTokens, trivial_request
from loomwork.clients.vllm import VllmClient
from loomwork.clients.vllm_replies import Completion, Read, Sampled

_KEY_PREFIX = wire.token_key(0).removesuffix("0")
_MASS_ROUNDING = 0.01


async def read_top_tokens(
    client: VllmClient, prompts: Sequence[Prompt], query: TopTokens
) -> list[Reading]:
    """A reading has fewer tokens than were asked for only if they are the whole vocabulary."""
    choices = await client.complete(
        Completion[Read],
        prompts,
        n=1,
        max_tokens=1,
        temperature=0.0,
        repetition_penalty=1.0,
        logprobs=query.count,
        return_tokens_as_token_ids=True,
    )
    return [_to_reading(client, choice, query.count) for choice in choices]


async def is_eos(client: VllmClient, token_id: int) -> bool:
    """No route lists a model's EOS tokens, so the server is made to write this one."""
    prompt, _ = trivial_request(is_dialogue=False)
    [choice] = await client.complete(
        Completion[Sampled],
        [prompt],
        n=1,
        max_tokens=1,
        temperature=0.0,
        allowed_token_ids=(token_id,),
    )
    if choice.token_ids != [token_id]:
        raise client.bad_reply("a token that `allowed_token_ids` does not allow")
    return choice.finish_reason == "stop"


def _to_reading(client: VllmClient, choice: Read, count: int) -> Reading:
    num_prompt_tokens = choice.num_prompt_tokens
    if not (choice.logprobs and any(choice.logprobs.top_logprobs[:1]) and num_prompt_tokens):
        raise client.bad_reply("no token ids or no top log-probabilities")
    # The token that was written is listed too, and after a tie it may be one too many.
    top = sorted(choice.logprobs.top_logprobs[0].items(), key=itemgetter(1), reverse=True)
    if top[-1][1] <= wire.LOGPROB_FLOOR:
        raise client.bad_reply(
            "corrupt top log-probabilities, as vLLM does while another client, such as a "
            "run with a question scorer, sends it `logprob_token_ids`"
        )
    logprobs = [logprob for _, logprob in top[:count]]
    client.check_logprobs(logprobs)
    mass = sum(map(math.exp, logprobs))
    if mass > 1 + _MASS_ROUNDING or (len(top) < count and mass < 1 - _MASS_ROUNDING):
        raise client.bad_reply(
            f"{len(top)} of {count} top tokens, with a probability of {mass:.3g}"
        )
    try:
        token_ids = tuple([int(key[len(_KEY_PREFIX) :]) for key, _ in top[:count]])
    except ValueError:
        raise client.bad_reply("top tokens by their text, and not by id") from None
    return Reading(logprobs, num_prompt_tokens, token_ids=token_ids)
