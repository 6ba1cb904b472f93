"""A dry run: what a job would send, and the most that it could spend. `docs/input.md` explains."""

from loomwork.orchestrator.forecast.dry_run import Forecast, forecast

__all__ = ["Forecast", "forecast"]
