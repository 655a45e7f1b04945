"""What the gate and the intervals do over many made-up nights. The manual's figures are from:

NIGHTS=10000 pytest -s tests/evals/test_simulation.py
"""

import numpy as np
import pyarrow as pa
import pytest

from airflow_llm_provider.evals import Eval
from airflow_llm_provider.evals.answers import Answers, ColumnRoles
from airflow_llm_provider.evals.baselines import Baseline
from airflow_llm_provider.evals.judging import Scored, judge
from airflow_llm_provider.evals.pairing import pair
from airflow_llm_provider.evals.scores import Scores
from tests.support.simulation import ALPHA, LAST_NIGHT, NIGHTS, ROWS, assert_at_least, assert_at_most, chances, lowered


class Nights:
    """Puts made-up scores through the real gate."""

    def __init__(self, sources, *, samples=1, scorers=1, clustered=False, alpha=ALPHA):
        ids = np.repeat(np.arange(len(sources)), samples)
        self.answers = Answers(pa.table({"id": ids, "source": np.repeat(sources, samples)}), ColumnRoles(id="id"), "")
        self.pairing = pair(self.answers, self.answers, [])
        self.spec = Eval.parse(
            {
                "results": "unused",
                "destination": "unused",
                "scorer": [{"kind": "exact", "name": f"score{number}"} for number in range(scorers)],
                "cluster_by": "source" if clustered else None,
                "alpha": alpha,
            }
        )

    def scored(self, draw):
        return {each.label: Scores.of(each, self.answers, draw()) for each in self.spec.scorer}

    def night(self, baseline, tonight):
        return judge([self.table(baseline, tonight)])[0]

    def table(self, baseline, tonight):
        return Scored(self.spec, self.answers, tonight, Baseline(LAST_NIGHT, baseline, self.pairing))


@pytest.mark.parametrize("scorers", [1, 5])
def test_an_unchanged_model_fails_no_more_nights_of_a_history_than_alpha(scorers):
    random, nights = np.random.default_rng(1), Nights(range(ROWS), scorers=scorers)
    chance, alarms = chances(random, 0.2), []
    baseline = nights.scored(lambda: random.random(ROWS) < chance)
    for _ in range(NIGHTS):
        tonight = nights.scored(lambda: random.random(ROWS) < chance)
        alarms.append(nights.night(baseline, tonight).summary["verdict"] != "passed")
        baseline = baseline if alarms[-1] else tonight
    assert_at_most(ALPHA, f"false alarms, {scorers} gated", alarms)


def test_many_gated_scores_share_one_false_alarm_rate():
    # At this alpha, scores gated one by one would fail four nights in ten, which a short run can see.
    random, nights = np.random.default_rng(2), Nights(range(200), scorers=5, alpha=0.2)
    runs = ([nights.scored(lambda: random.random(200)) for _ in "ab"] for _ in range(NIGHTS))
    assert_at_most(0.2, "false alarms at 0.2", [nights.night(*run).summary["verdict"] != "passed" for run in runs])


@pytest.mark.parametrize(("flip_rate", "power"), [(0.05, 0.99), (0.1, 0.97), (0.25, 0.77)])
def test_a_five_point_drop_on_1319_rows_is_caught(flip_rate, power):
    random, nights = np.random.default_rng(3), Nights(range(ROWS))
    before = chances(random, flip_rate)
    after, caught, covered = lowered(before, 0.05), [], []
    for _ in range(NIGHTS):
        night = nights.night(*(nights.scored(lambda each=each: random.random(ROWS) < each) for each in (before, after)))
        caught.append(night.summary["verdict"] == "regressed")
        covered.append(night.result.metrics[0].comparison.low <= -0.05 <= night.result.metrics[0].comparison.high)
    assert_at_least(power, f"5-point drops caught, {flip_rate:.0%} of rows flipping", caught)
    assert_at_least(1 - ALPHA, "the drop within its interval", covered)


