"""The exit statuses that are drygpu's own. They follow `timeout` and `env`."""

FAILED = 1  # for a program that itself exited with 0
STOPPED = 124  # at a hang, or at the time limit
CANNOT_WORK = 125
CANNOT_EXECUTE = 126
NOT_FOUND = 127


def as_in_shell(status: int) -> int:
    """From a status as Popen gives it, which is negative for a signal."""
    return status if status >= 0 else 128 - status


class Refusal(Exception):
    """The run cannot start or go on. The message says what to do."""

    def __init__(self, message: str, status: int = CANNOT_WORK) -> None:
        super().__init__(message)
        self.status = status
