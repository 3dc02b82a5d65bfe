"""Sums over risk sets, and concordance, against their definitions."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from nestla.numerics.design.concordance import harrell
from nestla.numerics.design.risk_sets import RiskSets


def cohort(seed):
    """A few rows with many ties, late entries and gaps in which no row is at risk."""
    rng = np.random.default_rng(seed)
    count = rng.integers(1, 25)
    entry = rng.integers(8, size=count) * rng.integers(2, size=count) * 1.0
    events = rng.integers(2, size=count) * rng.uniform(0.5, 2, count)
    events[0] = 1
    return rng, rng.integers(3, size=count), entry, entry + rng.integers(1, 4, count), events


@given(st.integers(0, 10_000))
def test_the_products_are_those_of_efrons_matrix(seed):
    rng, strata, entry, exit, events = cohort(seed)
    copies, steps, shares = rng.integers(1, 3, exit.size), [], []
    for stratum, time in sorted({(s, t) for s, t, event in zip(strata, exit, events, strict=True) if event}):
        at_risk = (strata == stratum) & (entry < time) & (time <= exit)
        tied = at_risk & (exit == time) & (events > 0)
        size = copies[tied].sum()
        steps += [at_risk - tied * step / size for step in range(size)]
        shares += [events[tied].sum() / size] * size
    matrix, sets = np.array(steps), RiskSets.of(strata, entry, exit, events, copies)
    weights, scales = rng.uniform(size=exit.size), rng.normal(size=len(matrix))
    by_row, by_step = rng.normal(size=(exit.size, 3)), rng.normal(size=(len(matrix), 2))
    matrix = scales[:, None] * matrix * weights
    assert_allclose(sets.events, shares)
    assert_allclose(sets.sums(weights, by_row, scales), matrix @ by_row, atol=1e-12)
    assert_allclose(sets.accumulated(weights, scales, by_step), matrix.T @ by_step, atol=1e-12)


@given(st.integers(0, 10_000))
def test_concordance_counts_every_comparable_pair(seed):
    rng, strata, entry, exit, events = cohort(seed)
    risks, weights, failed = rng.integers(4, size=exit.size) * 1.0, rng.integers(1, 4, exit.size) * 1.0, events > 0
    outlived = (exit > exit[:, None]) | ((exit == exit[:, None]) & ~failed)
    pairs = (
        failed[:, None] * (strata == strata[:, None]) * (entry < exit[:, None]) * outlived * np.outer(weights, weights)
    )
    expected = (pairs * (1 + np.sign(risks[:, None] - risks))).sum() / (2 * pairs.sum()) if pairs.any() else np.nan
    assert_allclose(harrell(risks, strata, entry, exit, exit, failed, weights), expected)
