"""A ``Suite`` holds a suite's validated arguments, and makes each benchmark's jobs and eval from them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Self, TypedDict

from airflow_llm_provider.engines import Engine
from airflow_llm_provider.errors import InvalidJob
from airflow_llm_provider.evals.harness.options import HarnessOptions
from airflow_llm_provider.evals.spec import Eval, GateOptions, Places
from airflow_llm_provider.job import Job, Mark, parse_engine, parse_jobs
from airflow_llm_provider.job.limits import LIMITS
from airflow_llm_provider.options import check_keys
from airflow_llm_provider.storage import join, normalise

_OF_THE_SUITE = {"engine", "benchmarks", *Places.model_fields}
#: A preview, or a skipped or paused job, would leave a benchmark without scores.
_JOB = Job.model_fields.keys() - _OF_THE_SUITE - {"preview", "if_empty", *LIMITS}
_EVAL = Eval.model_fields.keys() - _OF_THE_SUITE - {"results", "results_conn_id", "csv"}
_PLAIN = {"name", *_JOB, *_EVAL}
#: A task of the harness makes its own prompts, so of a job's arguments it takes only those that change no answer.
_HARNESS_JOB = (_JOB & Job.marked(Mark.NEUTRAL)) - {"source_conn_id"}
_HARNESS = {"name", *HarnessOptions.model_fields, *GateOptions.model_fields, *_HARNESS_JOB}
_NAME = re.compile(r"[^\W_][\w.+@-]{0,199}")
#: A job reads the harness's requests, and carries these columns over to say which request each row answers.
REQUEST_COLUMNS = ("subtask", "request", "truncated")


class Planned(TypedDict):
    """This is one benchmark that is ready to run. A tag of the harness is one entry, and gives several."""

    name: str
    #: Its place in ``benchmarks``.
    entry: int
    #: For a task of the harness, the modes of its requests, and a hash of the documents that they ask about.
    modes: list[str]
    documents: str | None


@dataclass(frozen=True)
class Entry:
    """This is one item of ``benchmarks``, with the suite's own arguments filled in."""

    name: str
    arguments: Mapping[str, Any]
    harness: HarnessOptions | None


@dataclass(frozen=True)
class Suite:
    engine: Engine
    place: Places
    gate: GateOptions
    entries: Sequence[Entry]
    #: The job of each benchmark that has a source of its own, by name.
    plain_jobs: Mapping[str, Job]
    #: The jobs of the harness's tasks, by name and mode, are kept once they are made, since validating one is slow.
    _harness_jobs: dict[tuple[str, str], Job] = field(default_factory=dict, compare=False, repr=False)

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Check the arguments. One that a benchmark takes may stand on the suite, for all benchmarks that take it."""
        check_keys(values, (_OF_THE_SUITE | _PLAIN | _HARNESS) - {"name", "task"}, "suite")
        given = _given(values)
        if not isinstance(listed := given.get("benchmarks"), list | tuple) or not listed:
            raise InvalidJob("A suite needs benchmarks: a list of the harness's tasks, or of mappings with a source.")
        shared = {name: value for name, value in given.items() if name not in _OF_THE_SUITE}
        entries = []
        for number, item in enumerate(listed, 1):
            with naming(f"{number} of {len(listed)}"):
                entries.append(_entry({"task": item} if isinstance(item, str) else item, shared))
        _check_all_used(shared, entries)
        place = Places.parse(_only(given, Places.model_fields))
        gate = GateOptions.parse(_only(given, GateOptions.model_fields))
        engine = parse_engine(given.get("engine"))
        check_names([entry.name for entry in entries if not entry.harness])
        suite = cls(engine, place, gate, entries, _plain_jobs(engine, place, shared, entries, listed))
        for entry in entries:
            with naming(entry.name):
                suite.eval(entry, entry.name)
        return suite

    @property
    def destination(self) -> str:
        return normalise(self.place.destination)

    def conn_ids(self) -> list[str]:
        tasks = [self._harness_job(entry, "any", "completion") for entry in self.entries if entry.harness]
        return sorted({conn_id for job in (*self.plain_jobs.values(), *tasks) for conn_id in job.conn_ids()})

    def requests_url(self, name: str, mode: str) -> str:
        return join(self.destination, f"{name}/_requests/{mode}.parquet")

    def jobs(self, plan: Sequence[Planned]) -> list[Job]:
        """Return the benchmarks' jobs. A task of the harness has one for each mode of its requests."""
        jobs = []
        for planned in plan:
            name, entry = planned["name"], self.entries[planned["entry"]]
            for mode in planned["modes"]:
                if (name, mode) not in self._harness_jobs:
                    self._harness_jobs[name, mode] = self._harness_job(entry, name, mode)
            jobs += [self._harness_jobs[name, mode] for mode in planned["modes"]] or [self.plain_jobs[name]]
        return jobs

    def eval(self, entry: Entry, name: str) -> Eval:
        """Make a benchmark's eval. A task of the harness gets its real scorers only once it is scored."""
        own = {"scorer": "exact", "id_column": "id", "expected": "target"} if entry.harness else {}
        folders = {"destination": join(self.destination, name), "results": _answers_url(self.place, name)}
        return Eval.parse(_only(entry.arguments, _EVAL) | own | dict(self.place) | folders)

    def _harness_job(self, entry: Entry, name: str, mode: str) -> Job:
        conn_id = self.place.destination_conn_id
        own = {
            "engine": self.engine,
            "mode": mode,
            "source": self.requests_url(name, mode),
            "destination": join(_answers_url(self.place, name), mode),
            "source_conn_id": conn_id,
            "destination_conn_id": conn_id,
            "keep_columns": REQUEST_COLUMNS,
            **({"sampling_column": "sampling"} if mode == "completion" else {"choices_column": "choices"}),
        }
        with naming(entry.name):
            return Job.parse(_only(entry.arguments, _JOB) | own)


