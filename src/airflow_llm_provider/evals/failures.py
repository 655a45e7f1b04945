"""Failed rows are left out of a comparison. That is fair unless the failures had something to do with the answers.

If the long answers time out, and those are the right ones, what is left looks like a worse model. The other run shows
whether that may be so, since it has scores for the questions that failed.
"""

import numpy as np

from airflow_llm_provider.evals.pairing import Pairing
from airflow_llm_provider.evals.scores import Scores
from airflow_llm_provider.evals.statistics import Floats

#: Failures that fall at random lean this far to one side, in standard errors, on one night in ten.
_LEANING = 1.28


def left_out(now: Scores, then: Scores, pairing: Pairing) -> tuple[Scores, Scores]:
    """Return both runs' scores without the samples that failed in either."""
    return now.without(pairing.our_unmatched), then.without(pairing.their_unmatched)


def at_their_worst(
    now: Scores, then: Scores, pairing: Pairing, direction: float, *, outage: bool
) -> tuple[Scores, Scores] | None:
    """Give the failed rows the scores that speak most against a change in this direction, up (1) or down (-1).

    That is done for a run whose failures fell on just the questions whose absence would fake such a change. If neither
    run's did, the result is None.

    :param outage: Whether so many of this run's rows failed that they are in doubt wherever they fell.
    """
    ours, theirs = pairing.ours, pairing.theirs
    doubt_now = outage or direction * _leaning(now.failed_shares[ours], then.by_question[0][theirs]) < -_LEANING
    doubt_then = direction * _leaning(then.failed_shares[theirs], now.by_question[0][ours]) > _LEANING
    if not (doubt_now or doubt_then):
        return None
    known = np.concatenate([now.rows, then.rows, [0, 1] if now.is_share else []])
    for_now, for_then = (np.nanmin(known), np.nanmax(known))[:: int(direction)]
    now = now.with_failed_as(for_now) if doubt_now else now
    then = then.with_failed_as(for_then) if doubt_then else then
    now = now if doubt_then else now.without(pairing.our_unmatched)
    return now, then if doubt_now else then.without(pairing.their_unmatched)


def _leaning(failed: Floats, scores: Floats) -> float:
    """Return, in standard errors, how much higher than the rest the questions with failures scored."""
    failed, scores = (each[~np.isnan(scores)] for each in (failed, scores))
    if not (len(scores) and np.ptp(failed) and np.ptp(scores) > 1e-12):
        return 0.0
    return float(np.corrcoef(failed, scores)[0, 1] * np.sqrt(len(scores)))
