"""What the tests over many made-up nights share."""

import os
from datetime import UTC, datetime

import numpy as np
from scipy import stats

from airflow_llm_provider.evals.history import SavedEval

NIGHTS = int(os.environ.get("NIGHTS", "100"))
ROWS, ALPHA = 1319, 0.01
LAST_NIGHT = SavedEval("unused", datetime(2026, 3, 1, tzinfo=UTC), {"model": None, "scores": {}})


def measured(name, outcomes):
    print(f"\n{name}: {np.mean(outcomes):.2%} of {len(outcomes):,}")
    return int(np.sum(outcomes)), len(outcomes)


def assert_at_most(rate, name, outcomes):
    assert stats.binomtest(*measured(name, outcomes), rate, alternative="greater").pvalue > 0.01


def assert_at_least(rate, name, outcomes):
    assert stats.binomtest(*measured(name, outcomes), rate, alternative="less").pvalue > 0.01


def chances(random, flip_rate, rows=ROWS):
    """Each question's chance of a right answer, around 55%, such that this share flips between two nights."""
    spread = flip_rate / (2 * 0.55 * 0.45 - flip_rate)
    return stats.beta.ppf((random.permutation(rows) + 0.5) / rows, 0.55 * spread, 0.45 * spread)


def lowered(chance, drop):
    return chance * (1 - drop / chance.mean())
