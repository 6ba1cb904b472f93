"""/v1/chat/completions."""

from functools import partial

from loomwork.clients.chat_wire import ChatChoice, ChatLogprobs, ChatRequest, Said, TokenLogprob
from loomwork.clients.errors import RequestRejected
from loomwork.servers.engine.core import Engine
from loomwork.servers.engine.sequence import Pick
from loomwork.servers.routes.generation import Generation, Piece, floored, to_sequences
from loomwork.servers.routes.tokens import render, to_prompts


def begin(request: ChatRequest, engine: Engine) -> Generation:
    if request.top_logprobs and not request.logprobs:
        raise RequestRejected("top_logprobs needs logprobs to be true")
    text = render(request.messages, engine, True, request.tools, request.chat_template_kwargs)
    sequences = to_sequences(
        request,
        to_prompts(text, False, engine),
        request.max_completion_tokens or request.max_tokens,
        engine,
        num_top_logprobs=request.top_logprobs or 0,
    )
    # The official client counts twice any log-probabilities in the first chunk of a choice.
    kind = "chat.completion.chunk" if request.stream else "chat.completion"
    return Generation(
        request, sequences, partial(_to_choice, request, engine), kind, opens_empty=True
    )


def _to_choice(request: ChatRequest, engine: Engine, piece: Piece) -> ChatChoice:
    logprobs = None
    if request.logprobs and piece.picks:
        logprobs = ChatLogprobs([_with_others(pick, engine) for pick in piece.picks])
    said = Said(piece.text, "assistant" if piece.is_first else None)
    if request.stream:
        return ChatChoice(piece.index, piece.finish_reason, logprobs, delta=said)
    return ChatChoice(piece.index, piece.finish_reason, logprobs, message=said)


def _with_others(pick: Pick, engine: Engine) -> TokenLogprob:
    def entry(token_id: int, logprob: float) -> TokenLogprob:
        token = engine.token_text(token_id)
        return TokenLogprob(token, floored(logprob), list(token.encode()))

    own = entry(pick.token_id, pick.logprob)
    own.top_logprobs = [entry(*other) for other in pick.others.items()]
    return own
