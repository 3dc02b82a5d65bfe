"""One suite for every family and link."""

from itertools import combinations_with_replacement

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import logsumexp
from support import central_difference

import nestla
from nestla.families import FAMILIES
from nestla.families.base import Observations
from nestla.numerics.calculus.jet import Jet

MEANS, TRIALS, WEIGHTS, DISPERSION = (
    np.array([0.1, 0.4, 0.55, 0.8]),
    np.array([1.0, 5, 12, 40]),
    np.array([0.5, 1, 2, 3]),
    1.7,
)
ETA = {
    "identity": lambda m: m,
    "log": np.log,
    "logit": stats.logistic.ppf,
    "probit": stats.norm.ppf,
    "cloglog": stats.gumbel_l.ppf,
}
DISTRIBUTIONS = {
    "gaussian": stats.norm(MEANS, DISPERSION / np.sqrt(WEIGHTS)),
    "bernoulli": stats.bernoulli(MEANS),
    "binomial": stats.binom(TRIALS, MEANS),
    "poisson": stats.poisson(MEANS),
    "nbinomial": stats.nbinom(DISPERSION, DISPERSION / (DISPERSION + MEANS)),
    "gamma": stats.gamma(DISPERSION * WEIGHTS, scale=MEANS / (DISPERSION * WEIGHTS)),
    "beta": stats.beta(MEANS * DISPERSION, (1 - MEANS) * DISPERSION),
}
ZERO, POWER, DF, CUTS = 0.3, 1.4, 3.5, (-0.6, 0.2, 1.5)
DISTRIBUTIONS["student-t"] = stats.t(DF, MEANS, DISPERSION)
DISPERSIONS = {
    "bernoulli": [], "binomial": [], "poisson": [], "student-t": [DISPERSION, DF], "tweedie": [DISPERSION, POWER],
    "zero-inflated-poisson": [ZERO], "zero-inflated-nbinomial": [DISPERSION, ZERO], "ordinal": CUTS,
}  # fmt: skip


def poisson_gamma(y, mean, phi, power):
    """The Tweedie log density and distribution function, summed over the number of amounts."""
    rate, shape = mean ** (2 - power) / (phi * (2 - power)), (2 - power) / (power - 1)
    counts = np.arange(1, 400 + 3 * np.max(rate))[:, None]
    weights = stats.poisson.logpmf(counts, rate)
    total = stats.gamma(counts * shape, scale=phi * (power - 1) * mean ** (power - 1))
    density = np.where(y > 0, logsumexp(weights + total.logpdf(np.where(y > 0, y, 1)), axis=0), -rate)
    return density, np.exp(-rate) + (np.exp(weights) * total.cdf(y)).sum(axis=0)


def exact(key):
    """Some responses, with their log density, distribution function and mean."""
    if key == "tweedie":
        y = np.array([0.7, 0, 0.01, 4])
        return y, *poisson_gamma(y, MEANS, DISPERSION / WEIGHTS, POWER), MEANS
    if key == "ordinal":
        below = stats.logistic.cdf(np.array([-np.inf, *CUTS, np.inf])[:, None] - ETA["logit"](MEANS))
        shares = np.diff(below, axis=0)
        return np.arange(4.0), np.log(shares.diagonal()), below[1:].diagonal(), np.arange(4) @ shares
    distribution, zero = DISTRIBUTIONS[key.removeprefix("zero-inflated-")], ZERO * key.startswith("zero")
    y = distribution.ppf([0.95, 0.2, 0.6, 0.99])
    density = (distribution.pmf if hasattr(distribution.dist, "pmf") else distribution.pdf)(y) * (1 - zero)
    return (
        y,
        np.log(density + zero * (y == 0)),
        zero + (1 - zero) * distribution.cdf(y),
        (1 - zero) * distribution.mean(),
    )


@pytest.fixture(params=[(kind, link) for kind in FAMILIES for link in kind.links], ids=lambda p: f"{p[0].key}-{p[1]}")
def case(request):
    """A family, some rows, the values of its parameters, and the exact answers at those."""
    kind, link = request.param
    y, *answers = exact(kind.key)
    arguments = {"binomial": ["n"], "ordinal": [range(4)]}.get(kind.key, [])
    rows = Observations(y, TRIALS if kind is nestla.Binomial else 1.0, WEIGHTS)
    return kind(*arguments, link=link), rows, [ETA[link](MEANS), *DISPERSIONS.get(kind.key, [DISPERSION])], answers


def test_draws_have_the_mean_and_the_distribution(case, rng):
    family, rows, (eta, *auxiliaries), (_, below, mean) = case
    draws = family.draw(rng, rows, np.tile(eta, (100_000, 1)), *auxiliaries)
    assert (np.abs(draws.mean(axis=0) - mean) < 4.5 * stats.sem(draws)).all()
    assert_allclose((draws <= rows.y).mean(axis=0), below, atol=0.007)


