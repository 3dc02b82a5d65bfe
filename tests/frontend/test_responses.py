"""Proportions and rates are fitted as their counts, and a family is guessed only where there is no doubt."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from support import coefficients

import nestla

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame({"x": RNG.normal(size=80), "g": np.arange(80) % 8, "n": RNG.integers(3, 50, 80)}).assign(
    years=RNG.uniform(0.2, 9, 80),
    k=lambda d: RNG.binomial(d.n, 1 / (1 + np.exp(-d.x - np.sin(d.g)))),
    events=lambda d: RNG.poisson(d.years * np.exp(0.4 * d.x + np.sin(d.g)) * RNG.gamma(4, 0.25, 80)),
    before=RNG.integers(110, 160, 80),
    after=lambda d: d.before + RNG.integers(-9, 9, 80),
    died=np.arange(80) % 3 // 2,
    p=lambda d: d.k / d.n,
    rate=lambda d: d.events / d.years,
    log_years=lambda d: np.log(d.years),
)


def assert_same_fit(ours, theirs):
    assert_allclose(coefficients(ours), coefficients(theirs), rtol=1e-4, atol=1e-6)
    assert_allclose(ours.log_marginal_likelihood, theirs.log_marginal_likelihood)
    assert_allclose(ours.summary().deviance, theirs.summary().deviance, rtol=1e-5)
    for kind in ("deviance", "response"):
        assert_allclose(ours.residuals(kind), theirs.residuals(kind), atol=1e-4)


@pytest.mark.parametrize("response", ["p", "I(k / n)", "single"])
@pytest.mark.parametrize("options", [{"family": "binomial"}, {"family": nestla.Bernoulli(link="probit")}])
def test_proportions_with_their_trials_as_weights(response, options, tmp_path):
    shares = nestla.fit(TABLE.assign(single=np.float32(TABLE.p)), f"{response} ~ x + (1|g)", weights="n", **options)
    counts = nestla.fit(TABLE, "cbind(k, n - k) ~ x + (1|g)", **options)
    assert_same_fit(shares, counts)
    new = TABLE[["x", "g"]]
    assert_allclose(nestla.load(shares.save(tmp_path / "model")).predict(new), counts.predict(new))


def test_rounded_proportions_are_fitted_with_a_warning():
    with pytest.warns(nestla.NestlaWarning, match="'p' times 'n' is only nearly whole"):
        shares = nestla.fit(TABLE.round({"p": 3}), "p ~ x", family="binomial", weights="n")
    assert_same_fit(shares, nestla.fit(TABLE, "cbind(k, n - k) ~ x"))


def test_proportions_of_other_weights_are_refused():
    with pytest.raises(nestla.DataContractError, match="give the trials as weights"):
        nestla.fit(TABLE, "p ~ x", family="binomial", weights="years")


@pytest.mark.parametrize("blur", [lambda v: v * 0.1 * 3 / 0.3, lambda v: np.float32(v) / 49 * 49, lambda v: v - 1e-15])
@pytest.mark.parametrize(
    ("formula", "family"),
    [
        ("cbind(k, n - k) ~ x", "auto"),
        ("died ~ x", "auto"),
        ("events ~ offset(log_years)", "auto"),
        ("k ~ x", "nbinomial"),
    ],
)
def test_counts_may_be_off_in_the_last_bit(blur, formula, family):
    blurred = TABLE.assign(**{name: blur(TABLE[name]) for name in ("k", "n", "died", "events")})
    assert (blurred.k != TABLE.k).any()
    assert_same_fit(nestla.fit(blurred, formula, family=family), nestla.fit(TABLE, formula, family=family))


@pytest.mark.parametrize(
    ("formula", "options", "expected"),
    [
        ("events ~ offset(log(years))", {}, "Poisson"),
        ("events ~ x", {"offset": "log_years"}, "Poisson"),
        ("events ~ offset(x)", {"link": "log"}, "Poisson"),
        ("after ~ offset(before)", {"link": "identity"}, "Gaussian"),
        ("I(after / 7.7) ~ offset(before / 7.7)", {}, "Gaussian"),
        ("I(after - before) ~ offset(x)", {}, "Gaussian"),
        ("log(after) ~ offset(log(before))", {}, "Gaussian"),
        ("p ~ x", {}, "Gaussian"),
        ("died ~ offset(log(years))", {"link": "cloglog"}, "Binomial"),
        ("died ~ offset(logit(years / 10))", {}, "Binomial"),
        ("years ~ offset(log(n))", {"link": "log"}, "Gamma"),
    ],
)
def test_a_family_is_guessed_where_there_is_no_doubt(formula, options, expected):
    assert nestla.fit(TABLE, formula, **options).family_name.startswith(expected)


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("after ~ x + offset(before)", {}),
        ("after ~ x", {"offset": "before"}),
        ("events ~ offset(x) + offset(log(years))", {}),
        ("died ~ x + offset(log(years))", {}),
        ("died ~ x", {"offset": "x", "link": "log"}),
        ("I(events * 1.07) ~ x + offset(log(years))", {}),
        ("I(events + 0.5 * (g == 1)) ~ offset(x)", {}),
        ("p ~ x", {"weights": "n"}),
        ("p ~ x", {"link": "logit"}),
        ("rate ~ x", {"weights": "years", "link": "log"}),
    ],
)
def test_a_doubtful_family_is_asked_for(formula, options):
    with pytest.raises(nestla.ModelValidationError, match=r"cannot be guessed.*family='"):
        nestla.fit(TABLE, formula, **options)


@pytest.mark.parametrize("family", ["poisson", "nbinomial", "zero-inflated-poisson"])
def test_rates_with_their_exposure_as_weights(family, tmp_path):
    rates = nestla.fit(TABLE, "rate ~ x + (1|g)", family=family, weights="years")
    counts = nestla.fit(TABLE, "events ~ x + (1|g) + offset(log(years))", family=family)
    assert_same_fit(rates, counts)
    assert_allclose(rates.residuals(), counts.residuals(), atol=1e-3)
    rates = nestla.load(rates.save(tmp_path / "model"))
    assert_allclose(rates.predict(TABLE[["x", "g"]])["mean"], counts.predict(TABLE.assign(years=1))["mean"], 1e-4)
    limits = (model.predict(TABLE, observation=True)[["y_lower", "y_upper"]] for model in (rates, counts))
    assert_allclose(*limits)
    assert_allclose(*(model.simulate(TABLE, seed=1).mean() for model in (rates, counts)), 0.02)


def test_rates_under_the_identity_link_are_weighted_means():
    model = nestla.fit(TABLE, "rate ~ 0 + C(died)", family="poisson", link="identity", weights="years")
    totals = TABLE.groupby("died").sum()
    assert_allclose(coefficients(model).estimate, totals.events / totals.years, 1e-5)


def test_whole_counts_keep_their_weights_as_frequencies():
    weighted, repeated = (
        nestla.fit(TABLE, "events ~ x", family="poisson", **{key: "n"}) for key in ("weights", "frequencies")
    )
    assert_allclose(coefficients(weighted).estimate, coefficients(repeated).estimate, 1e-6)
