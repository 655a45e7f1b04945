"""These functions give intervals and paired tests for a mean. They know nothing of models or files."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray
from scipy import special

K = TypeVar("K")
Floats = NDArray[np.float64]
Indices = NDArray[np.intp]

POWER = 0.8
#: Up to this many differing clusters, every way to flip their signs is counted.
_ENUMERATED = 20


@dataclass(frozen=True)
class Sample:
    """A sample has one value for each question. Questions in one cluster may go right or wrong together."""

    values: Floats
    weights: Floats
    clusters: Indices

    @cached_property
    def totals(self) -> tuple[Floats, Floats]:
        """Return the weighted sum and the weight of each cluster."""
        index = np.unique(self.clusters, return_inverse=True)[1]
        sums, weights = (np.bincount(index, each) for each in (self.values * self.weights, self.weights))
        return sums.astype(np.float64), weights.astype(np.float64)

    @property
    def units(self) -> int:
        """Count the independent observations."""
        return len(self.totals[0])

    @property
    def mean(self) -> float:
        return float(np.average(self.values, weights=self.weights))

    def is_count_of(self, *outcomes: int) -> bool:
        """Say whether these are independent trials with only these outcomes, which have better methods than t."""
        return bool(
            self.units == len(self.values) and np.isin(self.values, outcomes).all() and not np.ptp(self.weights)
        )

    @cached_property
    def error(self) -> float:
        """Return the standard error by the cluster jackknife, which holds even if a few clusters hold most rows."""
        sums, weights = self.totals
        without = (sums.sum() - sums) / (weights.sum() - weights)
        return math.sqrt((self.units - 1) / self.units * float(np.sum((without - self.mean) ** 2)))

    @cached_property
    def freedom(self) -> float:
        """Return Bell and McCaffrey's degrees of freedom: the clusters less one, or fewer if their sizes differ."""
        share = self.totals[1] / self.weights.sum()
        leverage = share**2 / (1 - share)
        return float(1 / (np.sum(share**2) + leverage.sum() ** 2 - np.sum(leverage**2)))

    def quantile(self, level: float) -> float:
        return float(special.stdtrit(self.freedom, level))


@dataclass(frozen=True)
class Interval:
    """This is a mean with its bounds. A single observation may give no bounds."""

    score: float
    low: float | None
    high: float | None


def interval(sample: Sample, confidence: float) -> Interval:
    """Return Wilson's interval for a share, and the t interval for anything else."""
    mean, level = sample.mean, (1 + confidence) / 2
    if sample.is_count_of(0, 1):
        return _wilson(mean, sample.units, float(special.ndtri(level)))
    if sample.units < 2:
        return Interval(mean, None, None)
    if sample.values.min() < 0 or sample.values.max() > 1:
        return _t_interval(sample, level)
    # As Korn and Graubard do, find the number of independent trials that would have given this standard error.
    trials = mean * (1 - mean) / sample.error**2 if sample.error > 1e-12 else sample.units
    if np.isin(sample.values, (0, 1)).all():
        trials = min(trials, len(sample.values))
    return _wilson(mean, trials, sample.quantile(level))


def paired_interval(differences: Sample, confidence: float) -> Interval:
    """Return Bonett and Price's interval for right-or-wrong rows, and the t interval for anything else."""
    mean, level = differences.mean, (1 + confidence) / 2
    if not differences.is_count_of(-1, 0, 1):
        return _t_interval(differences, level) if differences.units > 1 else Interval(mean, None, None)
    rows = differences.units + 2
    better, worse = ((count + 1) / rows for count in flips(differences))
    centre = better - worse
    margin = float(special.ndtri(level)) * math.sqrt((better + worse - centre**2) / rows)
    return Interval(mean, max(min(centre - margin, mean), -1.0), min(max(centre + margin, mean), 1.0))


def flips(differences: Sample) -> tuple[int, int]:
    """Count the values that rose, and those that fell."""
    return int(np.sum(differences.values > 0)), int(np.sum(differences.values < 0))


def paired_test(differences: Sample) -> tuple[str, float]:
    """Return the test's name, and the two-sided chance of so large a difference between interchangeable runs."""
    if differences.is_count_of(-1, 0, 1):
        return "exact McNemar", _sign_test(*flips(differences))
    name = "paired t" if differences.units == len(differences.values) else "clustered paired t"
    if differences.units < 2:
        return name, 1.0
    t = abs(differences.mean) / differences.error if differences.error else math.inf
    # The t test alone would call three rows that fell by the same amount a certainty.
    return name, max(2 * float(special.stdtr(differences.freedom, -t)), _sign_flips(differences.totals[0]))


def detectable_drop(differences: Sample, alpha: float, *, bounded: bool) -> float | None:
    """Return the true drop that the test would catch four times in five, or None if no drop could be significant.

    :param bounded: Whether scores lie between 0 and 1, so that a drop is rows going wrong, which adds noise of its own.
    """
    if _sign_test(0, differences.units) > alpha:
        return None
    rows = len(differences.values)
    if differences.is_count_of(-1, 0, 1):
        # Flips that cancel are the noise. The rest is the real change.
        noise = 2 * min(flips(differences)) / rows**2
        reach = float(special.ndtri(1 - alpha / 2) + special.ndtri(POWER))
    else:
        noise = differences.error**2
        reach = differences.quantile(1 - alpha / 2) + differences.quantile(POWER)
    if not bounded:
        return reach * math.sqrt(noise)
    # Solve drop = reach * sqrt(noise + drop / rows), and add one row, since the test counts whole rows.
    half = reach**2 / rows / 2
    return min(half + math.sqrt(half**2 + reach**2 * noise) + 1 / rows, 1.0)


def holm(p_values: Mapping[K, float]) -> dict[K, float]:
    """Apply Holm's adjustment. Compared with alpha, the results keep the chance of any false alarm within alpha."""
    adjusted, highest = {}, 0.0
    for rank, name in enumerate(sorted(p_values, key=p_values.__getitem__)):
        adjusted[name] = highest = max(highest, min(1.0, p_values[name] * (len(p_values) - rank)))
    return adjusted


def _wilson(share: float, trials: float, quantile: float) -> Interval:
    pull = quantile**2 / trials
    centre = (share + pull / 2) / (1 + pull)
    margin = math.sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull)
    return Interval(share, max(min(centre - margin, share), 0.0), min(max(centre + margin, share), 1.0))


def _t_interval(sample: Sample, level: float) -> Interval:
    margin = sample.quantile(level) * sample.error
    return Interval(sample.mean, sample.mean - margin, sample.mean + margin)


def _sign_test(rose: int, fell: int) -> float:
    return min(1.0, 2 * float(special.bdtr(min(rose, fell), rose + fell, 0.5)))


def _sign_flips(sums: Floats) -> float:
    """Run the exact randomisation test where it can be counted. Elsewhere return 0, as the t test is close to it."""
    moved = sums[np.abs(sums) > 1e-12]
    if len(moved) == 0 or np.allclose(np.abs(moved), abs(moved[0]), atol=0):
        return _sign_test(int(np.sum(moved > 0)), int(np.sum(moved < 0)))
    if len(moved) > _ENUMERATED:
        return 0.0
    totals = moved[:1]
    for each in moved[1:]:
        totals = np.concatenate([totals + each, totals - each])
    return float(np.mean(np.abs(totals) >= abs(moved.sum()) * (1 - 1e-9)))
