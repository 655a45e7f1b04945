"""The failures that are expected. Each message says what happened, to what, and what to do next."""

import difflib
import signal
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from airflow_llm_provider.types import Answer, ErrorKind, RowError


class ProviderError(Exception):
    """The base class of every expected failure."""

    #: The command line's exit status.
    exit_status = 1
    #: Whether running the same task again can cure it.
    retryable = True


class InvalidJob(ProviderError):
    """The job can't be run as it is written."""

    exit_status = 2
    retryable = False


class InvalidInput(InvalidJob):
    """A file can't be read, or could be read in more than one way."""


class NoRows(InvalidInput):
    """The source is missing or holds no rows."""


class WouldMixResults(InvalidJob):
    """The destination holds results that this job would have made differently."""


class PlanReplaced(ProviderError):
    """Another run has taken the destination over."""

    retryable = False


class StorageError(ProviderError):
    """A store refused a call, or kept failing."""


class NotFound(StorageError):
    """There is no such file."""


class EngineError(ProviderError):
    """The engine didn't start, or kept dying."""


class EngineRefused(EngineError):
    """The engine would refuse every row, as for a wrong key or model name."""

    retryable = False


class SuspectedRefusal(EngineRefused):
    """A refusal that one row may have caused, as when a firewall answers 403. The run stops if a probe fails too."""

    def __init__(self, message: str, kind: ErrorKind = "rejected", said: str = "") -> None:
        super().__init__(message)
        #: The row's error, if the probe succeeds.
        self.error = RowError(kind, said)


class TooManyErrors(ProviderError):
    """More rows failed than ``max_error_rate`` allows."""

    def __init__(self, message: str, *, retryable: bool = True) -> None:
        super().__init__(message)
        self.retryable = retryable


class JobsFailed(ProviderError):
    """Some of the jobs on one load of a model failed, and the others finished."""

    def __init__(self, message: str, reasons: dict[str, str] | None = None) -> None:
        super().__init__(message)
        #: Why each of them failed, by its destination.
        self.reasons = reasons or {}


class Paused(ProviderError):
    """The run reached ``pause_at`` or a budget, with rows left. All that it has is saved."""

    exit_status = 4
    retryable = False

    def __init__(self, message: str, summary: Any = None) -> None:
        super().__init__(message)
        #: What the run would have returned, with ``paused`` and ``rows_left``.
        self.summary = summary


class Stopped(ProviderError):
    """The run was told to stop."""

    def __init__(self, signum: int = signal.SIGTERM) -> None:
        super().__init__(signum)
        self.signum = signum
        self.exit_status = 128 + signum

    def __str__(self) -> str:
        return f"Stopped by {signal.Signals(self.signum).name}. What was saved is kept: run it again to finish."


class EvalGateFailed(ProviderError):
    """An eval's verdict is not ``passed``."""

    exit_status = 3
    retryable = False

    def __init__(self, message: str, summary: dict[str, object] | None = None, report: str | None = None) -> None:
        super().__init__(message)
        self.summary = summary or {}
        self.report = report


class RowFailed(Exception):
    """One request failed. A transient failure is tried again, and a permanent one becomes the row's error."""

    def __init__(self, kind: ErrorKind, message: str, answer: Answer | None = None) -> None:
        self.error = RowError(kind, str(message)[:2000])
        super().__init__(self.error.message)
        #: What the server did answer, if anything. A client gives the counts of a reply that was billed all the same.
        self.answer = answer


class NoAnswer(RowFailed):
    """The server said that all is well, but its reply holds no answer, and no code that says why."""

    def __init__(self, message: str) -> None:
        super().__init__("unavailable", message)


class Overloaded(RowFailed):
    """The engine has no room now. That lowers the concurrency, and costs the row no attempt."""

    def __init__(self, message: str, retry_after: float | None = None) -> None:
        super().__init__("unavailable", message)
        #: The seconds that the server wants before the next try. A longer wait than ten minutes is taken in steps.
        self.retry_after = retry_after and min(retry_after, 600)


def failures_of(error: ProviderError, destinations: Iterable[str]) -> dict[str, str]:
    """Say why each job of a failed run didn't finish. An error that names no job is every job's."""
    return error.reasons if isinstance(error, JobsFailed) else dict.fromkeys(destinations, str(error))


def nearest(name: str, known: Iterable[str]) -> str:
    """Return a sentence that names the closest of the known names, or all of them where none is close."""
    names = {candidate.casefold(): candidate for candidate in known}
    if close := difflib.get_close_matches(name.casefold(), names, n=1):
        return f"Did you mean {names[close[0]]!r}?"
    return f"Choose from: {', '.join(sorted(names.values())[:50])}."


@contextmanager
def needs_extra(extra: str, purpose: str) -> Iterator[None]:
    """Wrap the imports of an optional package, so that its absence is an error that names the extra."""
    try:
        yield
    except ImportError as error:
        raise InvalidJob(
            f"{purpose} needs the {extra!r} extra ({error}). Install airflow-llm-provider[{extra}] on this worker."
        ) from error
