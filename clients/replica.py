"""One server of a model."""

from typing import Generic, TypeVar

from loomwork.clients.client import Client

C = TypeVar("C", bound=Client, covariant=True)


class Replica(Generic[C]):
    def __init__(self, client: C, max_in_flight: int | None = None) -> None:
        self.client = client
        self.max_in_flight = max_in_flight
