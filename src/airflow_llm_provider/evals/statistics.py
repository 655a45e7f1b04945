"""Intervals and paired tests for a mean. Nothing here knows of models or files."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy import special

Floats = NDArray[np.float64]

POWER = 0.8
#: Up to this many differing clusters, every way to flip their signs is counted.
_ENUMERATED = 20


@dataclass(frozen=True)
class Sample:
    """One value for each question. Questions in one cluster may go right or wrong together."""

    values: Floats
    weights: Floats
    clusters: NDArray[np.intp]

    @cached_property
    def totals(self) -> tuple[Floats, Floats]:
        """The weighted sum and the weight of each cluster."""
        index = np.unique(self.clusters, return_inverse=True)[1]
        sums, weights = (np.bincount(index, each) for each in (self.values * self.weights, self.weights))
        return sums.astype(np.float64), weights.astype(np.float64)

    @property
    def units(self) -> int:
        """How many independent observations there are."""
        return len(self.totals[0])

    @property
    def mean(self) -> float:
        return float(np.average(self.values, weights=self.weights))

    def is_count_of(self, *outcomes: int) -> bool:
        """Whether this is independent trials with only these outcomes, for which there are better methods than t."""
        return bool(
            self.units == len(self.values) and np.isin(self.values, outcomes).all() and not np.ptp(self.weights)
        )

    @cached_property
    def error(self) -> float:
        """The standard error by the cluster jackknife, which stays honest when a few clusters hold most rows."""
        sums, weights = self.totals
        without = (sums.sum() - sums) / (weights.sum() - weights)
        return math.sqrt((self.units - 1) / self.units * float(np.sum((without - self.mean) ** 2)))

    @cached_property
    def freedom(self) -> float:
        """Bell and McCaffrey's degrees of freedom: one less than the clusters, and fewer as their sizes differ."""
        share = self.totals[1] / self.weights.sum()
        leverage = share**2 / (1 - share)
        return float(1 / (np.sum(share**2) + leverage.sum() ** 2 - np.sum(leverage**2)))

    def quantile(self, level: float) -> float:
        return float(special.stdtrit(self.freedom, level))


@dataclass(frozen=True)
class Estimate:
    """A mean, and bounds that are None where a single observation can give none."""

    value: float
    low: float | None
    high: float | None


@dataclass(frozen=True)
class Test:
    name: str
    p_value: float


def interval(sample: Sample, confidence: float) -> Estimate:
    """Wilson's interval for a share, and the t interval for anything else."""
    mean, level = sample.mean, (1 + confidence) / 2
    if sample.is_count_of(0, 1):
        return _wilson(mean, sample.units, float(special.ndtri(level)))
    if sample.units < 2:
        return Estimate(mean, None, None)
    if sample.values.min() < 0 or sample.values.max() > 1:
        return _t_interval(sample, level)
    # Korn and Graubard: the number of independent trials that would have given this standard error.
    trials = mean * (1 - mean) / sample.error**2 if sample.error > 1e-12 else sample.units
    if np.isin(sample.values, (0, 1)).all():
        trials = min(trials, len(sample.values))
    return _wilson(mean, trials, sample.quantile(level))


def paired_interval(differences: Sample, confidence: float) -> Estimate:
    """Bonett and Price's interval for right-or-wrong rows, and the t interval for anything else."""
    mean, level = differences.mean, (1 + confidence) / 2
    if not differences.is_count_of(-1, 0, 1):
        return _t_interval(differences, level) if differences.units > 1 else Estimate(mean, None, None)
    rows = differences.units + 2
    better, worse = ((count + 1) / rows for count in flips(differences))
    centre = better - worse
    margin = float(special.ndtri(level)) * math.sqrt((better + worse - centre**2) / rows)
    return Estimate(mean, max(min(centre - margin, mean), -1.0), min(max(centre + margin, mean), 1.0))


def flips(differences: Sample) -> tuple[int, int]:
    """How many rose, and how many fell."""
    return int(np.sum(differences.values > 0)), int(np.sum(differences.values < 0))


def paired_test(differences: Sample) -> Test:
    """The two-sided chance of a difference this large, were the two runs interchangeable."""
    if differences.is_count_of(-1, 0, 1):
        return Test("exact McNemar", _sign_test(*flips(differences)))
    name = "paired t" if differences.units == len(differences.values) else "clustered paired t"
    if differences.units < 2:
        return Test(name, 1.0)
    t = abs(differences.mean) / differences.error if differences.error else math.inf
    # The t test alone would call three rows that fell by the same amount a certainty.
    return Test(name, max(2 * float(special.stdtr(differences.freedom, -t)), _sign_flips(differences.totals[0])))


def detectable_drop(differences: Sample, alpha: float, *, bounded: bool) -> float | None:
    """The true drop that the test would catch four times in five. None if no drop could be significant.

    :param bounded: Whether scores lie between 0 and 1, so that a drop is rows going wrong, which adds noise of its own.
    """
    if _sign_test(0, differences.units) > alpha:
        return None
    rows = len(differences.values)
    if differences.is_count_of(-1, 0, 1):
        # Flips that cancel are the noise. The rest is tonight's real change.
        noise = 2 * min(flips(differences)) / rows**2
        reach = float(special.ndtri(1 - alpha / 2) + special.ndtri(POWER))
    else:
        noise = differences.error**2
        reach = differences.quantile(1 - alpha / 2) + differences.quantile(POWER)
    if not bounded:
        return reach * math.sqrt(noise)
    # The root of drop = reach * sqrt(noise + drop / rows), and one row more, since the test counts whole rows.
    half = reach**2 / rows / 2
    return min(half + math.sqrt(half**2 + reach**2 * noise) + 1 / rows, 1.0)


def holm(p_values: Sequence[float]) -> list[float]:
    """Holm's adjustment: held against alpha, these keep the chance of any false alarm within alpha."""
    adjusted, highest = [1.0] * len(p_values), 0.0
    for rank, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        adjusted[index] = highest = max(highest, min(1.0, p_values[index] * (len(p_values) - rank)))
    return adjusted


def _wilson(share: float, trials: float, quantile: float) -> Estimate:
    pull = quantile**2 / trials
    centre = (share + pull / 2) / (1 + pull)
    margin = math.sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull)
    return Estimate(share, max(min(centre - margin, share), 0.0), min(max(centre + margin, share), 1.0))


def _t_interval(sample: Sample, level: float) -> Estimate:
    margin = sample.quantile(level) * sample.error
    return Estimate(sample.mean, sample.mean - margin, sample.mean + margin)


def _sign_test(rose: int, fell: int) -> float:
    return min(1.0, 2 * float(special.bdtr(min(rose, fell), rose + fell, 0.5)))


def _sign_flips(sums: Floats) -> float:
    """The exact randomisation test where it can be counted. Elsewhere 0, as the t test is then close to it."""
    moved = sums[np.abs(sums) > 1e-12]
    if len(moved) == 0 or np.allclose(np.abs(moved), abs(moved[0]), atol=0):
        return _sign_test(int(np.sum(moved > 0)), int(np.sum(moved < 0)))
    if len(moved) > _ENUMERATED:
        return 0.0
    totals = moved[:1]
    for each in moved[1:]:
        totals = np.concatenate([totals + each, totals - each])
    return float(np.mean(np.abs(totals) >= abs(moved.sum()) * (1 - 1e-9)))
