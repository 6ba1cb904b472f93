"""Every error that Loomwork raises on purpose. The class says how much of a run it ends."""


class LoomworkError(Exception):
    """The base of the hierarchy."""


class JobError(LoomworkError):
    """A mistake in the command, job or input. It ends the run; trying again will not help."""


class Refused(JobError):
    """A server will not take our key, or lacks the route or the model."""


class Missing(Refused):
    """A 404: from the server, or from a gateway that has lost it."""


class NotServed(JobError):
    """A server lists its models, and the one that is wanted is not among them."""


class Unreachable(JobError):
    """A server does not answer at the start of a run."""


class RunStopped(LoomworkError):
    """The run cannot go on for now. The same command resumes it."""


class Swapped(RunStopped):
    """A server no longer has the model that it had at the start."""


class RowError(LoomworkError):
    """One row cannot be searched. It is recorded as failed and the others go on."""


class RequestRejected(RowError):
    """A working server will not answer this particular request."""


class ServerDown(LoomworkError):
    """A server is unreachable. The replica pool retries."""


class Overloaded(ServerDown):
    """A server asks for less work, and may say for how long."""

    def __init__(self, message: str, retry_after_seconds: float = 0.0) -> None:
        super().__init__(message)
        self.retry_after_seconds = retry_after_seconds


class Throttled(Overloaded):
    """A rate limit. Unlike a 503, it is never what a gateway says while its server restarts."""


class BadReply(LoomworkError):
    """A server answered with something unusable. The replica pool retries."""


class ServerError(BadReply):
    """A server says that it has failed, which need not mean that it lacks what was asked for."""
