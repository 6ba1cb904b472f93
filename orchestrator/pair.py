"""A small and a large model that write together, with all that a process needs to host them."""

from dataclasses import dataclass
from functools import cached_property

from loomwork.clients.errors import JobError
from loomwork.orchestrator.hashing import digest
from loomwork.orchestrator.settings.collaborate import CollaborateSettings
from loomwork.orchestrator.settings.models import GeneratorSettings, ModelSettings
from loomwork.orchestrator.source import Source, read_source
from loomwork.orchestrator.svm import Svm, read_svm

# These change no text. Files are known by `source_hash`, wherever they lie.
_NOT_IN_THE_NAME = {"svm", "function", "trace", "trace_top_k", "draft_tokens"}


@dataclass(frozen=True)
class Pair:
    small: str
    settings: CollaborateSettings
    svm: Svm | None = None
    source: Source | None = None

    @property
    def members(self) -> list[str]:
        """The small model, the large one, and for proxy tuning the untuned one."""
        return list(filter(None, [self.small, self.settings.large, self.settings.untuned]))

    @cached_property
    def name(self) -> str:
        """It tells pairs apart, so a server cannot answer for one with other settings."""
        facts = self.settings.model_dump(exclude=_NOT_IN_THE_NAME, exclude_none=True)
        mark = digest(facts, self.source.name if self.source else None).hex()[:8]
        return f"{self.small}+{self.settings.large}:{self.settings.method}-{mark}"


def read_pair(role: ModelSettings) -> Pair | None:
    """Its settings have the hash of the router's file."""
    if not (isinstance(role, GeneratorSettings) and (settings := role.collaborate)):
        return None
    assert role.model
    svm = source = source_hash = None
    if settings.function:
        source = read_source(settings.function, settings.source_hash)
        source_hash = source.hash
    if settings.svm:
        svm = read_svm(settings.svm)
        source_hash = digest(svm.model_dump()).hex()
        if settings.source_hash not in (None, source_hash):
            raise JobError(
                f"the router {settings.svm} has changed since this run began, and old and new "
                "results would mix. Undo the change, or give a new --out"
            )
    return Pair(role.model, settings.model_copy(update={"source_hash": source_hash}), svm, source)
