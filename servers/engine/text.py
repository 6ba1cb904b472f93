"""The text of a sequence as its tokens arrive, and the stop strings in it."""

from collections.abc import Sequence

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from loomwork.clients.requests import REPLACEMENT
from loomwork.clients.stops import find_stop

_MAX_CONTEXT_TOKENS = 32


def token_text(token_id: int, tokenizer: Tokenizer) -> str:
    """With the leading space that SentencePiece drops from the first token of a text."""
    text: str = tokenizer.decode([token_id], skip_special_tokens=False)
    piece = tokenizer.id_to_token(token_id) or ""
    num_spaces = len(piece) - len(piece.lstrip("\u2581"))
    return " " * num_spaces + text.lstrip(" ") if num_spaces else text


class TextStream:
    """As in vLLM, an unfinished character is withheld."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: list[int],
        stop: Sequence[str] = (),
        skip_special: bool = True,
    ) -> None:
        self.text = ""
        self.stop_reason: str | None = None
        self._tokenizer = tokenizer
        self._stop = stop
        self._skip_special = skip_special
        # The decoder needs context, for spaces, and that must be whole characters. The tokens of
        # a character that the prompt leaves unfinished go in with the first new token.
        start, end = max(0, len(prompt) - 4), len(prompt)
        earliest = max(0, end - _MAX_CONTEXT_TOKENS)
        while start > earliest and tokenizer.decode(prompt[start:]).startswith(REPLACEMENT):
            start -= 1
        while end > start and tokenizer.decode(prompt[start:end]).endswith(REPLACEMENT):
            end -= 1
        self._decoder = DecodeStream(prompt[start:end], skip_special_tokens=self._skip_special)
        self._pending = prompt[end:]

    @property
    def settled(self) -> str:
        """The text, less an end that may yet turn out to begin a stop string."""
        num_open_chars = max(map(len, self._stop), default=1) - 1
        return self.text[: max(0, len(self.text) - num_open_chars)]

    def push(self, token_id: int, may_stop: bool) -> bool:
        """Add a token. True if it completes a stop string, which is then cut off."""
        num_old_chars = len(self.text)
        token_ids, self._pending = [*self._pending, token_id], []
        try:
            self.text += self._decoder.step(self._tokenizer, token_ids) or ""
        except Exception:  # tokenizers has no narrower type for a byte run that is not UTF-8
            self._decoder = DecodeStream(skip_special_tokens=self._skip_special)
            self.text += self._decoder.step(self._tokenizer, token_ids) or ""
        if may_stop and self._stop and (found := find_stop(self.text, self._stop, num_old_chars)):
            self.text, self.stop_reason = (
                self.text[: found.start],
                self.text[found.start : found.end],
            )
            return True
        return False
