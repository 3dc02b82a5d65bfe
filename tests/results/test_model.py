import json
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats
from support import coefficients, simulated

import nestla

DATA, COUNTS = simulated(), simulated("poisson")


@pytest.mark.parametrize(
    ("data", "options", "expected"),
    [
        (simulated("binomial"), {}, "Binomial Logit"),
        (COUNTS, {}, "Gaussian Identity"),
        (COUNTS.assign(log_e=COUNTS.z), {"offset": "log_e"}, "Poisson Log"),
        (COUNTS, {"link": "log"}, "Poisson Log"),
        (simulated("gamma"), {"link": "log"}, "Gamma Log"),
        (COUNTS.assign(n=COUNTS.y + 3), {"trials": "n", "link": "probit"}, "Binomial Probit"),
    ],
)
def test_the_family_is_chosen_from_the_response(data, options, expected):
    model = nestla.fit(data, "y ~ x", **options)
    assert model.family_name == expected
    assert "chosen from the response" in str(model.summary())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"family": "poison"}, "Did you mean 'poisson'"),
        ({"family": "poisson", "link": "logit"}, "takes the links"),
        ({"family": "poisson", "noise_formula": "x"}, "no dispersion"),
        ({"family": "poisson", "trials": "w"}, "has no trials"),
        ({"noise_offset": "z"}, "needs a noise_formula"),
        ({"weights": DATA.w}, "name of a column"),
        ({"priors": {"sd(g)": 1}}, r"Did you mean 'sd\(1\|g\)'"),
        ({"priors": {"x": 1}}, "must be a GaussianPrior"),
        ({"threads": 0}, "threads"),
    ],
)
def test_options_that_do_not_suit_are_refused(options, message):
    with pytest.raises(nestla.ModelValidationError, match=message):
        nestla.fit(COUNTS, "y ~ x + (1|g)", **options)


def test_trials_have_three_spellings():
    data = COUNTS.assign(misses=COUNTS.w, n=COUNTS.y + COUNTS.w)
    models = [
        nestla.fit(data, "cbind(y, misses) ~ x + link(type=cloglog)", link="logit"),
        nestla.fit(data, "y ~ x", trials="n", link="cloglog"),
        nestla.fit(data, "y ~ x", family=nestla.Binomial("n", link="cloglog")),
    ]
    probability = models[0].predict({"x": data.x})["mean"]
    assert_allclose(
        [model.summary().log_likelihood for model in models], stats.binom(data.n, probability).logpmf(data.y).sum()
    )


def test_limits_are_the_inverse_link_of_normal_limits():
    predicted = nestla.fit(simulated("beta"), "y ~ s(x)", family=nestla.Beta(20)).predict(DATA, interval=0.8)
    assert predicted.columns.tolist() == ["eta", "mean", "effective_se", "mean_lower", "mean_upper"]
    assert_allclose(
        predicted.iloc[:, 3:].T, special.expit(stats.norm(predicted.eta, predicted.effective_se).interval(0.8))
    )


def test_a_noise_formula_gives_each_group_its_own_sigma():
    data = DATA.assign(y=DATA.y * np.where(DATA.f == "a", 3, 1))
    model = nestla.fit(data, "y ~ f", noise_formula="~ f")
    predicted, by_level = model.predict(data, interval=0.9), data.groupby("f").y
    assert model.model_class == "gaussian location-scale"
    assert predicted.columns[-2:].tolist() == ["log_sigma_se", "sigma"]
    assert_allclose(predicted.sigma, by_level.transform("std"), rtol=1e-6)
    assert_allclose(predicted.log_sigma_se, (2 * by_level.transform("size") - 2) ** -0.5, rtol=1e-5)
    assert "scale:f[T.b]" in coefficients(model).index


def test_the_summary_of_a_line_is_that_of_least_squares():
    summary, line = nestla.fit(DATA, "y ~ x").summary(), stats.linregress(DATA.x, DATA.y)
    slope = summary["fixed_effects"][1]
    assert_allclose(
        [slope["estimate"], slope["std_error"], slope["p_value"]], [line.slope, line.stderr, line.pvalue], rtol=1e-5
    )
    assert_allclose(summary.deviance, np.square(DATA.y - line.intercept - line.slope * DATA.x).sum())
    assert summary.get("nothing") is None
    assert json.loads(json.dumps(summary.to_dict()))["formula"] == "y ~ x"


def test_names_stay_text_in_html():
    model = nestla.fit(DATA.assign(f=DATA.f.replace("b", "b<script>")).rename(columns={"x": "<b>"}), "y ~ f + s(`<b>`)")
    page = model.summary()._repr_html_()
    assert "&lt;script&gt;" in page
    assert "<script>" not in page
    assert "<b>" not in page


def test_a_pickled_model_predicts_the_same():
    model = nestla.fit(COUNTS, "y ~ poly(z, 2) + s(x, by=f) + (1 + z|g) + rw2(t)", family="nbinomial")
    restored = pickle.loads(pickle.dumps(model))
    assert restored.predict(DATA, interval=0.9).equals(model.predict(DATA, interval=0.9))
    assert str(restored.summary()) == str(model.summary())


def test_a_term_is_found_by_its_text_or_its_name():
    model = nestla.fit(DATA, "y ~ s(x, k=7) + (1 | h)")
    assert model.latent_marginals("s(x,k=7)").mean.size == model.latent_marginals("s(x)").mean.size == 6
    assert_allclose(model.latent_marginals("(1 | h)").mean, model.random_effects("h").Intercept)


def test_no_rows_give_an_empty_table():
    assert nestla.fit(DATA, "y ~ f + s(x) + (1|g) + ar1(t)").predict(DATA[:0], interval=0.9).shape == (0, 5)
