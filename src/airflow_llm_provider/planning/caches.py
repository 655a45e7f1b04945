"""Opens the answer caches that a task's jobs name."""

from airflow_llm_provider.checkpoint.cache import AnswerCache
from airflow_llm_provider.checkpoint.plan import model_digest
from airflow_llm_provider.job import Job
from airflow_llm_provider.planning.identity import ModelIdentity
from airflow_llm_provider.planning.migration import former_cache
from airflow_llm_provider.storage import Storage


class Caches:
    """The jobs share them, so that each cache's keys are read once. All of this blocks."""

    def __init__(self, model: ModelIdentity, *, writable: bool) -> None:
        self.model, self._writable = model, writable
        self._opened: dict[tuple[str, str | None, int], AnswerCache] = {}

    def open(self, job: Job) -> AnswerCache | None:
        """Return the job's cache, with all that has been added to it so far."""
        if not job.answer_cache:
            return None
        url, conn_id, days = which = (job.answer_cache, job.destination_conn_id, job.answer_cache_days)
        if which not in self._opened:
            storage = Storage(self.model.deployment.logins.get(conn_id or ""))
            former = former_cache(storage, url, self.model, claim=self._writable)
            name, keyed_by = former or (self.model.name_in_cache(), model_digest(self.model.entries))
            self._opened[which] = AnswerCache(storage, url, name, days, keyed_by=keyed_by)
            self._opened[which].writable = self._writable
        cache = self._opened[which]
        cache.save()
        cache.refresh()
        return cache

    def tidy(self) -> None:
        for cache in self._opened.values():
            cache.tidy()
