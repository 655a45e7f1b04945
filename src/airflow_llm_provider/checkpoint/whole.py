"""Only whole results are passed on. An unfinished destination reads as a table too, but without some of its rows."""

import contextlib
from collections.abc import Iterable

from airflow_llm_provider.checkpoint.destination import PLAN, SUCCESS, Destination
from airflow_llm_provider.checkpoint.plan import PART_NAME
from airflow_llm_provider.errors import InvalidInput, StorageError
from airflow_llm_provider.job.job import is_preview
from airflow_llm_provider.storage import Storage, join
from airflow_llm_provider.threads import in_parallel


def require_whole(storage: Storage, urls: Iterable[str], files: Iterable[str] = ()) -> None:
    """Refuse to read from a job's destination unless it is whole. Other folders pass, and so do previews.

    :param urls: The files, folders and globs that the user has named.
    :param files: The files that were found there.
    """
    files = set(files)
    # A glob finds nothing in a destination whose answers are all still in its journal.
    named = {url.rpartition("/")[0] if "*" in url and not files else url for url in urls}
    folders = {url for url in named if "*" not in url and url not in files}
    folders |= {folder for folder, _, name in (url.rpartition("/") for url in files) if PART_NAME.fullmatch(name)}
    real = sorted(folder for folder in folders if not is_preview(folder))
    for problem in in_parallel(lambda folder: _problem(storage, folder), real):
        if problem:
            raise InvalidInput(problem)


def _problem(storage: Storage, folder: str) -> str | None:
    has_plan = False
    with contextlib.suppress(StorageError):  # The credentials may reach only the files that are named.
        has_plan = bool(storage.stat(join(folder, PLAN)))
    if not has_plan:
        return None
    if not storage.stat(join(folder, SUCCESS)):
        return (
            f"The job that writes {folder} hasn't finished: it is running, has paused or has failed, and there is no "
            "_SUCCESS. Rows are missing there, so let that job finish first."
        )
    if not Destination(storage, folder).is_whole():
        return f"Parts in {folder} have changed since its job finished. Run that job again to mend them."
    return None
