"""One worker's share of a plan, and what earlier tries have left of it."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator

import pyarrow as pa

from airflow_llm_provider.errors import PlanReplaced
from airflow_llm_provider.pipeline.context import Context
from airflow_llm_provider.pipeline.planning.fingerprint import differences, fingerprint
from airflow_llm_provider.pipeline.prompts.render import Renderer
from airflow_llm_provider.pipeline.reading import Rendered, read_tables, render_part
from airflow_llm_provider.pipeline.results.columns import Columns
from airflow_llm_provider.pipeline.results.counts import Counts, total
from airflow_llm_provider.pipeline.results.destination import SUCCESS, Footer, accepted, is_final
from airflow_llm_provider.pipeline.results.journal import Page, read_segments
from airflow_llm_provider.pipeline.results.plan import Part, Plan
from airflow_llm_provider.pipeline.sizes import answer_bytes
from airflow_llm_provider.pipeline.working.open_part import OpenPart
from airflow_llm_provider.threads import in_parallel

# Small shards are read ahead, or the store's latency would set the pace. Large ones would only hold buffers.
_SHARDS_AHEAD, _SMALL_SHARD = 4, 8 << 20


class Share:
    """Worker ``index`` of ``workers`` owns every Nth part. All of this blocks, so it runs off the event loop."""

    def __init__(self, context: Context, plan: Plan, index: int, workers: int) -> None:
        job, destination = context.job, context.destination
        self._context, self._plan = context, plan
        self.renderer = Renderer(job, plan.schema)
        self.columns = Columns(job, self.renderer, plan.schema)
        self._answer_bytes = answer_bytes(job)
        planned = {**plan.fingerprint, **plan.prompt}
        own = {**fingerprint(job, plan.weights, self.columns.carried), **context.prompt.value}
        if change := next(differences(planned, own), None):
            raise PlanReplaced(f"The job has changed since it was planned: {change}. Run the plan task again.")

        mine = dict(itertools.islice(plan.parts.items(), index, None, workers))
        files = destination.files()
        looked_after = {name for name in files if name in mine or (index == 0 and name not in plan.parts)}
        footers = destination.footers({name: files[name] for name in looked_after})
        self._right = accepted(plan, footers)
        self._stale = [name for name in footers if name not in self._right]
        final = {name: footer for name, footer in self._right.items() if is_final(plan, name, footer)}
        self.pending = [part for name, part in mine.items() if name not in final]
        self.finished = total(footer.counts for footer in final.values())
        self.rows = sum(part.stop - part.start for part in mine.values()) * job.samples

        self._pages: dict[str, list[Page]] = defaultdict(list)
        #: The journal's segments, each with the parts that need it.
        self.segments: dict[str, set[str]] = {}
        for segment, pages in read_segments(destination, files):
            useful = {name: page for name, page in pages.items() if plan.accepts(name, page.seal) and name not in final}
            self.segments[segment] = set(useful)
            for name in useful.keys() & mine.keys():
                self._pages[name].append(useful[name])

    def open_parts(self) -> Iterator[tuple[OpenPart, Rendered]]:
        by_shard = (list(parts) for _, parts in itertools.groupby(self.pending, lambda part: part.shard.number))
        for part, table in itertools.chain.from_iterable(in_parallel(self._tables, by_shard, _SHARDS_AHEAD)):
            read = render_part(self._plan, self.renderer, part, table)
            yield OpenPart(self._plan, read, self._earlier(part.name), self._answer_bytes), read

    def clear(self) -> None:
        """Remove the parts that this plan replaces, and a ``_SUCCESS`` that the run before it wrote at the last."""
        self._context.destination.delete([SUCCESS])
        self._context.destination.delete(self._stale)

    def write(self, opened: OpenPart) -> None:
        part, samples = opened.part, self._context.job.samples
        answers = [answer for answer in opened.answers if answer]
        counts = Counts()
        for row, answer in enumerate(answers):
            counts.count(answer, part.shard.name, part.start + row // samples)
        table = self.columns.table(part, opened.table, answers)
        self._context.destination.write_part(part.name, table, Footer(seal=opened.seal, counts=counts))

    def _tables(self, parts: list[Part]) -> Iterator[tuple[Part, pa.Table]]:
        """Of one shard, whose reading has begun if it is small."""
        tables = read_tables(self._context.source, self._plan, parts)
        return itertools.chain([next(tables)], tables) if parts[0].shard.size <= _SMALL_SHARD else tables

    def _earlier(self, name: str) -> list[Page]:
        pages = self._pages.pop(name, [])
        if name in self._right and (saved := self._context.destination.read_part(name)) and (footer := saved[1]):
            pages.insert(0, Page(footer.seal, dict(enumerate(self.columns.answers(saved[0])))))
        return pages
