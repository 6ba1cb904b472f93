"""/v1/completions."""

from functools import partial

from msgspec import Raw

from loomwork.clients import wire
from loomwork.clients.errors import RequestRejected
from loomwork.servers.engine.core import Engine
from loomwork.servers.engine.sequence import Pick
from loomwork.servers.routes.generation import Generation, Piece, floored, to_sequences
from loomwork.servers.routes.tokens import check_token_ids, to_prompts


def begin(request: wire.CompletionRequest, engine: Engine) -> Generation:
    if request.echo:
        raise RequestRejected("echo is not supported: use prompt_logprobs")
    if request.logprob_token_ids and request.logprobs is None:
        raise RequestRejected("logprob_token_ids needs logprobs to be set")
    if request.prompt_logprobs is not None and (request.stream or engine.task != "causal"):
        raise RequestRejected("prompt_logprobs needs a causal model, and cannot be streamed")
    if (request.logprobs or 0) > wire.MAX_TOP_LOGPROBS and request.max_tokens != 1:
        raise RequestRejected(f"logprobs above {wire.MAX_TOP_LOGPROBS} needs max_tokens to be 1")
    if request.trace_top_k and not engine.is_pair:
        raise RequestRejected("trace_top_k is for what a pair of models samples")
    check_token_ids(request.logprob_token_ids or [], engine)
    check_token_ids(list(request.allowed_token_ids or ()), engine)
    sequences = to_sequences(
        request,
        to_prompts(request.prompt, request.add_special_tokens, engine),
        request.max_tokens,
        engine,
        num_top_logprobs=request.logprobs or 0,
        named_token_ids=tuple(request.logprob_token_ids or ()),
        num_top_prompt_logprobs=request.prompt_logprobs,
        trace_top_k=request.trace_top_k,
    )
    return Generation(request, sequences, partial(_to_choice, request, engine), "text_completion")


def _to_choice(request: wire.CompletionRequest, engine: Engine, piece: Piece) -> wire.Choice:
    sequence = piece.sequence
    stop_reason = sequence.text.stop_reason if piece.finish_reason else None
    choice = wire.Choice(piece.index, piece.text, piece.finish_reason, stop_reason)
    if request.logprobs is not None:
        choice.logprobs = _logprobs(piece.picks, engine, request.return_tokens_as_token_ids)
    if request.return_token_ids:
        choice.token_ids = [pick.token_id for pick in piece.picks]
        choice.prompt_token_ids = sequence.prompt if piece.is_first else None
    if sequence.scores_prompt:
        choice.prompt_logprobs = [None, *(_ranked(pick, engine) for pick in sequence.prompt_picks)]
    if engine.is_pair:
        choice.routing = "".join([pick.route for pick in piece.picks])
    if request.trace_top_k:
        choice.trace = [Raw(pick.trace) for pick in piece.picks]
    return choice


def _logprobs(picks: list[Pick], engine: Engine, as_token_ids: bool) -> wire.Logprobs:
    def name(token_id: int) -> str:
        return wire.token_key(token_id) if as_token_ids else engine.token_text(token_id)

    logprobs = wire.Logprobs([], [], [])
    for pick in picks:
        token, logprob = name(pick.token_id), floored(pick.logprob)
        top = {token: logprob}
        for other, value in pick.others.items():
            top.setdefault(name(other), floored(value))  # parts of characters have equal names
        logprobs.tokens.append(token)
        logprobs.token_logprobs.append(logprob)
        logprobs.top_logprobs.append(top)
    return logprobs


def _ranked(pick: Pick, engine: Engine) -> dict[int, wire.PromptLogprob]:
    entries = [(pick.rank, (pick.token_id, pick.logprob)), *enumerate(pick.others.items(), 1)]
    return {
        token_id: wire.PromptLogprob(floored(logprob), rank, engine.token_text(token_id))
        for rank, (token_id, logprob) in entries
    }
