"""What can be wrong with an input."""

from loomwork.clients.errors import JobError


class BrokenOff(JobError):
    """An input that is read only once went wrong. The rows before that are good."""


class BadLine(Exception):
    """Whoever opened the input adds its name."""

    def __init__(self, number: int, problem: str) -> None:
        super().__init__(f"line {number}: {problem}")
