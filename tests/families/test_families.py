"""One suite for every family and link."""

from itertools import combinations_with_replacement

import numpy as np
import pytest
from distributions import EVERY_LINK, MEANS, WITH_LIKELIHOOD, com_poisson, exact, example, named, poisson_gamma
from numpy.testing import assert_allclose
from scipy import stats
from support import central_difference

import nestla
from nestla.families.base import Observations
from nestla.numerics.calculus.jet import Jet


@pytest.fixture(params=WITH_LIKELIHOOD, ids=named)
def case(request):
    """A family, some rows, the values of its parameters, and the exact answers at those."""
    (family, rows, parameters), (y, *answers) = example(*request.param), exact(request.param[0].key, request.param[1])
    return family, rows._replace(y=y), parameters, answers


def test_draws_have_the_mean_and_the_distribution(case, rng):
    family, rows, (eta, *auxiliaries), (_, below, mean) = case
    draws = family.draw(rng, rows, np.tile(eta, (40_000, 1)), *auxiliaries)
    if family.key != "lognormal":  # whose mean is given for a weight of 1
        assert (np.abs(draws.mean(axis=0) - mean) < 4.5 * stats.sem(draws)).all()
    assert_allclose((draws <= rows.y).mean(axis=0), below, atol=4.5 * 0.5 / np.sqrt(len(draws)))


@pytest.mark.parametrize("pair", [each for each in WITH_LIKELIHOOD if each[0].is_orthogonal], ids=named)
def test_an_orthogonal_family_has_no_information_between_its_mean_and_the_rest(pair, rng):
    family, _, (eta, *auxiliaries) = example(*pair)
    rows = Observations(family.draw(rng, Observations(eta := np.full(20_000, eta[-1])), eta, *auxiliaries))
    density = family.log_density(rows, *(Jet.variable(value, j, 2) for j, value in enumerate([eta, *auxiliaries])))
    for mixed in (density[0, j + 1] for j in range(len(auxiliaries))):
        assert abs(mixed.mean()) < 4.5 * stats.sem(mixed)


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
    if family.scores is None:
        assert_allclose(family.expectation(*parameters) * rows.trials, mean)
    else:
        assert_allclose(family.scores @ family.response_mean(list(family.predictands(*parameters).values())), mean)
    assert family.support.holds(rows).all()


@pytest.mark.parametrize("pair", EVERY_LINK, ids=named)
def test_derivatives_match_finite_differences(pair):
    family, rows, parameters = example(*pair)
    rows = rows._replace(y=exact(family.key, pair[1])[0] if family.has_likelihood else np.array([0.3, 0, 1, 0.9]))

    def derivative(key, moved=None, step=0.0):
        jets = [Jet.variable(value + step * (j == moved), j, 3) for j, value in enumerate(parameters)]
        density = family.log_density(rows, *jets)
        return density[key] if key else density.value

    for key in (key for order in (1, 2, 3) for key in combinations_with_replacement(range(len(parameters)), order)):
        expected = central_difference(lambda step, key=key: derivative(key[:-1], key[-1], step), 2e-4)
        assert_allclose(derivative(key), expected, rtol=1e-7, atol=1e-8, err_msg=str(key))


def test_deviance_is_not_negative_and_vanishes_at_a_perfect_fit(case):
    family, rows, (eta, *auxiliaries), (density, *_) = case
    if "deviance" not in family.residual_kinds:  # it has no saturated model
        assert_allclose(family.deviance(rows, eta, *auxiliaries), -2 * density)
        return
    assert (family.deviance(rows, eta, *auxiliaries) >= 0).all()
    perfect = rows._replace(y=MEANS * rows.trials)
    if family.scores is None:  # no η makes a middle category certain
        assert_allclose(family.deviance(perfect, eta, *auxiliaries), 0, atol=1e-10)


@pytest.mark.parametrize("phi", [0.002, 0.2, 1, 8, 500])
@pytest.mark.parametrize("mean", [1e-9, 0.3, 1, 7.5, 3000])
def test_com_poisson_has_its_mean_at_any_dispersion(mean, phi):
    shares, family = com_poisson(mean, phi, 20_000 if mean > 100 else 2000), nestla.COMPoisson()
    y = np.searchsorted(shares.cumsum(), [0.01, 0.5, 0.999])
    rows, eta = Observations(y * 1.0), np.full(3, np.log(mean))
    assert_allclose(np.exp(family.log_density(rows, eta, phi)), shares[y], rtol=1e-7)
    assert_allclose(family.cdf(rows, eta, phi), shares.cumsum()[y], rtol=1e-7)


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
