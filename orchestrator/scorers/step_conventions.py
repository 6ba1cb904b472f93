"""Settles how a process reward model was trained to be read, and asks where nothing shows it."""

from dataclasses import dataclass

from loomwork.clients.class_head import Head
from loomwork.clients.errors import JobError
from loomwork.clients.model import Model
from loomwork.clients.pooling_wire import QWEN_SEPARATOR
from loomwork.clients.token_head import TokenHead, find_token_head
from loomwork.clients.tokenizer import RemoteTokenizer
from loomwork.orchestrator.access import resolve_chat
from loomwork.orchestrator.scorers.exchange import tokenizer_of
from loomwork.orchestrator.scorers.labels import Label
from loomwork.orchestrator.scorers.step_formats import ChatSteps, PlainSteps, StepFormat
from loomwork.orchestrator.settings.process_reward import ProcessRewardSettings

_QWEN_SYSTEM = r"Please reason step by step, and put your final answer within \boxed{}."
# Qwen's tokenizers have no BOS, and are known by this token.
_QWEN_END_OF_TEXT = "<|endoftext|>", [151643]
_UNNAMED_PAIRS: tuple[dict[int, str], ...] = ({}, {0: "LABEL_0", 1: "LABEL_1"})


@dataclass(frozen=True)
class Conventions:
    delimiter: str
    separator: str
    separator_id: int  # its last token, where the head is read
    chat: bool
    format: StepFormat
    num_outputs: int
    label: Label


async def find_conventions(settings: ProcessRewardSettings, model: Model) -> Conventions:
    tokenizer, separator = tokenizer_of(model, settings.kind), settings.separator or QWEN_SEPARATOR
    if not (separator_ids := await tokenizer.encode(separator)):
        raise JobError(f"scorer.separator is {separator!r}, which {model.name} reads as nothing")
    head = await find_token_head(model, separator_ids)
    if not (settings.separator or head.is_stepwise):
        raise JobError(
            f"{model.name} does not say what followed each step in its training, so set "
            'scorer.separator. For TRL\'s PRMTrainer it is step_separator, by default "\\n"'
        )
    step_format: StepFormat
    if chat := await _uses_chat(settings, separator, model, head):
        if settings.bos:
            raise JobError("scorer.bos has no place in a chat template: leave it out")
        if len(separator_ids) > 1 or await tokenizer.escape(separator) == separator:
            raise JobError(
                f"in a chat template the separator must be one control token, and {separator!r} "
                f"is none of {model.name}: set scorer.chat = false, and a template if need be"
            )
        is_qwens = settings.system is None and separator == QWEN_SEPARATOR
        system = _QWEN_SYSTEM if is_qwens else settings.system
        step_format = ChatSteps(tokenizer, separator, separator_ids[0], system)
    elif settings.system:
        raise JobError("scorer.system needs chat = true")
    else:
        bos = await _bos(model.name, tokenizer, head) if settings.bos is None else settings.bos
        step_format = PlainSteps(tokenizer, separator_ids, bos, settings.template)
    delimiter = settings.delimiter or ("\n\n" if separator.strip("\n") else separator)
    label, num_outputs = _label(settings.label, head.outputs, model.name), head.outputs.num_outputs
    return Conventions(
        delimiter, separator, separator_ids[-1], chat, step_format, num_outputs, label
    )


def _label(label: str | int | None, head: Head, model: str) -> Label:
    """Both Qwen and TRL train the second of two outputs as "correct", and name neither."""
    is_usual = label is None and head.num_outputs == 2 and head.labels in _UNNAMED_PAIRS
    return Label(1 if is_usual else label, head, model)


async def _uses_chat(
    settings: ProcessRewardSettings, separator: str, model: Model, head: TokenHead
) -> bool:
    """Having a template shows nothing: a model inherits its base's, and TRL never applies it."""
    if settings.template:
        return False
    if settings.chat != "auto":
        return await resolve_chat(model, settings.chat, "scorer.chat")
    if separator == QWEN_SEPARATOR and head.is_stepwise and await resolve_chat(model, "auto", ""):
        return True
    if separator == QWEN_SEPARATOR or head.is_stepwise:
        raise JobError(
            f"set scorer.chat: true if {model.name} was trained in its chat template, as Qwen's "
            "models were, or false if on plain text, as by TRL"
        )
    return False


async def _bos(name: str, tokenizer: RemoteTokenizer, head: TokenHead) -> str:
    """TRL starts with the BOS whenever there is one, even if the tokenizer would not add it."""
    if head.bos_token is not None:
        return head.bos_token
    bare, framed = await tokenizer.encode("a"), await tokenizer.encode("a", True)
    if framed[1:] == bare:
        return await tokenizer.decode(framed[:1])
    text, token_ids = _QWEN_END_OF_TEXT
    if await tokenizer.encode(text) == token_ids:
        return ""
    raise JobError(
        f"the server of {name} does not show the token that starts its texts, so set scorer.bos "
        'to the bos_token in its tokenizer_config.json, or to "" if there is none'
    )
