"""One suite for every family and link."""

from itertools import combinations_with_replacement

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from support import central_difference

import nestla
from nestla.calculus.jet import Jet
from nestla.families import FAMILIES
from nestla.families.base import Observations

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


@pytest.fixture(params=[(kind, link) for kind in FAMILIES for link in kind.links], ids=lambda p: f"{p[0].key}-{p[1]}")
def case(request):
    """A family, some rows, the values of its parameters, and SciPy's distribution at those."""
    kind, link = request.param
    has_trials, distribution = kind is nestla.Binomial, DISTRIBUTIONS[kind.key]
    rows = Observations(distribution.ppf([0.95, 0.2, 0.6, 0.99]), TRIALS if has_trials else 1.0, WEIGHTS)
    return (
        kind(*["n"] * has_trials, link=link),
        rows,
        [ETA[link](MEANS)] + [DISPERSION] * len(kind.dispersions),
        distribution,
    )


def test_density_and_mean_match_scipy(case):
    family, rows, parameters, distribution = case
    expected = (distribution.logpmf if hasattr(distribution.dist, "pmf") else distribution.logpdf)(rows.y)
    assert_allclose(family.log_density(rows, *parameters) + family.log_constant(rows), expected, rtol=1e-10)
    assert_allclose(family.response_mean(parameters[0]) * rows.trials, distribution.mean())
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
    family, rows, (eta, *dispersions), _ = case
    assert (family.deviance(rows, eta, *dispersions) >= 0).all()
    perfect = rows._replace(y=MEANS * rows.trials)
    assert_allclose(family.deviance(perfect, eta, *dispersions), 0, atol=1e-10)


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
