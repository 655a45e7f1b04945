"""Says what a run would do with a planned job's rows, and writes nothing."""

import dataclasses
from collections.abc import Iterable, Iterator

from airflow_llm_provider.checkpoint.cache import AnswerCache
from airflow_llm_provider.checkpoint.classifier import Classified
from airflow_llm_provider.checkpoint.inventory import Inventory
from airflow_llm_provider.checkpoint.plan import Part
from airflow_llm_provider.planning.carry_over import carry_over
from airflow_llm_provider.planning.planned import PlannedJob


def foresee(planned: PlannedJob, parts: Iterable[Part], cache: AnswerCache | None) -> Iterator[tuple[Part, Classified]]:
    """Classify the rows of these pending parts, a slice at a time."""
    inventory = Inventory(planned.destination, empty=bool(planned.job.preview))
    for name, entry in carry_over(dataclasses.replace(planned, writes=False), inventory):
        inventory.add(name, entry)
    classifier = planned.classifier(inventory, cache)
    for rendered in planned.render(parts, classifier.mode):
        earlier, start = classifier.earlier(rendered.part, rendered.digest), 0
        for rows, _ in rendered.rows.slices():
            yield rendered.part, classifier.classify(rendered.part, rows, start, earlier)
            start += len(rows)
