"""Finds the user's line in a stack, and makes a row's error from an exception of the user's code."""

import os
import socket
import sys
import traceback

from airflow_llm_provider.errors import RowFailed
from airflow_llm_provider.modes.reads import is_installed, noting_reads
from airflow_llm_provider.types import ErrorKind, RowError

PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def users_line(frames: traceback.StackSummary) -> traceback.FrameSummary | None:
    """Return the innermost frame in the user's own code, or else the innermost that isn't this package's."""
    outside = [frame for frame in frames if not frame.filename.startswith(PACKAGE)]
    own = [frame for frame in outside if not (is_installed(frame.filename) or frame.filename.startswith("<"))]
    return next(reversed(own or outside), None)


def at_line(frames: traceback.StackSummary) -> str:
    """Return a clause that names the user's line, or nothing if there is none."""
    line = users_line(frames)
    return f", at line {line.lineno} of {line.filename} (`{line.line}`)" if line else ""


def line_of_thread(thread: int | None) -> str:
    frame = sys._current_frames().get(thread or 0)
    return at_line(traceback.extract_stack(frame)) if frame else ""


def explain(error: BaseException, kind: ErrorKind) -> RowError:
    """Make a row's error from an exception. A call's failure keeps its kind, so that a transient one is tried again."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    with noting_reads(False):
        frame = users_line(traceback.extract_tb(error.__traceback__))
    where = f" at line {frame.lineno} of {os.path.basename(frame.filename)}" if frame else ""
    said = "".join(traceback.format_exception_only(error)).strip().partition(": ")[2]
    name = "A call failed" if isinstance(error, RowFailed) else type(error).__name__
    message = f"{name}{where}: {said[:1500]}" + (f"\n    {frame.line}" if frame and frame.line else "")
    if isinstance(error, RowFailed):
        kind = error.error.kind
    elif _is_outage(error):
        kind = "unavailable"
    return RowError(kind, message.encode(errors="replace").decode())


def _is_outage(error: BaseException | None) -> bool:
    """Say whether a lost connection or a time-out lies behind an error. HTTP libraries wrap those in their own."""
    for _ in range(10):
        if isinstance(error, ConnectionError | TimeoutError | socket.gaierror):
            return True
        error = error and (error.__cause__ or error.__context__)
    return False
