"""The probabilities of ranges in every family, and the censored and truncated families that are built on them."""

from itertools import combinations_with_replacement

import numpy as np
import pytest
from distributions import WITH_LIKELIHOOD, distribution, exact, example, named
from numpy.testing import assert_allclose
from scipy import integrate, stats
from support import central_difference

import nestla
from nestla.families.base import Observations
from nestla.families.tails import tails_at
from nestla.families.truncated import Truncated
from nestla.numerics.calculus.jet import Jet, value_of

ORDERED = [(kind, link) for kind, link in WITH_LIKELIHOOD if kind.is_ordered and link == kind.links[0]]


@pytest.fixture(autouse=True)
def _quiet():
    with np.errstate(all="ignore"):
        yield


def variables(parameters, moved=None, step=0.0, order=3):
    return [Jet.variable(value + step * (j == moved), j, order) for j, value in enumerate(parameters)]


@pytest.mark.parametrize("pair", ORDERED, ids=named)
def test_the_tails_are_exact_and_so_are_their_derivatives(pair):
    (family, rows, parameters), (y, _, below, _) = example(*pair), exact(pair[0].key, pair[1])
    found = tails_at(family, rows, y, *variables(parameters))
    assert_allclose(np.exp(list(map(value_of, found))), [below, 1 - below], rtol=1e-7, atol=1e-14)
    if not isinstance(found.log_cdf, Jet):  # every Bernoulli row here is at the top
        return
    steps = {
        (j, step): tails_at(family, rows, y, *variables(parameters, j, step, 2))
        for j in range(len(parameters))
        for step in (-1e-3, -5e-4, 5e-4, 1e-3)
    }
    for key in (key for order in (1, 2, 3) for key in combinations_with_replacement(range(len(parameters)), order)):
        for side, tail in enumerate(found):

            def lower(step, key=key, side=side):
                moved = steps[key[-1], step][side]
                return moved[key[:-1]] if key[1:] else moved.value

            expected = np.nan_to_num(central_difference(lower, 5e-4))
            assert_allclose(tail[key], expected, rtol=1e-4, atol=1e-4, err_msg=str(key))


@pytest.mark.parametrize(
    ("family", "parameters", "law"),
    [
        *((nestla.Gamma(), (np.log(3e7), a), stats.gamma(a, scale=3e7 / a)) for a in (0.1, 1.0, 500.0)),
        *((nestla.StudentT(), (1e3, 1e-2, df), stats.t(df, 1e3, 1e-2)) for df in (1.0, 4.0, 1e6)),
        *((nestla.Beta(), (0.0, phi), stats.beta(phi / 2, phi / 2)) for phi in (4.0, 1e4)),
        (nestla.InverseGaussian(), (0.0, 20.0), stats.invgauss(20, scale=1 / 20)),
        *((nestla.Poisson(), (np.log(mean),), stats.poisson(mean)) for mean in (0.01, 20.0, 1e5)),
        (nestla.NegativeBinomial(), (np.log(50), 0.3), stats.nbinom(0.3, 0.3 / 50.3)),
    ],
)
def test_far_tails_keep_their_digits(family, parameters, law):
    y = np.concatenate([law.ppf([1e-12, 1e-3, 0.3, 0.5]), law.isf([0.4, 0.11, 1e-3, 1e-9])])
    for given in (parameters, variables(parameters)):
        found = tails_at(family, Observations(y), y, *given)
        assert_allclose(list(map(value_of, found)), [np.log(law.cdf(y)), np.log(law.sf(y))], atol=1e-6)


@pytest.mark.parametrize(
    ("kind", "low", "high"),
    [
        (nestla.Gaussian, 9.0, None), (nestla.Gaussian, -1.0, 2.0), (nestla.StudentT, None, 0.0),
        (nestla.Gamma, 0.05, 0.6), (nestla.Beta, 0.2, 0.9), (nestla.GEV, 1.0, 8.0), (nestla.Poisson, 0.0, None),
        (nestla.Poisson, 6.0, None), (nestla.NegativeBinomial, 0.5, 3.5), (nestla.Binomial, None, 25.0),
    ],
)  # fmt: skip
def test_a_truncated_family_has_the_conditional_density_mean_and_draws(kind, low, high, rng):
    (base, rows, parameters), law = example(kind, kind.links[0]), distribution(kind.key, kind.links[0], 1)
    family, rows = Truncated(base, low, high, link=base.link), rows._replace(weight=1.0)
    parameters += [rows.trials] * len(base.inputs)
    ends = (-np.inf if low is None else low), (np.inf if high is None else high)
    total = law.sf(ends[0]) - law.sf(ends[1])
    rows = rows._replace(y=law.isf(law.sf(ends[0]) - 0.6 * total))
    if base.support.is_discrete:
        counts = np.arange(60)[:, None]
        density, mean = law.pmf(rows.y), (counts * law.pmf(counts) * (ends[0] < counts) * (counts <= ends[1])).sum(0)
    else:
        limits = np.clip(ends, *base.support.limits)
        density, mean = law.pdf(rows.y), integrate.quad_vec(lambda y: y * law.pdf(y) / total, *limits)[0] * total
    below = (law.sf(ends[0]) - law.sf(rows.y)) / total
    assert_allclose(np.exp(family.log_density(rows, *parameters) + family.log_constant(rows)), density / total, 1e-6)
    assert_allclose(family.cdf(rows, *parameters), below, 1e-6)
    assert_allclose(family.expectation(*parameters) * rows.trials, mean / total, 1e-5)
    draws = family.draw(rng, rows, np.tile(parameters[0], (500, 1)), *parameters[1:])
    assert ((ends[0] < draws) & (draws <= ends[1])).all()
    assert_allclose((draws <= rows.y).mean(axis=0), below, atol=0.09)


def test_a_tail_that_runs_for_millions_of_counts_is_summed_in_strides():
    mean, size = 0.01, 3e-7
    found = tails_at(nestla.NegativeBinomial(), Observations(np.zeros(1)), np.full(1, 2.0), np.log([mean]), size)
    assert_allclose(found.log_sf, stats.nbinom.logsf(2, size, size / (size + mean)), atol=1e-6)
