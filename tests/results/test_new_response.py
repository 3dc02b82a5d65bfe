"""Limits for a new response and exceedance probabilities, against brute force and against simulation."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from support import RESPONSES, given_theta, simulated

import nestla
from nestla.families.base import Observations
from nestla.numerics.runtime.threads import running
from nestla.results.prediction.new_response import Marginal, NewResponses
from nestla.results.prediction.predictors import Predictors

NEW = pd.DataFrame({"x": [0.3, 0.9, 0.6], "z": [0.1, 0.5, 2.0], "h": [1, 2, 99]})
SDS = np.array([0, 0.003, 0.03, 0.1, 0.3, 1, 2.5])
Z = np.linspace(-7, 7, 20_001)[:, None]


def new_responses(family, main):
    fit = nestla.fit(simulated(family.key, rows=20).assign(y=lambda d: abs(d.y)), "y ~ 1", family=family)._fit
    predictors = Predictors(main.quantile(0.0)[None], {(0, 0): SDS**2})
    return NewResponses.of(fit.structure.response, fit.theta, Observations(SDS * np.nan), predictors)


@pytest.mark.parametrize(
    ("family", "centre"),
    [
        (nestla.Gaussian(0.02), 5), (nestla.Gaussian(0.5, link="log"), 1), (nestla.StudentT(0.05, 1.5), -3),
        (nestla.Poisson(), -1), (nestla.Poisson(), 2), (nestla.Poisson(), 9), (nestla.NegativeBinomial(0.3), 2),
        (nestla.NegativeBinomial(500), 7), (nestla.Gamma(0.2), 0), (nestla.Gamma(900), 0), (nestla.Beta(3), -1),
        (nestla.Beta(2000), 1), (nestla.Tweedie(3, 1.5), 0), (nestla.Tweedie(0.01, 1.7), 4),
        (nestla.ZeroInflatedPoisson(0.3), 6), (nestla.ZeroInflatedNegativeBinomial(2, 0.01), 3),
    ],
    ids=str,
)  # fmt: skip
def test_quantiles_and_tails_match_a_fine_grid_however_uncertain_the_predictor(family, centre):
    responses = new_responses(family, Marginal(np.full(SDS.size, float(centre)), SDS))
    auxiliaries = [family.setting(slot.name) for slot in family.auxiliaries]

    def exact(y):
        inside = family.cdf(Observations(y), centre + SDS * Z, *auxiliaries)
        return np.average(inside, axis=0, weights=stats.norm.pdf(Z[:, 0])) * (y >= family.support.limits[0])

    with running(1):
        for probability in (0.025, 0.975):
            y = responses.quantile(probability)
            reached = exact(y)
            if family.support.is_discrete:
                assert (reached > probability - 1e-4).all()
                assert (np.nan_to_num(exact(y - 1)) < probability + 1e-4).all()
            else:
                assert_allclose(
                    np.where((y == 0) & (reached > probability), probability, reached), probability, atol=1e-4
                )
            assert_allclose(responses.exceedance(y[4]), 1 - exact(np.full(SDS.size, y[4])), atol=1e-4)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *((family, {}) for family in RESPONSES),
        *((family, {"noise_formula": "z"}) for family in ("gaussian", "student-t", "tweedie")),
        ("zero-inflated-nbinomial", {"noise_formula": "z", "zero_formula": "z"}),
    ],
    ids=str,
)
def test_they_agree_with_simulated_responses(family, options):
    data = simulated(family).assign(x=lambda d: d.x + 100)
    model, new = given_theta(nestla.fit(data, "y ~ x + (1|h)", family=family, **options)), NEW.assign(x=NEW.x + 100)
    threshold = float(data.y.quantile(0.4))
    found = model.predict(new, interval=0.8, observation=True, exceed=threshold)
    draws, error = model.simulate(new, 200_000, seed=1), 0.004
    assert_allclose(found.p_exceed, (draws > threshold).mean(axis=0), atol=error)
    for limit, probability in ((found.y_lower.to_numpy(), 0.1), (found.y_upper.to_numpy(), 0.9)):
        assert ((draws < limit).mean(axis=0) < probability + error).all()
        assert ((draws <= limit).mean(axis=0) > probability - error).all()
    alone = model.predict(new[2:], interval=0.8, observation=True, exceed=threshold)
    assert_allclose(alone, found[2:], rtol=1e-9)


def test_gaussian_limits_add_the_two_variances_and_read_the_weights():
    model = given_theta(nestla.fit(simulated(), "y ~ x + (1|h)", weights="w"))
    found = model.predict(NEW.assign(w=[1, 4, 9]), interval=0.95, observation=True)
    sd = np.hypot(found.effective_se, model.hyperparameters["sigma"] / np.array([1, 2, 3]))
    assert_allclose(found.y_upper, found["mean"] + stats.norm.ppf(0.975) * sd, rtol=1e-4)
    assert list(model.predict(NEW, observation=True)) == ["eta", "mean", "y_lower", "y_upper"]


def test_binomial_limits_count_successes_and_missing_rows_stay_missing(rng):
    model = nestla.fit({"s": rng.binomial(50, 0.3, 400), "n": [50] * 400, "x": rng.random(400)}, "s ~ x", trials="n")
    found = model.predict({"x": [0.5, 0.5, None, 0.5], "n": [1, 20, 5, None]}, observation=True, exceed=20)
    assert_array_equal(found["y_upper"], [1, 10, np.nan, np.nan])
    assert_allclose(found["p_exceed"], [0, 0, np.nan, np.nan], atol=1e-12)
    assert not model.predict({"x": [], "n": []}, observation=True, exceed=1)["y_lower"].size
    with pytest.raises(nestla.DataContractError, match="'n'"):
        model.predict({"x": [0.5]}, observation=True)


@pytest.mark.parametrize("family", ["gaussian", "binomial", "tweedie", "zero-inflated-poisson"])
def test_the_mean_exceeds_its_upper_limit_as_often_as_the_level_says(family):
    model = nestla.fit(simulated(family), "y ~ x + (1|h)", family=family)
    upper = model.predict(NEW, interval=0.9).mean_upper[2]
    assert_allclose(model.predict(NEW, exceed=upper).p_exceed[2], 0.05)
    assert_allclose([model.predict(NEW, exceed=c).p_exceed for c in (-1e9, 1e300)], [[1] * 3, [0] * 3], atol=1e-12)


def test_what_cannot_be_exceeded_is_refused():
    model = nestla.fit(simulated("ordinal"), "y ~ x", family="ordinal")
    with pytest.raises(nestla.ModelValidationError, match="observation=True"):
        model.predict(NEW, exceed=2)
    with pytest.raises(nestla.ModelValidationError, match="exceed must be a number"):
        model.predict(NEW, exceed="high", observation=True)