@contextmanager
def naming(benchmark: str) -> Iterator[None]:
    """Say in a refusal which benchmark it is about."""
    try:
        yield
    except InvalidJob as error:
        error.args = (f"Benchmark {benchmark}: {error}",)
        raise


def check_names(names: Sequence[str]) -> None:
    """Each name is a folder's too, on a disk that may ignore letter case."""
    seen = set()
    for name in names:
        if not _NAME.fullmatch(name):
            raise InvalidJob(f"{name!r} can't name a benchmark's folder. Give it a `name` of letters, digits, _ and -.")
        if name.casefold() in seen:
            raise InvalidJob(f"Two benchmarks are called {name!r}. Give each a `name` of its own.")
        seen.add(name.casefold())


def _entry(item: Any, shared: Mapping[str, Any]) -> Entry:
    is_task = isinstance(item, Mapping) and "task" in item
    known = _HARNESS if is_task else _PLAIN
    check_keys(item, known | {"task"}, "harness's task" if is_task else "benchmark")
    own = _given(item)
    arguments = _only(shared, known) | own
    if is_task:
        if adapter := _mapping(shared, "sampling").get("adapter"):
            arguments["sampling"] = {"adapter": adapter}
        options = HarnessOptions.parse(_only(arguments, HarnessOptions.model_fields))
        return Entry(str(own.get("name", options.task)), arguments, options)
    if "name" not in own:
        raise InvalidJob("It needs a `task` of the harness, or a `name` with a source and a scorer.")
    return Entry(str(own["name"]), arguments, None)


def _plain_jobs(
    engine: Engine, place: Places, shared: Mapping[str, Any], entries: Sequence[Entry], items: Sequence[Any]
) -> dict[str, Job]:
    own = {
        entry.name: _only(_given(item), _JOB) | {"destination": _answers_url(place, entry.name)}
        for entry, item in zip(entries, items, strict=True)
        if not entry.harness
    }
    arguments = {**_only(shared, _JOB), "engine": engine, "destination_conn_id": place.destination_conn_id}
    jobs = parse_jobs(arguments | {"jobs": list(own.values())}, [f"Benchmark {name}" for name in own]) if own else []
    for name, job in zip(own, jobs, strict=True):
        if job.preview:
            raise InvalidJob(f"Benchmark {name}: Its source is a preview. A suite scores only whole results.")
    return dict(zip(own, jobs, strict=True))


def _answers_url(place: Places, name: str) -> str:
    return join(normalise(place.destination), f"{name}/_answers")


def _check_all_used(shared: Mapping[str, Any], entries: Sequence[Entry]) -> None:
    # That Connection may come from a Dag's default_args.
    taken = {"source_conn_id"}.union(*(_HARNESS if entry.harness else _PLAIN for entry in entries))
    if _mapping(shared, "sampling").keys() <= {"adapter"}:
        taken.add("sampling")
    if unused := sorted(shared.keys() - taken):
        kind = "the harness's tasks" if unused[0] in _HARNESS else "benchmarks with a source"
        hint = " A task of the harness takes gen_kwargs." if unused[0] == "sampling" else ""
        raise InvalidJob(f"{unused[0]} is for {kind}, and this suite has none. Leave it out.{hint}")


def _given(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _only(values: Mapping[str, Any], names: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name in names}


def _mapping(values: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    if not isinstance(found := values.get(name, {}), Mapping):
        raise InvalidJob(f"{name} must be a mapping of names to values, not a {type(found).__name__}.")
    return found
