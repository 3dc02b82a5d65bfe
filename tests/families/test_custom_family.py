import math
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats
from support import coefficients, simulated

import nestla

DATA, FORMULA = simulated("nbinomial"), "y ~ s(x, k=8) + (1|h)"


def negative_binomial(y, eta, phi):
    total = np.logaddexp(eta, np.log(phi))
    return y * (eta - total) + phi * (np.log(phi) - total) - special.betaln(y + 1, phi) - np.log(y + phi)


def mine(logpdf=negative_binomial, **options):
    return nestla.CustomFamily(
        "Mine", logpdf, **{"link": "log", "responses": "counts", "estimate": {"phi": 1}} | options
    )


@pytest.mark.parametrize("options", [{}, {"noise_formula": "z"}, {"priors": {"phi": 2.5}, "weights": "w"}], ids=str)
def test_a_density_alone_reproduces_a_family_of_ours(options, monkeypatch):
    monkeypatch.setattr(nestla.NegativeBinomial, "is_orthogonal", False)  # which a density alone does not say
    ours, own = (nestla.fit(DATA, FORMULA, family=family, **options) for family in ("nbinomial", mine()))
    assert own.family_name == "Mine Log"
    assert_allclose(own.log_marginal_likelihood, ours.log_marginal_likelihood, atol=1e-4)
    assert_allclose(own.predict(DATA, interval=0.9), ours.predict(DATA, interval=0.9), rtol=1e-3, atol=1e-4)
    draws = own.sample(DATA, samples=300, warmup=100)
    assert draws.converged
    assert_allclose(draws["Intercept"].std(), coefficients(ours).std_error["Intercept"], rtol=0.2)


def test_a_density_alone_integrates_and_samples_its_parameters_as_ours_does():
    ours, own = (
        nestla.fit(DATA, "y ~ x + (1|h)", family=family, hyperparameters="integrate")
        for family in ("nbinomial", mine())
    )
    assert_allclose(own.log_marginal_likelihood, ours.log_marginal_likelihood, atol=0.01)
    assert_allclose(own.predict(DATA, interval=0.9), ours.predict(DATA, interval=0.9), rtol=0.005, atol=0.001)
    drawn = own.sample(DATA, samples=200, warmup=100, chains=2).hyperparameters
    for name, expected in ours.hyperparameter_marginals().items():
        found = own.hyperparameter_marginals()[name]
        assert_allclose([found.mean, found.std], [expected.mean, expected.std], rtol=0.02)
        assert_allclose(np.median(drawn[name]), expected.quantile(0.5), rtol=0.1)


@pytest.mark.parametrize("unit", [1e-6, 1e3, 1e9])
def test_a_starting_value_may_be_far_off(unit):
    data = simulated("gaussian").assign(y=lambda table: table.y * unit)
    normal = nestla.CustomFamily(
        "Normal", lambda y, eta, sd: -0.5 * ((y - eta) / sd) ** 2 - np.log(sd), estimate={"sd": 1}
    )
    ours, own = (nestla.fit(data, "y ~ s(x)", family=family) for family in ("gaussian", normal))
    assert_allclose(own.hyperparameters["sd"], ours.hyperparameters["sigma"], rtol=1e-4)


def test_a_sampler_and_a_distribution_give_new_responses():
    family = mine(
        sampler=lambda rng, eta, phi: rng.poisson(rng.gamma(phi, np.exp(eta) / phi)),
        distribution=lambda y, eta, phi: stats.nbinom.cdf(y, phi, phi / (phi + np.exp(eta))),
    )
    ours, own = (nestla.fit(DATA, FORMULA, family=each) for each in ("nbinomial", family))
    expected = ours.predict(DATA[:9], observation=True, exceed=3)
    assert_allclose(own.predict(DATA[:9], observation=True, exceed=3), expected, atol=1e-3)
    assert_allclose((own.simulate(DATA[:9], 20_000, seed=1) > 3).mean(axis=0), expected.p_exceed, atol=0.015)


