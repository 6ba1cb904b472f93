"""The arguments that a role gives its model's chat template."""

from typing import Any

from pydantic import JsonValue

from loomwork.orchestrator.settings.section import Section


class FramingSettings(Section):
    chat_template_kwargs: dict[str, JsonValue] = {}

    @property
    def framing(self) -> dict[str, Any]:
        given = self.chat_template_kwargs
        return {"chat_template_kwargs": given} if given else {}
