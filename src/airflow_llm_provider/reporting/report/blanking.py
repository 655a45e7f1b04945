"""Takes the rows' texts out of reports that have been written, and leaves their figures."""

import re
from collections.abc import Iterable

from airflow_llm_provider.checkpoint.destination import REPORT, Destination
from airflow_llm_provider.checkpoint.tries import RUNS
from airflow_llm_provider.threads import in_parallel

# All that a page shows of a row stands in one of these, and is escaped there. So it was in format 2.
_TEXT = re.compile(rb'(<(?:div class="answer text"|span class="text"|pre class="panel cause")>)[^<]*')
_SEVERAL_JOBS = b"<h2>Jobs</h2>"


def reports_of_runs(destination: Destination) -> list[str]:
    return [name for name in destination.files(RUNS) if name.endswith(f"/{REPORT}")]


def blank_reports(destination: Destination, names: Iterable[str], *, only_of_several_jobs: bool = False) -> None:
    """Blank every row, since an old report's ids no longer say which row is which."""

    def blank(name: str) -> None:
        page = destination.read(name) or b""
        if _SEVERAL_JOBS in page or not only_of_several_jobs:
            blanked = _TEXT.sub(rb"\1(removed, since rows have been erased or have left the results)", page)
            if blanked != page:
                destination.write(name, blanked)

    list(in_parallel(blank, names, 4))
