"""Plots, residuals, checks, comparisons and contrasts, on the classes beyond the standard one."""

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose
from scipy import stats

import nestla
from nestla import NestlaError

SURV = "Surv(entry, t, event) ~ arm + x"
SURVIVAL = {
    "weibull": (SURV, {"survival_likelihood": "weibull"}),
    "transformation": (SURV + " + timewiggle(by=site)", {}),
    "location-scale": (
        SURV + " + survmodel(distribution=gumbel)",
        {"survival_likelihood": "location-scale", "noise_formula": "x"},
    ),
    "marginal-slope": (SURV, {"survival_likelihood": "marginal-slope", "z_column": "z"}),
    "latent": (SURV, {"survival_likelihood": "latent"}),
    "latent-binary": ("Surv(end, failed) ~ arm + x", {"survival_likelihood": "latent-binary", "frailty_sd": 0.3}),
}
OTHERS = {
    "wiggle": ("failed ~ arm + x + end + linkwiggle(internal_knots=4)", {}),
    "binomial location-scale": ("failed ~ arm + x", {"noise_formula": "end"}),
    "bernoulli marginal-slope": ("failed ~ arm + x", {"family": "bernoulli-marginal-slope", "z_column": "z"}),
    "transformation-normal": ("score ~ arm + x", {"transformation_normal": True}),
    "shape": ("failed ~ arm + s(x, shape=monotone_increasing) + linear(end, min=0)", {}),
}


def trial(rows=500):
    """Weibull times of shape 2, with late entry and censoring."""
    rng = np.random.default_rng(3)
    (x, z, noise), arm = rng.normal(size=(3, rows)), rng.choice(["a", "b"], rows)
    rate, entry = np.exp(0.6 * x - 0.7 * (arm == "b")) / 100, rng.uniform(0, 5, rows) * (z > 0)
    time, end = np.sqrt(entry**2 + rng.exponential(size=rows) / rate), rng.uniform(6, 25, rows)
    times = {"entry": entry, "t": np.minimum(time, end), "event": time < end, "end": end}
    others = {"failed": rng.exponential(size=rows) < rate * end**2, "score": np.exp(0.3 * (x + noise))}
    return pd.DataFrame({"x": x, "z": z, "arm": arm, "site": rng.choice(["u", "v"], rows)} | times | others)


@pytest.mark.parametrize("name", SURVIVAL | OTHERS)
def test_every_class_is_plotted_checked_and_compared(name, tmp_path):
    data, (formula, options) = trial(), (SURVIVAL | OTHERS)[name]
    model = nestla.fit(data, formula, **options)
    loaded = nestla.load(model.save(tmp_path / "model"))
    assert stats.kstest(model.residuals(), "norm").pvalue > 0.01
    assert_allclose(loaded.residuals(data=data), model.residuals(), atol=1e-6)
    # A probit's effects on the hazard fade with time, and those of these data do not.
    advice = [each.split(".")[0] for each in model.check().advice]
    assert advice == ["The effect of x changes with time"] * (name == "marginal-slope")
    assert_allclose(model.criteria.log_cpo_sum, -model.criteria.waic / 2, atol=2)
    titles = [axes.get_title() for axes in model.plot(simultaneous=True).axes]
    pyplot.close()
    assert "arm" in titles and ("Standardised survival" in titles) == (name in SURVIVAL)
    assert ("Learned link" in titles) == (name == "wiggle")


@pytest.mark.parametrize("name", SURVIVAL)
def test_the_curves_of_rows_are_their_predictions(name):
    data, (formula, options) = trial(), SURVIVAL[name]
    model = nestla.fit(data, formula, **options)
    [axes] = model.plot(at=data[:3]).axes
    pyplot.close()
    times, predicted = axes.lines[0].get_xdata(), model.predict(data[:3])
    assert_allclose([line.get_ydata() for line in axes.lines], predicted.survival_at(times))
    for band, *limits in zip(axes.collections, *predicted.survival_limits_at(times), strict=True):
        gaps = np.abs(band.get_paths()[0].vertices[:, 1:] - np.ravel(limits))
        assert max(gaps.min(axis=0).max(), gaps.min(axis=1).max()) < 1e-7
    found = model.contrast(data, data[:9], times=[0, 10])
    assert_allclose(found.mean_a, model.predict(data).survival_at([0, 10]).mean(axis=0))
    assert_allclose(found.loc[0], [1, 1, 0, 0, 0, 0], atol=1e-12)


