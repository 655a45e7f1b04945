"""Arguments, logging and the exit status."""

import argparse
import logging
import os
import re
import signal
import sys
import threading
from collections.abc import Sequence
from importlib.metadata import version
from typing import NoReturn

from tqdm import tqdm

from airflow_llm_provider.cli.arguments import add_folder_commands, add_job_arguments
from airflow_llm_provider.errors import ProviderError, Stopped
from airflow_llm_provider.threads import THREAD_NAME, Stop

_STATUSES = (
    "Exit status: 0 done, 1 the run failed, 2 the job or its input is invalid, 3 a gate failed, 4 the run paused at a "
    "limit, 128+N signal N."
)


def main(argv: Sequence[str] | None = None) -> NoReturn:
    arguments = _parser().parse_args(argv)
    _log_to_stderr()
    stop, status = Stop(), 0
    try:
        with stop.on_signals():
            from airflow_llm_provider.cli import cancel, commands, publish

            others = {"publish": publish.publish_results, "cancel": cancel.cancel_batches}
            (commands.COMMANDS | others)[arguments.command](arguments, stop)
    except (ProviderError, KeyboardInterrupt) as error:
        failure = error if isinstance(error, ProviderError) else Stopped(signal.SIGINT)
        print(f"airflow-llm: {failure}", file=sys.stderr)
        status = failure.exit_status
    if status and any(thread.name == THREAD_NAME for thread in threading.enumerate()):
        # Python's shutdown aborts if an abandoned thread is inside pyarrow, and the status would be lost.
        sys.stdout.flush()
        os._exit(status)
    sys.exit(status)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="airflow-llm", description="Batch inference jobs.", epilog=_STATUSES)
    parser.add_argument("--version", action="version", version=version("airflow-llm-provider"))
    commands = parser.add_subparsers(dest="command", required=True)
    for name, purpose in {
        "run": "run a job, or resume it",
        "check": "check a job and show its first prompts, without starting or writing anything",
        "estimate": "ask a sample, and say what the whole job will take in tokens, time and money",
        "preview": "answer a job's first rows and show them, and leave its real results alone",
        "doctor": "start a job's engine, kill its task, and check that everything comes back",
        "publish": "write a job's results into a table by key",
        "eval": "score answers, and compare them with a baseline",
        "suite": "run many benchmarks on one load of a model, and give one verdict",
    }.items():
        command = commands.add_parser(name, help=purpose, description=purpose)
        if name in ("check", "estimate", "preview", "doctor"):
            add_job_arguments(command)
        else:
            command.add_argument("file", help="YAML or JSON, whose keys are the operator's arguments")
    commands.choices["check"].add_argument("--rows", type=_rows, default=3, help="how many prompts to show (3)")
    commands.choices["preview"].add_argument("--rows", type=_rows, default=5, help="how many rows to answer (5)")
    estimate = commands.choices["estimate"]
    estimate.add_argument("--rows", type=_rows, default=2000, help="how many rows of each job to ask (2000)")
    estimate.add_argument("--within", type=_seconds, help="a time such as 90m or 6h, to say how many workers meet it")
    commands.choices["doctor"].add_argument(
        "--within", type=_seconds, default=30, help="how soon after the kill everything must be back (30s)"
    )
    status = commands.add_parser("status", help="show how far a destination is")
    status.add_argument("destination", nargs="+", help="one, or those of all a task's jobs")
    cancel = commands.add_parser("cancel", help="cancel a destination's batches, and keep their finished rows")
    cancel.add_argument("destination")
    for command in (status, cancel):
        command.add_argument("--conn-id", help="an Airflow Connection to its store")
    add_folder_commands(commands)
    return parser


def _rows(text: str) -> int:
    if not re.fullmatch("0*[1-9][0-9]*", text):
        raise argparse.ArgumentTypeError("it should be a whole number above 0")
    return int(text)


def _seconds(text: str) -> float:
    if not ((match := re.fullmatch(r"(\d+(?:\.\d+)?) ?(s|m|min|h)", text)) and float(match[1])):
        raise argparse.ArgumentTypeError("it should be a time such as 45s, 90m or 6h")
    return float(match[1]) * {"s": 1, "m": 60, "min": 60, "h": 3600}[match[2]]


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(self.format(record), file=sys.stderr)


def _log_to_stderr() -> None:
    handler = _AboveTheBar()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)-7s %(message)s", "%H:%M:%S"))
    logger = logging.getLogger("airflow_llm_provider")
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)