@pytest.mark.parametrize("flip_rate", [0.002, 0.2])
def test_the_drop_that_the_gate_says_it_can_detect_is_caught_about_four_times_in_five(flip_rate):
    random, nights = np.random.default_rng(4), Nights(range(ROWS))
    chance = chances(random, flip_rate)

    def night(drop):
        draws = (lambda each=each: random.random(ROWS) < each for each in (chance, lowered(chance, drop)))
        return nights.night(*map(nights.scored, draws))

    drop = np.mean([night(0).result.metrics[0].comparison.detectable_drop for _ in range(20)])
    caught = [night(drop).summary["verdict"] == "regressed" for _ in range(NIGHTS)]
    assert_at_least(0.78, f"the stated drop of {drop:.1%} caught", caught)
    assert np.mean(caught) < 0.92


def independent(random, sources):
    return random.random(len(sources)) < 0.55


def nearly_all_right(random, sources):
    return random.random(len(sources)) < 0.97


def partial_credit(random, sources):
    return random.beta(0.8, 0.2, len(sources))


def by_source(random, sources):
    return random.random(len(sources)) < random.beta(2.2, 1.8, max(sources) + 1)[sources]


def four_samples(random, sources):
    return random.random(4 * len(sources)) < np.repeat(random.beta(0.55, 0.45, len(sources)), 4)


UNEVEN = np.repeat(np.arange(30), np.round(np.geomspace(2, 80, 30)).astype(int))


@pytest.mark.parametrize(
    ("draw", "truth", "sources", "options"),
    [
        (independent, 0.55, np.arange(ROWS), {}),
        (nearly_all_right, 0.97, np.arange(100), {}),
        (partial_credit, 0.8, np.arange(100), {}),
        (by_source, 0.55, UNEVEN, {"clustered": True}),
        (four_samples, 0.55, np.arange(100), {"samples": 4}),
    ],
)
def test_intervals_cover_the_truth_and_the_gate_stays_quiet(draw, truth, sources, options):
    random, nights = np.random.default_rng(5), Nights(sources, **options)
    covered, alarms = [], []
    for _ in range(NIGHTS):
        night = nights.night(*(nights.scored(lambda: draw(random, sources)) for _ in "ab"))
        covered.append(night.result.metrics[0].estimate.low <= truth <= night.result.metrics[0].estimate.high)
        alarms.append(night.summary["verdict"] != "passed")
    assert_at_least(0.94, f"coverage, {draw.__name__}", covered)
    assert_at_most(ALPHA, f"false alarms, {draw.__name__}", alarms)


def test_rows_that_share_a_source_mislead_without_cluster_by():
    random, nights = np.random.default_rng(5), Nights(UNEVEN)
    runs = ([nights.scored(lambda: by_source(random, UNEVEN)) for _ in "ab"] for _ in range(NIGHTS))
    alarms = [nights.night(*run).summary["verdict"] != "passed" for run in runs]
    assert_at_least(0.1, "false alarms, by_source with no cluster_by", alarms)


@pytest.mark.parametrize(("drop", "flip_rate", "rate"), [(0, 0.1, ALPHA), (0.05, 0.05, 0.97), (0.05, 0.1, 0.85)])
def test_a_suite_of_twenty_is_quiet_and_catches_a_five_point_drop_in_one(drop, flip_rate, rate):
    random, nights = np.random.default_rng(6), Nights(range(ROWS))
    before, failed = [chances(random, flip_rate) for _ in range(20)], []
    after = [lowered(before[0], drop), *before[1:]]

    def draw(chance):
        return nights.scored(lambda: random.random(ROWS) < chance)

    for _ in range(NIGHTS // 10):
        judged = judge([nights.table(draw(then), draw(now)) for then, now in zip(before, after, strict=True)])
        failed.append(judged[0].fails if drop else any(each.fails for each in judged))
    check = assert_at_least if drop else assert_at_most
    check(rate, f"a suite of 20 fails, with a drop of {drop} in one and {flip_rate:.0%} of rows flipping", failed)


def test_benchmarks_share_one_false_alarm_rate():
    # At this alpha, benchmarks gated one by one would fail two nights in three.
    random, nights = np.random.default_rng(7), Nights(range(50), alpha=0.2)

    def table():
        return nights.table(*(nights.scored(lambda: random.random(50)) for _ in "ab"))

    alarms = [any(each.fails for each in judge([table() for _ in range(10)])) for _ in range(NIGHTS // 4)]
    assert_at_most(0.2, "false alarms of 10 benchmarks at 0.2", alarms)
