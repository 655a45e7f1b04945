"""The arguments of the commands that look at a job, and of those that work on a whole folder."""

import argparse
from datetime import date, datetime
from typing import Any


def add_job_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument("file", metavar="FILE|DAG_FILE:TASK_ID", help="a job file, or a task or group in a Dag")
    command.add_argument("--date", type=_moment, help="the Dag run's logical date or time (now)")
    command.add_argument("--param", type=_pair, action="append", default=[], metavar="KEY=VALUE", help="a Dag's param")
    command.add_argument("--source", help="a file, folder or glob to read in place of the job's source")


def add_folder_commands(commands: Any) -> None:
    cost = commands.add_parser(
        "cost", help=(purpose := "add up what the tries below a folder paid"), description=purpose
    )
    cost.add_argument("--since", type=_day, metavar="DATE", help="the first day, in UTC")
    cost.add_argument("--until", type=_day, metavar="DATE", help="the last day")
    cost.add_argument("--by", choices=("dag", "task", "model", "day"), default="dag", help="what to group by (dag)")
    cost.add_argument("--json", action="store_true", help="print JSON")
    purpose = "erase rows from all the results, reports and evals below a folder, and from their caches"
    forget = commands.add_parser("forget", help=purpose, description=purpose)
    forget.add_argument(
        "--where",
        type=_pair,
        action="extend",
        nargs="+",
        required=True,
        metavar="COLUMN=VALUE",
        help="a row must have one of the values in each column that is named",
    )
    forget.add_argument("--cache", action="append", default=[], help="a further answer cache to erase from")
    forget.add_argument("--yes", action="store_true", help="erase the rows, and don't only list them")
    for command in (cost, forget):
        command.add_argument("folder", help="a destination, or a folder above many")
        command.add_argument("--conn-id", help="an Airflow Connection to its store")


def _pair(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError("it should be a name, an equals sign and a value")
    return name, value


def _day(text: str) -> date:
    try:
        return date.fromisoformat(text)
    except ValueError:
        raise argparse.ArgumentTypeError("it should be a date such as 2026-03-01") from None


def _moment(text: str) -> datetime:
    try:
        return datetime.fromisoformat(text)
    except ValueError:
        raise argparse.ArgumentTypeError("it should be such as 2026-03-01 or 2026-03-01T06:00+01:00") from None
