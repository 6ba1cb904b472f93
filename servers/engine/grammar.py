"""Which tokens keep a sequence's text on the way to JSON that fits a schema, through llguidance."""

import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, lru_cache
from typing import Any

import msgspec
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from loomwork.clients.errors import RequestRejected

_MAX_SCHEMA_BYTES = 2**20
_MAX_CACHED_SCHEMAS = 64
# llguidance recurses along references and through properties, and a full stack kills the process.
_MAX_LEVELS = 1000
_MAX_PROPERTIES = 5000
_MAX_CAUSE_CHARS = 500
# One line, with at most one space at a time. Given free white space, a small model writes it to the
# end of its tokens. These replace any options of the schema's own, which could loosen it.
_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_LIMITS = LLParserLimits(verbose_errors=False)

# A matcher at the start of a text, which is only ever copied, or the reason why there is none.
type Grammar = Future[LLMatcher | str]

_compilers = ThreadPoolExecutor(4, "grammar")  # llguidance compiles without Python's global lock
_vocabulary_lock = threading.Lock()


class Guide:
    """One sequence's place in a grammar.

    Only `advance` moves it, so a step that is computed again finds it where it was.
    """

    def __init__(self, grammar: Grammar) -> None:
        self.grammar = grammar
        self._matcher: LLMatcher | None = None

    def allowed(self, num_tokens: int, eos_token_ids: list[int]) -> bytearray:
        """A bit for each of a model's tokens, lowest first. Its padding is never allowed."""
        matcher, size = self._own_matcher(), -(-num_tokens // 8)
        bits = bytearray(matcher.compute_bitmask()[:size].ljust(size, b"\0"))
        # A model may end on tokens that its tokenizer takes for text, or does not have.
        is_whole = matcher.is_accepting()
        for token_id in eos_token_ids:
            byte, bit = divmod(token_id, 8)
            bits[byte] = bits[byte] & ~(1 << bit) | is_whole << bit
        return bits

    def advance(self, token_id: int, is_eos: bool) -> str | None:
        """Returns the reason if the text cannot go on."""
        matcher = self._own_matcher()
        if matcher.is_accepting() if is_eos else matcher.consume_token(token_id):
            return None
        cause = _cause(matcher) or "the model gives no probability to any token that fits"
        return f"cannot go on within the JSON schema: {cause}"

    def close(self) -> None:
        """A matcher can take megabytes, and a sequence lives as long as its slowest sibling."""
        self._matcher = None

    def _own_matcher(self) -> LLMatcher:
        if self._matcher is None:
            start = self.grammar.result()
            assert isinstance(start, LLMatcher), start
            self._matcher = start.deep_copy()
        return self._matcher


def compile_schema(schema: dict[str, Any] | str, tokenizer: Any) -> Grammar:
    """Returns at once. Requests with equal schemas share one compilation."""
    text = schema.encode() if isinstance(schema, str) else msgspec.json.encode(schema)
    if len(text) > _MAX_SCHEMA_BYTES:
        raise RequestRejected(f"a JSON schema can have {_MAX_SCHEMA_BYTES} bytes at most")
    return _submit(text, tokenizer)


@lru_cache(_MAX_CACHED_SCHEMAS)
def _submit(text: bytes, tokenizer: Any) -> Grammar:
    return _compilers.submit(_compile, text, tokenizer)


def _compile(text: bytes, tokenizer: Any) -> LLMatcher | str:
    try:
        with _vocabulary_lock:
            vocabulary = _vocabulary(tokenizer)
    except ValueError as error:
        return f"this model's tokenizer cannot follow a JSON schema: {error}"
    try:
        source = _to_lark(msgspec.json.decode(text, type=dict[str, Any]), vocabulary)
    except (ValueError, RecursionError) as error:
        return f"cannot use this JSON schema: {error}"
    # llguidance is built with no way to fetch a $ref, from the network or from a file.
    matcher = LLMatcher(vocabulary, source, log_level=0, limits=_LIMITS)
    matcher.compute_bitmask()  # finds a schema that no text can begin
    return f"cannot use this JSON schema: {_cause(matcher)}" if matcher.is_error() else matcher


@cache
def _vocabulary(tokenizer: Any) -> LLTokenizer:
    return LLTokenizer(tokenizer.backend_tokenizer.to_str(), eos_token=tokenizer.eos_token_id)


def _to_lark(schema: dict[str, Any], vocabulary: LLTokenizer) -> str:
    _check_size(schema)
    text = msgspec.json.encode(schema | {"x-guidance": _OPTIONS}).decode()
    # Where only one text can follow, llguidance allows only the tokenizer's own spelling of it. If
    # that is a control token, as of "<think>" in an enum, it then refuses the token.
    has_control = any(map(vocabulary.is_special_token, vocabulary.tokenize_str(text)))
    return ('%llguidance {"no_forcing": true}\n' if has_control else "") + f"start: %json {text}"


def _check_size(schema: dict[str, Any]) -> None:
    deepest: dict[tuple[int, str], int] = {}
    num_properties = 0
    for part, level, scope in _objects(schema, 1, 0):
        if isinstance(target := part.get("$ref"), str):
            deepest[scope, target] = max(level, deepest.get((scope, target), 0))
        listed = (part.get(keyword) for keyword in ("properties", "required"))
        num_properties += max(len(x) if isinstance(x, dict | list) else 0 for x in listed)
    # A chain passes each reference once at most, so it is no deeper than their sum.
    if sum(deepest.values()) > _MAX_LEVELS:
        raise ValueError(f"it has too many different $ref ({len(deepest)})")
    if num_properties > _MAX_PROPERTIES:
        raise ValueError(f"it has more than {_MAX_PROPERTIES} properties")


def _objects(value: object, level: int, scope: int) -> Iterator[tuple[dict[str, Any], int, int]]:
    """Each with how deep it lies, and the object whose $id a $ref in it is relative to."""
    if isinstance(value, dict):
        if isinstance(value.get("$id", value.get("id")), str):
            scope = id(value)
        yield value, level, scope
        value = list(value.values())
    if isinstance(value, list):
        for each in value:
            yield from _objects(each, level + 1, scope)


def _cause(matcher: LLMatcher) -> str:
    cause = matcher.get_error().removesuffix("<non-verbose/>").strip()
    cause = cause.split("failed to compile JSON schema: ", 1)[-1]
    return cause.replace("NoExtensionBias", "no text fits it")[:_MAX_CAUSE_CHARS]
