"""How a large model joins a role's own, small one in writing."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from loomwork.clients.wire import MAX_FACTOR, MAX_TRACED_TOKENS
from loomwork.orchestrator.settings.python import FunctionName
from loomwork.orchestrator.settings.section import Section, Text
from loomwork.orchestrator.svm import NUM_FEATURES

# The settings that only some methods and routers take, with their defaults. None: it must be given.
_OF_METHOD: dict[str, dict[str, Any]] = {
    "speculative": {},
    "oracle": {},
    "contrastive": {"alpha": 0.1, "beta": 0.5},
    "proxy": {"alpha": 1.0, "untuned": None},
}
_OF_ROUTER: dict[str, dict[str, Any]] = {
    "always": {},
    "never": {},
    "threshold": {"threshold": 0.5},
    "margin": {"threshold": 0.3},
    "svm": {"svm": None},
    "python": {"function": None},
}
_SPECULATIVE_DRAFT_TOKENS = 5


def without_settings_of(part: str, section: dict[str, Any]) -> dict[str, Any]:
    """An unchecked section, less what its present "method" or "router" takes."""
    own = {"method": _OF_METHOD, "router": _OF_ROUTER}[part].get(str(section.get(part)), {})
    return {name: value for name, value in section.items() if name not in own}


class CollaborateSettings(Section):
    large: Text
    method: Literal["speculative", "oracle", "contrastive", "proxy"] = "speculative"
    untuned: Text | None = None
    alpha: float | None = Field(default=None, ge=-MAX_FACTOR, le=MAX_FACTOR)
    beta: float | None = Field(default=None, ge=-1, le=MAX_FACTOR)
    draft_tokens: int | None = Field(default=None, ge=0, le=64)
    router: Literal["always", "never", "threshold", "margin", "svm", "python"] = "always"
    threshold: float | None = Field(default=None, ge=0, le=1)
    svm: Text | None = None
    function: FunctionName | None = None
    source_hash: Text | None = None  # of what `svm` or `function` names
    trace: bool = False
    trace_top_k: int = Field(default=100, ge=NUM_FEATURES, le=MAX_TRACED_TOKENS)

    @model_validator(mode="after")
    def _resolve(self) -> Self:
        self._take_own("method", _OF_METHOD)
        self._take_own("router", _OF_ROUTER)
        if self.draft_tokens is None:
            is_speculative = self.method == "speculative"
            self.__dict__["draft_tokens"] = _SPECULATIVE_DRAFT_TOKENS if is_speculative else 0
        if self.method == "contrastive" and not 0 <= (self.alpha or 0) <= 1:
            raise ValueError("the alpha of contrastive is a share of a probability, from 0 to 1")
        return self

    def _take_own(self, part: str, table: dict[str, dict[str, Any]]) -> None:
        """Give the chosen part its defaults, and refuse what only another would heed."""
        chosen = getattr(self, part)
        for other, names in table.items():
            for name in names.keys() - table[chosen].keys():
                if getattr(self, name) is not None:
                    raise ValueError(f'{name} is for {part} = "{other}", and this is "{chosen}"')
        for name, default in table[chosen].items():
            if getattr(self, name) is None:
                if default is None:
                    raise ValueError(f'{part} = "{chosen}" needs {name}')
                self.__dict__[name] = default  # frozen only once it is built
