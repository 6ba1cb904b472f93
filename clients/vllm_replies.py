"""The parts of vLLM's completions that the client uses.

Most of a reply is the prompt's ids and a mapping for each token. To build those and then collect
them would take a third of a run's CPU time, so they are skipped or left undecoded.
"""

from msgspec import Raw, Struct

from loomwork.clients.wire import FinishReason, Usage


class Choice(Struct, gc=False, kw_only=True):
    index: int
    finish_reason: FinishReason


class SampledLogprobs(Struct, gc=False):
    tokens: list[str]
    token_logprobs: list[float]


class Sampled(Choice):
    text: str
    stop_reason: str | int | None = None
    logprobs: SampledLogprobs | None = None
    token_ids: list[int] | None = None
    routing: str = ""
    trace: tuple[Raw, ...] = ()


class NamedLogprobs(Struct, gc=False):
    top_logprobs: list[dict[str, float]]


class Read(Choice):
    logprobs: NamedLogprobs | None = None
    prompt_token_ids: Raw = Raw()

    @property
    def num_prompt_tokens(self) -> int:
        """0 if the ids are missing."""
        listed = bytes(self.prompt_token_ids)
        return listed.count(b",") + 1 if listed.startswith(b"[") else 0


class Completion[C: Choice](Struct):
    choices: list[C]
    usage: Usage | None = None
    model: object = None
