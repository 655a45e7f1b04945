"""A task's limits of time and money."""

import re
from datetime import UTC, datetime, time, timedelta, tzinfo

from airflow_llm_provider.engines import Engine
from airflow_llm_provider.errors import InvalidJob
from airflow_llm_provider.runtimes import Remote

#: These arguments hold for all of a task's jobs together.
LIMITS = ("pause_at", "token_budget", "cost_budget", "on_pause")

_TIME_OF_DAY = re.compile(r"\d\d?:\d\d(:\d\d)?")


def check_cost_budget(engine: Engine) -> None:
    """Refuse a budget that nothing would ever count against."""
    priced = {name for name, value in (engine.price or {}).items() if value} - {"batch_discount"}
    if not priced:
        raise InvalidJob('cost_budget needs the engine to have a price, such as price={"input": 0.4, "output": 1.6}.')
    if priced == {"accelerator_hour"} and isinstance(engine.runtime, Remote):
        raise InvalidJob(
            "cost_budget would never be reached, since a server that is running already counts no accelerator-hours. "
            "Give the engine a price for input and output."
        )


def checked_time(value: object) -> str:
    """Return ``pause_at`` as text that ``pause_time`` can read."""
    text = value.isoformat() if isinstance(value, datetime | time) else value
    try:
        if isinstance(text, str) and _TIME_OF_DAY.fullmatch(text := text.strip()):
            return time(*map(int, text.split(":"))).isoformat()  # type: ignore[arg-type]
        if isinstance(text, str) and ":" in text:
            return datetime.fromisoformat(text).isoformat()
    except ValueError:
        pass
    # YAML reads 18:30 as the number 1110.
    raise ValueError('should be a time such as "06:00" or "2026-03-01T06:00+01:00". In a job file, put it in quotes')


def pause_time(pause_at: str, began: datetime, zone: tzinfo | None) -> datetime:
    """Return the moment at which a run that ``began`` then must pause. A zone of None is the machine's."""
    if not _TIME_OF_DAY.fullmatch(pause_at):
        moment = datetime.fromisoformat(pause_at)
        return moment if moment.tzinfo else moment.replace(tzinfo=zone).astimezone(zone)
    day, time_of_day = began.astimezone(zone).date(), time.fromisoformat(pause_at)
    moments = (datetime.combine(day + timedelta(days), time_of_day, zone).astimezone(UTC) for days in range(3))
    return next(moment for moment in moments if moment > began).astimezone(zone)