@pytest.mark.parametrize("name", ["weibull", "transformation"])
def test_a_standardised_difference_in_survival_is_that_of_exact_draws(name):
    data, (formula, options) = trial(), SURVIVAL[name]
    model = nestla.fit(data, formula, **options)
    posterior, tables = (
        model.sample(data, samples=1500, warmup=200),
        [data[:100].assign(arm=arm, t=10.0) for arm in "ba"],
    )
    draws = np.subtract(*(posterior.predict_draws(table).mean.mean(axis=1) for table in tables))
    found = model.contrast(*tables, times=10).loc[10, ["estimate", "ci_lower", "ci_upper"]]
    assert_allclose(found, np.quantile(draws, [0.5, 0.025, 0.975]), atol=0.2 * draws.std())


def test_a_contrast_of_medians_is_near_a_least_squares_slope():
    data = trial()
    model = nestla.fit(data, "log(score) ~ x", transformation_normal=True, noise_formula="1")
    found = model.contrast({"x": [0.5]}, {"x": [-0.5]}).loc["median"]
    assert found.estimate == pytest.approx(-np.diff(model.predict({"x": [0.5, -0.5]})["mean"]).item())
    line = stats.linregress(data.x, np.log(data.score))  # the transformation is nearly straight
    assert (found.estimate, found.std_error) == pytest.approx((line.slope, line.stderr), rel=0.1)


def test_a_wrong_baseline_shows_in_the_residuals_of_censored_times():
    model = nestla.fit(trial(), SURV, survival_likelihood="exponential")
    assert stats.kstest(model.residuals(), "norm").pvalue < 0.001
    assert "timewiggle()" in str(model.check()) and "censored" in str(model.check())


def test_martingale_residuals_are_events_less_the_hazard_since_entry():
    data = trial()
    model = nestla.fit(data, SURV)
    hazard = np.subtract(*(model.predict(data).cumulative_hazard_at(data[end]).diagonal() for end in ("t", "entry")))
    assert_allclose(model.residuals("martingale"), data.event - hazard, atol=1e-9)
    poisson = 2 * (stats.poisson.logpmf(data.event * 1, data.event * 1) - stats.poisson.logpmf(data.event * 1, hazard))
    assert_allclose(model.residuals("deviance") ** 2, poisson, atol=1e-9)


def test_effects_allow_for_a_weibull_shape_as_the_summary_does():
    data = trial()
    model = nestla.fit(data, SURV, survival_likelihood="weibull")
    table = model.summary().coefficients_frame().set_index("name")[["estimate", "std_error"]]
    for term in ("x", "Intercept"):
        assert_allclose(model.term_effects(term, at={"x": [1]}).iloc[0, :2], table.loc[term])


def test_what_a_class_lacks_is_named():
    data = trial()
    survival, plain = nestla.fit(data, SURV), nestla.fit(data, "t ~ x")
    for call, message in [
        (lambda: survival.contrast(data, data), "times="),
        (lambda: survival.contrast(data, data, times=[-1]), "times must"),
        (lambda: plain.contrast(data, data, times=[1]), "only for survival"),
        (lambda: survival.residuals("pearson"), "'martingale'"),
        (lambda: survival.plot(at=data), "20 rows"),
        (lambda: plain.plot(at=data[:2]), "term_effects"),
        (lambda: nestla.compare(survival, nestla.fit(data, "Surv(entry, t, failed) ~ x")), "same rows"),
        (lambda: nestla.compare(survival, plain), "same rows"),
    ]:
        with pytest.raises(NestlaError, match=message):
            call()
