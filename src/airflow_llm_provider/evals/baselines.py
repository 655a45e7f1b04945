"""A ``Baseline`` is an earlier eval, read, scored again and paired with this one's questions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from airflow_llm_provider.errors import InvalidJob
from airflow_llm_provider.evals.answers import Answers, ColumnRoles
from airflow_llm_provider.evals.cells import Cells
from airflow_llm_provider.evals.history import SCORES, SavedEval
from airflow_llm_provider.evals.pairing import Pairing, hashes, pair
from airflow_llm_provider.evals.scorers import code_hash
from airflow_llm_provider.evals.scorers.custom import ColumnScorer, FunctionScorer
from airflow_llm_provider.evals.scores import Scores
from airflow_llm_provider.evals.spec import Eval
from airflow_llm_provider.sources.columns import folded
from airflow_llm_provider.sources.files import FileSource
from airflow_llm_provider.sources.tables import read_table
from airflow_llm_provider.storage import Storage, join

_ROWS_CHECKED = 20


@dataclass(frozen=True)
class Baseline:
    saved: SavedEval
    #: This lacks a scorer with which the baseline can't be scored.
    scores: Mapping[str, Scores] = field(default_factory=dict)
    pairing: Pairing | None = None
    notes: Sequence[str] = ()
    #: If the benchmark is no longer the same one, this says how it changed, and there are no scores.
    changed: str | None = None

    def description(self) -> dict[str, Any]:
        return self.saved.description() | {"failed": self.pairing and self.pairing.their_failed}


def read_baseline(
    storage: Storage,
    saved: SavedEval,
    spec: Eval,
    current: Answers,
    current_scores: Mapping[str, Scores],
    inputs: Sequence[str],
) -> Baseline:
    source, roles = FileSource(storage, [join(saved.url, SCORES)]), ColumnRoles(**saved.summary["columns"])
    stored = [name for shard in source.shards() for name in source.describe(shard).schema.names]
    # The questions may be half of the table, and are needed only to see whether they have changed.
    only_compared = [name for name in _only_compared(inputs, spec, roles) if name in stored]
    hashed = {name: hashes(Cells(read_table(source, [name])[name])) for name in only_compared}
    pa.default_memory_pool().release_unused()
    unread = {*hashed, *_only_compared([x for x in stored if x.startswith("eval_") and x not in inputs], spec, roles)}
    table = read_table(source, [name for name in stored if name not in unread] if unread else None)
    answers = Answers(table, roles, f"the baseline {saved.url}")
    id_column = spec.id_column if roles.id is None or answers.find(spec.id_column) else roles.id
    answers = replace(answers, roles=replace(roles, id=id_column, expected=roles.expected or spec.expected))
    notes, pairing = list[str](), pair(current, answers, inputs, hashed)
    scores = _score(answers, saved, spec, notes, lambda kept: _still_hold(kept, current_scores, pairing))
    return Baseline(saved, scores, pairing, notes)


def _only_compared(inputs: Sequence[str], spec: Eval, roles: ColumnRoles) -> list[str]:
    """Return those of the input columns that no scorer reads. A function may read any."""
    if any(isinstance(scorer, FunctionScorer) for scorer in spec.scorer):
        return []
    named = [*astuple(roles), spec.id_column, spec.expected]
    for scorer in spec.scorer:
        named += [*scorer.input_columns(), scorer.column if isinstance(scorer, ColumnScorer) else None]
    read = {folded(part) for name in named if name for part in (name, name.partition(".")[0])}
    return [name for name in inputs if folded(name) not in read and not name.startswith(("llm_", "score_", "weight_"))]


def _score(
    answers: Answers, saved: SavedEval, spec: Eval, notes: list[str], still_hold: Callable[[Scores], bool]
) -> dict[str, Scores]:
    """Score the baseline again if a scorer or its code has changed, so that this never looks like a changed model."""
    scores, same_columns = {}, answers.roles.expected == saved.summary["columns"]["expected"]
    for scorer in spec.scorer:
        name = scorer.label
        stored = saved.summary["scores"].get(name, {})
        before = stored.get("scorer", {})
        is_current = same_columns and (before, stored.get("code")) == (scorer.definition(), code_hash())
        try:
            known = answers.column(f"score_{name}") if is_current or scorer.can_reuse(before) else None
            found = Scores.of(scorer, answers, known)
            is_stale = known is not None and isinstance(scorer, FunctionScorer) and not still_hold(found)
            scores[name] = Scores.of(scorer, answers) if is_stale else found
        except InvalidJob as error:
            notes.append(f"{name} is not compared, since the baseline can't be scored with it. {error}")
        else:
            if is_stale or (known is None and before != scorer.definition()):
                notes.append(f"{name} is new or has changed, so the baseline was scored again with it.")
    return scores


def _still_hold(kept: Scores, current: Mapping[str, Scores], pairing: Pairing) -> bool:
    """Call a function again on some of the baseline's rows, since something that it uses may have been edited.

    An edit that could move the verdict shows in the rows whose scores differ from tonight's.
    """
    changes = current[kept.scorer.label].changes(kept, pairing.ours, pairing.theirs)
    rows = np.flatnonzero(np.isin(kept.answers.questions.of_rows, pairing.theirs[np.abs(changes) > 0]))
    rows = rows[~np.isnan(kept.rows[rows])]
    if not len(rows):
        return True
    rows = rows[:: -(-len(rows) // _ROWS_CHECKED)]
    again = np.array(kept.scorer.score(kept.answers.only(rows.tolist())), dtype=np.float64)
    return bool(np.allclose(again, kept.rows[rows], rtol=1e-9, atol=0))
