"""What the readers raise. Whoever opened the input adds its name."""


class BadLine(Exception):
    def __init__(self, number: int, problem: str) -> None:
        super().__init__(f"line {number}: {problem}")
