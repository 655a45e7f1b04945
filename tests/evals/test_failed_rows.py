"""A verdict is about the model. The figures in the manual are from:

NIGHTS=1000 pytest -s tests/evals/test_failed_rows.py -k noisy
"""

import os

import numpy as np
import pyarrow as pa
import pytest

from airflow_llm_provider.evals import Eval
from airflow_llm_provider.evals.answers import Answers, ColumnRoles
from airflow_llm_provider.evals.baselines import Baseline
from airflow_llm_provider.evals.judging import Scored, judge
from airflow_llm_provider.evals.pairing import pair
from airflow_llm_provider.evals.scores import Scores
from tests.support.simulation import ALPHA, LAST_NIGHT, NIGHTS, assert_at_least, assert_at_most, chances, lowered

NOISY_NIGHTS = int(os.environ.get("NIGHTS", "30"))


def verdict(before, after, failed_before, failed_after, aggregate="mean", order=slice(None), **options):
    """Judge two nights. Each argument has a row for each question and a column for each sample."""
    scorer = {"kind": "exact", "aggregate": aggregate}
    spec = Eval.parse({"results": "unused", "destination": "unused", "scorer": scorer, **options})

    def night(right, failed, order):
        (ids, samples), right, failed = np.indices(right.shape), right.ravel()[order], failed.ravel()[order]
        columns = {"id": ids.ravel()[order], "sample": samples.ravel()[order]}
        columns["llm_response"] = pa.array(np.where(right, "yes", "no"), mask=failed)
        columns["llm_error"] = pa.array(np.full(len(failed), "timeout"), mask=~failed)
        answers = Answers(pa.table(columns), ColumnRoles("id", "llm_response", sample="sample"), "")
        return answers, {"exact": Scores.of(spec.scorer[0], answers, right & ~failed)}

    (then, then_scores), (now, scores) = night(before, failed_before, slice(None)), night(after, failed_after, order)
    return judge([Scored(spec, now, scores, Baseline(LAST_NIGHT, then_scores, pair(now, then, [])))])[0].summary


def some(random, among, share):
    return among & (random.random(among.shape) < share)


def any_pattern(random, right):
    """Rows fail at random, or only the right ones, the wrong ones, one sample, or a stretch of the questions."""
    questions, samples = np.indices(right.shape)
    patterns = [questions < 0, questions >= 0, right, ~right, samples == 0, questions < random.integers(len(right))]
    return some(random, patterns[random.integers(len(patterns))], random.choice([0.02, 0.1, 0.4, 1]))


@pytest.mark.parametrize(("samples", "aggregate"), [(1, "mean"), (4, "mean"), (4, "pass@2"), (5, "majority")])
def test_with_the_same_answers_no_pattern_of_failures_moves_the_score(samples, aggregate):
    random, verdicts = np.random.default_rng(samples), set()
    for _ in range(NIGHTS // 2):
        right = random.random((60, samples)) < random.beta(1, 1, (60, 1))
        failures = (any_pattern(random, right) for _ in "ab")
        summary = verdict(right, right, *failures, aggregate, random.permutation(right.size))
        verdicts.add(summary["verdict"])
        assert summary["scores"]["exact"].get("comparison", {}).get("difference", 0) == 0
        assert "rose" not in summary["message"]
        assert summary["verdict"] == "passed" or "fail" in summary["message"] or "no gated" in summary["message"]
    assert verdicts == {"passed", "inconclusive"}


def test_twelve_right_samples_that_time_out_are_left_out_on_both_sides():
    right, none = np.arange(400).reshape(100, 4) % 2 == 0, np.zeros((100, 4), bool)
    summary = verdict(right, right, none, right & (np.arange(400).reshape(100, 4) < 24))
    assert summary["message"].startswith("Passed: exact stayed at 47.0% (0 rows worse, 0 better)")
    assert summary["message"].endswith("Failed rows are left out on both sides: 12 in this run.")
    assert summary["scores"]["exact"]["score"] == pytest.approx(0.47)


def test_the_baselines_failures_are_no_gain_and_are_named():
    right, none = np.arange(200)[:, None] % 5 > 0, np.zeros((200, 1), bool)
    summary = verdict(right, right, np.arange(200)[:, None] < 40, none)
    assert summary["message"].startswith("Passed: exact stayed at 80.0%")
    assert (summary["message"].endswith(": 40 in the baseline."), summary["baseline"]["failed"]) == (True, 40)


def noisy_nights(seed, drop, failing, rows=400):
    """Yield the summaries of nights on which a tenth of the rows flip by chance."""
    random = np.random.default_rng(seed)
    chance = chances(random, 0.1, rows)[:, None]
    for _ in range(NOISY_NIGHTS):
        before, after = (random.random((rows, 1)) < each for each in (chance, lowered(chance, drop)))
        yield verdict(before, after, *failing(random, before, after))


def at_random(random, *nights):
    return [some(random, np.ones_like(each), 0.02) for each in nights]


FAILING = {
    "at random": at_random,
    "tonight's right answers": lambda random, before, after: (before & False, some(random, after, 0.08)),
    "most of those": lambda random, before, after: (before & False, some(random, after, 0.7)),
    "tonight's wrong answers": lambda random, before, after: (before & False, some(random, ~after, 0.7)),
    "the baseline's wrong answers": lambda random, before, after: (some(random, ~before, 0.7), after & False),
    "the baseline's right answers": lambda random, before, after: (some(random, before, 0.7), after & False),
}


@pytest.mark.parametrize("failing", FAILING)
def test_a_noisy_model_that_is_unchanged_is_not_blamed_or_praised_for_failures(failing):
    summaries = list(noisy_nights(1, 0, FAILING[failing]))
    assert_at_most(ALPHA, f"regressed, {failing} failing", [each["verdict"] == "regressed" for each in summaries])
    risen = ["rose" in each["message"] and "may be noise" not in each["message"] for each in summaries]
    assert_at_most(ALPHA, f"rose, {failing} failing", risen)
    if failing == "at random":
        assert_at_most(ALPHA, "not passed", [each["verdict"] != "passed" for each in summaries])


def test_a_noisy_model_that_is_worse_is_caught_beside_failures():
    verdicts = [each["verdict"] for each in noisy_nights(2, 0.05, at_random, rows=1319)]
    assert_at_least(0.97, "a 5-point drop fails the gate", [each != "passed" for each in verdicts])
    assert_at_least(0.96, "a 5-point drop is called a regression", [each == "regressed" for each in verdicts])


def test_a_minimum_is_missed_only_if_the_failed_rows_could_not_have_met_it():
    right, failed = np.arange(100)[:, None] < 80, np.arange(100)[:, None] < 4
    found = [verdict(right, right, failed, failed, min_score=least)["verdict"] for least in (0.75, 0.78, 0.8, 0.81)]
    assert found == ["passed", "inconclusive", "inconclusive", "below_minimum"]
