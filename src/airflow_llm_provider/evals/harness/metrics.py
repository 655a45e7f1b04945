"""The harness gives each document a value for each metric. Where their mean is the score, the gate can test it."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, ClassVar

import numpy as np
from lm_eval.api import metrics

from airflow_llm_provider.evals.answers import Answers
from airflow_llm_provider.evals.harness.tasks import HarnessTask, harness_errors
from airflow_llm_provider.evals.scorers import Scorer

#: A metric's name, and the name of the filter through which the answers went.
Key = tuple[str, str]
#: A document's subtask, and its value for each metric. It has none if the engine failed to answer it.
Values = tuple[Any, Mapping[Key, Any] | None]

_MEANS = (metrics.mean, metrics.nanmean, np.mean)
_PERPLEXITIES = (metrics.perplexity, metrics.weighted_perplexity)


class HarnessScorer(Scorer):
    """The table holds the scores and their weights already, and so does a baseline's."""

    higher_is_better: bool
    is_perplexity: bool

    needs_response: ClassVar[bool] = False

    @property
    def sign(self) -> int:
        return 1 if self.higher_is_better else -1

    @property
    def exponential(self) -> bool:  # type: ignore[override]
        return self.is_perplexity

    def score(self, answers: Answers) -> list[float | None]:
        return list(answers.column(f"score_{self.label}"))

    def weights(self, answers: Answers) -> list[float]:
        return list(answers.column(f"weight_{self.label}"))


class Metrics:
    """These are a benchmark's metrics: scorers with their columns, and totals that have no score for each row."""

    def __init__(self, task: HarnessTask, documents: Sequence[Values]) -> None:
        self._task, self._documents = task, documents
        self.scorers: list[Scorer] = []
        self.columns: dict[str, list[float | None]] = {}
        self.totals: dict[str, float | None] = {}
        owners = {key: subtask for subtask, values in documents for key in values or ()}
        several = len({filter_name for _, filter_name in owners}) > 1
        for key, subtask in owners.items():
            self._add(",".join(key) if several else key[0], key, subtask)

    def _add(self, name: str, key: Key, owner: Any) -> None:
        aggregation = owner.aggregation().get(key[0], metrics.mean)
        given = [values.get(key) if values else None for _, values in self._documents]
        rows = [(None, 1.0) if value is None else _weighted(value, aggregation) for value in given]
        weighted = [row for row in rows if row]
        if len(weighted) < len(rows):
            self.totals[name] = self._total(key)
            return
        direction, in_group = owner.higher_is_better().get(key[0]), self._in_group(key)
        scorer = HarnessScorer(
            kind="harness",
            name=name,
            higher_is_better=direction is not False,
            is_perplexity=aggregation in _PERPLEXITIES,
            gate=direction is not None and bool(in_group or not self._task.group),
        )
        sizes = Counter(subtask.task_name for subtask, _ in self._documents)
        by_subtask = in_group and not in_group.weight_by_size
        self.scorers.append(scorer)
        self.columns[f"score_{name}"] = [value for value, _ in weighted]
        self.columns[f"weight_{name}"] = [
            weight / sizes[subtask.task_name] if by_subtask else weight
            for (subtask, _), (_, weight) in zip(self._documents, weighted, strict=True)
        ]

    def _in_group(self, key: Key) -> Any:
        """Return the group's own entry for a metric, if it has one."""
        entries = self._task.group.aggregate_metric_list if self._task.group else ()
        return next((x for x in entries if x.metric == key[0] and key[1] in (x.filter_list or [key[1]])), None)

    def _total(self, key: Key) -> float | None:
        items: dict[Any, list[Any]] = {}
        for subtask, values in self._documents:
            if values and key in values:
                items.setdefault(subtask, []).append(values[key])
        with harness_errors(f"work out {key[0]} for {self._task.name}"):
            totals = [subtask.aggregation().get(key[0], metrics.mean)(each) for subtask, each in items.items()]
        if not all(isinstance(each, Real) and math.isfinite(each) for each in totals):
            return None
        by_size = getattr(self._in_group(key), "weight_by_size", True)
        return float(np.average(totals, weights=list(map(len, items.values())) if by_size else None))


def _weighted(value: Any, aggregation: Any) -> tuple[float | None, float] | None:
    """Return a score and a weight, such that the weighted mean gives the metric, or None if no mean does."""
    if aggregation in (metrics.weighted_perplexity, metrics.bits_per_byte):
        loglikelihood, units = value
        base = math.log(2) if aggregation is metrics.bits_per_byte else 1
        return (-loglikelihood / units / base, float(units)) if units else (None, 1.0)
    if not isinstance(value, Real | np.bool_):
        return None
    if aggregation is metrics.perplexity:
        return -float(value), 1.0
    return (float(value) if math.isfinite(value) else None, 1.0) if aggregation in _MEANS else None