def test_parameters_in_a_range_and_declared_ones_reach_their_maximum_likelihood(rng):
    def skew_normal(y, eta, scale, slant):
        z = (y - eta) / scale
        return special.log_ndtr(slant * z) - 0.5 * z**2 - np.log(scale * np.sqrt(np.pi / 2))

    y = stats.skewnorm(-3, 10, 2).rvs(2000, rng)
    estimate = {"scale": nestla.Hyperparameter("spread", 1.0), "slant": -1}
    family = nestla.CustomFamily("Skew normal", skew_normal, estimate=estimate, ranges={"slant": (-20, 20)})
    result = nestla.LGM("y", family, nestla.Fixed("1")).fit({"y": y})
    found = [result.hyperparameters["slant"], result.mean[0], result.hyperparameters["spread"]]
    assert_allclose(found, stats.skewnorm.fit(y, -3, loc=10, scale=2), rtol=0.01)


def test_a_saved_model_predicts_and_says_what_it_has_lost(tmp_path):
    model = nestla.fit(DATA, FORMULA, family=mine())
    loaded = nestla.load(model.save(tmp_path / "model"))
    assert_allclose(loaded.predict(DATA, interval=0.9, exceed=2), model.predict(DATA, interval=0.9, exceed=2))
    assert str(loaded.summary()) == str(model.summary())
    with pytest.raises(nestla.ModelValidationError, match="logpdf of the Mine family is code"):
        loaded.sample(DATA)
    assert pickle.loads(pickle.dumps(model)).sample(DATA, samples=100, chains=2).converged
    with pytest.raises(nestla.ModelValidationError, match="give the Mine family a sampler="):
        model.simulate(DATA)
    with pytest.raises(nestla.ModelValidationError, match="give the Mine family a distribution="):
        model.predict(DATA, observation=True)


@pytest.mark.parametrize(
    ("logpdf", "message"),
    [
        (lambda y, eta, phi: stats.poisson.logpmf(y, np.exp(eta)), "cannot be differentiated"),
        (lambda y, eta, phi: y * eta - math.log(phi), "plain array or number"),
        (lambda y, eta, phi: special.j0(eta), "no rule for j0"),
        (lambda y, eta, phi: np.sum(y * eta), "no rule for sum"),
        (lambda y, eta, phi: -y * phi, "depends on eta"),
        (lambda y, eta, phi: np.log(y) - eta**2, r"not finite at the start for \d+ values of 'y' \(first: 0\)"),
    ],
)
def test_a_mistake_in_the_density_is_named(logpdf, message):
    with pytest.raises(nestla.NestlaError, match=message):
        nestla.fit(DATA, "y ~ x", family=mine(logpdf))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"logpdf": None}, "must be a function"),
        ({"responses": "count"}, "counts"),
        ({"link": "sqrt"}, "Unknown link"),
        ({"estimate": ["phi"]}, "starting values"),
        ({"estimate": {"phi": -1}}, "'phi' must be a finite number above 0"),
        ({"ranges": {"phi": (2, 3)}}, "above 2 and below 3"),
        ({"link": ["log"]}, "Unknown link"),
        ({"ranges": [(0, 1)]}, "names in estimate"),
        ({"ranges": {"rho": (0, 1)}}, "names in estimate"),
    ],
)
def test_a_bad_declaration_is_refused(options, message):
    with pytest.raises(nestla.ModelValidationError, match=message):
        mine(**options)


def test_the_link_and_the_responses_are_as_declared():
    with pytest.raises(nestla.ModelValidationError, match="written for the log link"):
        nestla.fit(DATA, "y ~ x", family=mine(), link="identity")
    with pytest.raises(nestla.DataContractError, match="Mine needs whole"):
        nestla.fit(DATA, "z ~ x", family=mine())
