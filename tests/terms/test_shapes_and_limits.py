"""The monotone spline, shaped smooths and slopes with limits."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import interpolate, optimize, stats
from support import central_difference, coefficients

import nestla
from nestla import FormulaError, fit
from nestla.numerics.calculus.jet import Jet, substituted
from nestla.numerics.calculus.special import log_exprel, normal_quantile_of_log
from nestla.numerics.calculus.splines import MonotoneSpline

SHAPES = {
    "monotone_increasing": (1, 1, lambda x: np.tanh(6 * x - 3)),
    "monotone_decreasing": (-1, 1, lambda x: np.exp(-5 * x)),
    "convex": (1, 2, lambda x: 4 * (x - 0.4) ** 2),
    "concave": (-1, 2, lambda x: np.minimum(3 * x, 1.5 - x)),
}


@given(st.lists(st.floats(0.01, 3), min_size=2, max_size=9), st.floats(0, 1))
def test_the_monotone_spline_is_made_of_merged_quadratic_b_splines(gaps, share):
    knots = np.cumsum([0, *gaps])
    spline, u = MonotoneSpline(knots, share * knots[-1]), np.linspace(-2, knots[-1] + 2, 57)
    design = interpolate.BSpline.design_matrix(u.clip(0, knots[-1]), np.pad(knots, 2, "edge"), 2).toarray()
    assert_allclose(spline.functions(u), np.add.reduceat(design, [0, *range(2, knots.size)], axis=1), atol=1e-9)
    assert_allclose(spline.functions(u, 1).sum(axis=1), u - spline.anchor, atol=1e-9)
    assert_allclose(spline.functions(u, 2).sum(axis=1), (u - spline.anchor) ** 2 / 2, atol=1e-9)
    middles = (knots[1:] + knots[:-1]) / 2
    for order in (2, 1, 0, -1):
        slope = central_difference(lambda step, order=order: spline.functions(middles + step, order))
        assert_allclose(spline.functions(middles, order - 1), slope, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(
    ("function", "exact", "points"),
    [
        (log_exprel, lambda x: np.log(np.expm1(x) / x), [-30, -0.21, -0.19, 1e-9, 0.19, 0.21, 40]),
        (normal_quantile_of_log, lambda x: stats.norm.ppf(np.exp(x)), [-50, -3, -0.5]),
        (
            lambda x: substituted(
                np.exp(Jet.variable(x.value**2, 0, 3)) * Jet.variable(np.exp(x.value), 1, 3), x * x, np.exp(x)
            ),
            lambda x: np.exp(x * x + x),
            [-1, 0.3],
        ),
    ],
)
def test_derivatives_match_finite_differences(function, exact, points):
    def jet(step=0.0):
        return function(Jet.variable(np.array(points, dtype=float) + step, 0, 3))

    assert_allclose(jet().value, exact(np.array(points)), atol=1e-15)
    for order in range(3):
        slope = central_difference(lambda step, key=(0,) * order: jet(step)[key] if key else jet(step).value)
        assert_allclose(jet()[(0,) * (order + 1)], slope, rtol=1e-7, atol=1e-9)


@pytest.mark.filterwarnings(
    "ignore:The chains may not have converged"
)  # a draw keeps the shape whether they have or not
@pytest.mark.parametrize("shape", SHAPES)
def test_a_shaped_smooth_finds_its_curve_and_every_draw_keeps_the_shape(shape, rng):
    (sign, order, truth), x, grid = SHAPES[shape], rng.uniform(size=400), {"x": np.linspace(-0.5, 1.5, 81)}
    data = pd.DataFrame({"x": x, "y": truth(x) + rng.normal(0, 0.15, 400)})
    model = fit(data, f"y ~ s(x, shape={shape})")
    fitted = model.predict(data, interval=0.95)
    assert np.sqrt(np.mean(np.square(fitted["mean"] - truth(x)))) < 0.04
    assert fitted["mean"].mean() == pytest.approx(coefficients(model).estimate["Intercept"])
    posterior = model.sample(data, samples=40, warmup=20)
    draws = posterior.predict_draws(grid).eta
    assert (sign * np.diff(draws, order) > -1e-12).all()
    assert_allclose(posterior.samples @ model.design_matrix(grid).T, draws, atol=1e-9)
    moved = fit(data.assign(x=1e6 * x + 1e7, y=1e-4 * data.y), model.formula)
    assert_allclose(moved.predict(data.assign(x=1e6 * x + 1e7), interval=0.95), 1e-4 * fitted, rtol=1e-3, atol=1e-8)


def test_a_shape_that_the_data_contradict_leaves_a_flat_line(rng):
    x = rng.uniform(size=300)
    data = {"x": x, "y": rng.poisson(np.exp(2 - 2 * x))}
    fitted = fit(data, "y ~ s(x, shape=monotone_increasing)", family="poisson").predict(data)["mean"]
    assert_allclose(fitted, data["y"].mean(), rtol=0.01)


@pytest.mark.parametrize(("low", "high"), [(0.3, np.inf), (-np.inf, 0.2), (0.2, 0.5)])
def test_a_slope_with_limits_has_a_truncated_normal_posterior(low, high, rng):
    x = rng.normal(2000, 1, 30)
    data = pd.DataFrame({"x": x, "y": 0.25 * (x - 2000) + rng.normal(size=30)})
    limits = ", ".join(f"{key}={value}" for key, value in (("min", low), ("max", high)) if np.isfinite(value))
    model = fit(data, f"y ~ linear(x, {limits})", priors={"sigma": 1.0})
    free, sd = np.polyfit(x, data.y, 1)[0], 1 / np.linalg.norm(x - x.mean())

    def loss(slope):  # on the scale on which the mode is found
        return 0.5 * ((slope - free) / sd) ** 2 - sum(
            np.log(abs(slope - end)) for end in (low, high) if np.isfinite(end)
        )

    slope = optimize.minimize_scalar(loss, bounds=(max(low, -5), min(high, 5)), options={"xatol": 1e-10}).x
    assert_allclose(coefficients(model).estimate, [data.y.mean() - slope * x.mean(), slope], rtol=1e-4)
    residuals = data.y - model.predict(data)["mean"]
    assert model.summary().log_likelihood == pytest.approx(stats.norm.logpdf(residuals).sum())
    draws = model.sample(data, samples=5000, warmup=300, target_accept=0.95)["x"]
    exact = stats.truncnorm((low - free) / sd, (high - free) / sd, free, sd)
    assert low < draws.min() < draws.max() < high
    assert_allclose([draws.mean(), draws.std()], [exact.mean(), exact.std()], atol=0.06 * exact.std())


@pytest.mark.parametrize(
    ("right", "options", "message"),
    [
        ("linear(x, min=1, max=0)", {}, "min must be less"),
        ("linear(x, min=0):g", {}, "interaction"),
        ("linear(x, min=0) + I(x**2)", {}, "power"),
        ("linear(x, min=0)", {"priors": {"x": nestla.GaussianPrior(0, 1)}}, "flat prior"),
        ("s(x, shape=increasing)", {}, "monotone_increasing"),
        ("te(x, g, shape=convex)", {}, "one covariate"),
    ],
)
def test_a_constraint_that_cannot_be_kept_is_refused(wave, right, options, message):
    with pytest.raises(FormulaError, match=message):
        fit(wave, f"y ~ {right}", **options)
