"""Orders the requests of every search by one priority, and sends them to the servers in batches."""

from loomwork.orchestrator.scheduler.core import Scheduler, Ticket

__all__ = ["Scheduler", "Ticket"]