@pytest.mark.parametrize("power", [1.02, 1.5, 1.95])
@pytest.mark.parametrize("phi", [2e-4, 0.02, 1, 1e5])
def test_tweedie_is_a_poisson_sum_of_gammas_at_any_dispersion(phi, power):
    rows, family = Observations(2 + np.array([-1, 0, 0.3, 1.5]) * min(2 * phi**0.5, 1.9)), nestla.Tweedie()
    density, below = poisson_gamma(rows.y, 2.0, phi, power)
    eta = np.full(4, np.log(2))

    def slope(key, moved=None, step=0.0):
        at = [Jet.variable(value + step * (j == moved), j, 3) for j, value in enumerate((np.log(phi), power))]
        found = family.log_density(rows, eta, np.exp(at[0]), at[1])
        return found[key] if key else found.value

    assert_allclose(slope(()) + family.log_constant(rows), density, rtol=1e-9, atol=1e-7)
    with np.errstate(all="ignore"):
        assert_allclose(family.cdf(rows, eta, phi, power), below, atol=1e-4)
    spacing = 4e-3 if phi < 1e-3 else 2e-4  # with thousands of amounts, rounding swamps a short difference
    for key in ((0,), (1,), (0, 1)):
        expected = central_difference(lambda step, key=key: slope(key[:-1], key[-1], step), spacing)
        assert_allclose(slope(key), expected, rtol=1e-5, atol=1e-4)


def test_density_distribution_and_mean_are_exact(case):
    family, rows, parameters, (density, below, mean) = case
    assert_allclose(family.log_density(rows, *parameters) + family.log_constant(rows), density, rtol=1e-10)
    assert_allclose(family.cdf(rows, *parameters), below, rtol=1e-7)
    assert_allclose(family.expectation(*parameters) * rows.trials, mean)
    assert family.support.holds(rows).all()


def test_derivatives_match_finite_differences(case):
    family, rows, parameters, _ = case

    def derivative(key, moved=None, step=0.0):
        jets = [Jet.variable(value + step * (j == moved), j, 3) for j, value in enumerate(parameters)]
        density = family.log_density(rows, *jets)
        return density[key] if key else density.value

    for key in (key for order in (1, 2, 3) for key in combinations_with_replacement(range(len(parameters)), order)):
        expected = central_difference(lambda step, key=key: derivative(key[:-1], key[-1], step), 2e-4)
        assert_allclose(derivative(key), expected, rtol=1e-7, atol=1e-8, err_msg=str(key))


def test_deviance_is_not_negative_and_vanishes_at_a_perfect_fit(case):
    family, rows, (eta, *auxiliaries), _ = case
    assert (family.deviance(rows, eta, *auxiliaries) >= 0).all()
    perfect = rows._replace(y=MEANS * rows.trials)
    if family.scores is None:  # no η makes a middle category certain
        assert_allclose(family.deviance(perfect, eta, *auxiliaries), 0, atol=1e-10)


def test_negative_binomial_reaches_the_poisson_without_losing_digits():
    rows, eta = Observations(np.array([0.0, 3, 40])), np.log([2.0, 2, 30])
    excess = nestla.NegativeBinomial().log_density(rows, eta, 1e9) - nestla.Poisson().log_density(rows, eta)
    assert_allclose(excess * 1e9, ((rows.y - np.exp(eta)) ** 2 - rows.y) / 2, rtol=1e-3)


@pytest.mark.parametrize("value", [0, -1.0, np.inf, np.nan, True, "1", None])
def test_a_dispersion_must_be_a_positive_number(value):
    with pytest.raises((TypeError, ValueError), match="phi"):
        nestla.Gamma(value)


@pytest.mark.parametrize(
    ("family", "bad", "advice"),
    [
        ("poisson", 2.5, "offset="),
        ("nbinomial", -1, "gaussian"),
        ("gamma", 0, "zero"),
        ("beta", 1, "binomial"),
        ("binomial", 2, "trials"),
    ],
)
def test_a_response_outside_the_support_names_its_column_and_row(family, bad, advice):
    good = 0.5 if family == "beta" else 1
    with pytest.raises(
        nestla.DataContractError, match=rf"'claims' has 1 other value \(first: {bad}.* in row 2\).*{advice}"
    ):
        nestla.fit({"claims": [good, None, bad, good]}, "claims ~ 1", family=family)


@pytest.mark.parametrize("eta", [6.0, 40.0, 300.0, 5000.0])
def test_a_zero_under_a_vast_mean_is_an_extra_one(eta):
    variables = Jet.variable(np.array([eta]), 0, 3), Jet.variable(0.2, 1, 3)
    with np.errstate(all="ignore"):
        density = nestla.ZeroInflatedPoisson().log_density(Observations(np.zeros(1)), *variables)
    found = np.hstack([density.value, density[1], density[1, 1], density[0], density[0, 0], density[0, 0, 0]])
    assert_allclose(found, [np.log(0.2), 5, -25, 0, 0, 0], atol=1e-12)
