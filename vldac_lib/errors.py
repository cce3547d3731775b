"""The exceptions that commands report as one message instead of a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager


class UsageError(Exception):
    """An invalid argument, preset or file. Commands exit with status 2."""


class RemoteUsageError(UsageError):
    """A `UsageError` of rank 0, raised again on another rank. Commands print it on rank 0 only."""


class RunError(Exception):
    """A failure that makes further training invalid. Commands exit with status 1."""


class PromptTooLongError(RunError):
    """`prompt` and its reply do not fit the model's context."""

    def __init__(self, message: str, prompt: object = None) -> None:
        super().__init__(message)
        self.prompt = prompt


def get_first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


@contextmanager
def report_load_errors(flag: str, model_name: str) -> Iterator[None]:
    """Convert a failure to load the pretrained model `model_name`, named by `flag`, into a `UsageError`."""
    try:
        yield
    except (OSError, ValueError, ImportError) as error:
        raise UsageError(
            f"{flag} {model_name} cannot be loaded; check the name or directory. {get_first_line(error)}"
        ) from None
