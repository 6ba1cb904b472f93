"""Fields that a job adds to every request for a sample. A fault is a ValueError."""

from typing import Any

# Where each belongs. Sent as an extra, it would be lost or make Loomwork misread the reply.
_SETTINGS = {
    **{name: f"the setting {name}" for name in ("model", "temperature", "top_k", "top_p", "stop")},
    **{name: f"the setting {name}" for name in ("min_tokens", "repetition_penalty")},
    **dict.fromkeys(["max_tokens", "max_completion_tokens", "n_predict"], "the setting max_tokens"),
    **{name: f"input.{name}" for name in ("tools", "chat_template_kwargs")},
}
_OURS = {"prompt", "messages", "n", "n_cmpl", "stream", "echo", "logprobs", "top_logprobs"}
_OURS |= {"return_token_ids", "return_tokens_as_token_ids", "logprob_token_ids"}
_OURS |= {"include_stop_str_in_output", "skip_special_tokens", "truncate_prompt_tokens"}
_GRAMMARS = {"structured_outputs", "response_format", "json_schema", "grammar", "regex", "ebnf"}


def check_extra_body(fields: dict[str, Any]) -> dict[str, Any]:
    for name in fields:
        if name in _SETTINGS:
            raise ValueError(f"{name} goes in {_SETTINGS[name]}")
        if name in _OURS:
            raise ValueError(f"Loomwork sets {name} itself")
    return fields


def grammar_in(fields: dict[str, Any]) -> str | None:
    return next((name for name in fields if name in _GRAMMARS or name.startswith("guided_")), None)
