"""The settings of a scorer whose model rates every step of a response."""

from typing import Literal

from loomwork.orchestrator.settings.exchange import ExchangeSettings


class ProcessRewardSettings(ExchangeSettings):
    kind: Literal["process_reward"]
