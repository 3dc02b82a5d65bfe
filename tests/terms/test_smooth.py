import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import interpolate, linalg
from support import simulated

import nestla
from nestla.terms.smooths.bspline import BSpline


def dense_rows(spline, x):
    first, values = spline.evaluate(x)
    rows = np.zeros((x.size, spline.size))
    np.put_along_axis(rows, first[:, None] + np.arange(spline.degree + 1), values, axis=1)
    return rows


@pytest.mark.parametrize("degree", [1, 2, 3, 5])
def test_the_basis_is_scipys(degree, rng):
    breaks = np.array([2, 2.0001, 2.0003, 2.5, 4, 7])
    outer = np.arange(1, degree + 1)
    knots = np.concatenate([2 - 1e-4 * outer[::-1], breaks, 7 + 3 * outer])
    x = np.concatenate([breaks, rng.uniform(2, 7, 50), rng.uniform(2, 2.0004, 20)])
    expected = interpolate.BSpline.design_matrix(x, knots, degree).toarray()
    assert_allclose(dense_rows(BSpline(breaks, degree, False), x), expected, atol=1e-9)


@pytest.mark.parametrize(("options", "order"), [("", 2), (", m=3", 3), (", penalty_order=1", 1)])
def test_a_fixed_lambda_gives_the_textbook_p_spline(wave, options, order):
    basis = interpolate.BSpline.design_matrix(wave.x, np.arange(-3, 13) / 9, 3).toarray()
    differences = np.diff(np.eye(12), order, axis=0)
    hat = basis @ np.linalg.solve(basis.T @ basis + 2.5 * differences.T @ differences, basis.T)
    model = nestla.fit(
        wave, f"y ~ s(x, knots=8, double_penalty=FALSE{options})", priors={"sigma": 1, "lambda(s(x))": 2.5}
    )
    predicted = model.predict(wave, interval=0.9)
    assert_allclose(predicted.eta, hat @ wave.y, atol=1e-6)
    assert_allclose(predicted.effective_se**2, hat.diagonal(), atol=1e-6)
    assert_allclose(model.summary().edf_total, np.trace(hat), atol=1e-5)


def test_a_cyclic_smooth_has_a_circulant_penalty(wave):
    basis = (
        interpolate.BSpline.design_matrix(wave.x, np.arange(-3, 12) * 1.5 / 8, 3).toarray()
        @ np.eye(8)[np.arange(11) % 8]
    )
    differences = linalg.circulant([1, -2, 1, 0, 0, 0, 0, 0])
    expected = basis @ np.linalg.solve(basis.T @ basis + 3 * differences.T @ differences, basis.T @ wave.y)
    model = nestla.fit(wave, "y ~ s(x, k=8, bs='cc', period=3/2)", priors={"sigma": 1, "lambda(s(x))": 3})
    assert_allclose(model.predict(wave).eta, expected, atol=1e-6)


def test_a_tensor_product_recovers_a_surface_whichever_margin_is_first(rng):
    data = pd.DataFrame({"a": rng.uniform(0, 2 * np.pi, 3000), "b": rng.uniform(size=3000)})
    truth = np.sin(data.a) * data.b**2
    data["y"] = rng.normal(truth, 0.1)
    first = nestla.fit(data, "y ~ te(a, b, k=c(8, 5), periodic=[0], period=[2*pi, None])").predict(data).eta
    second = nestla.fit(data, "y ~ te(b, a, k=[5, 8], bs=[cr, cc], period=tau)").predict(data).eta
    assert np.std(first - truth) < 0.015
    assert_allclose(first, second, atol=1e-5)


def test_a_factor_by_gives_each_level_a_centred_curve_and_a_mean():
    data = simulated()
    implied, explicit = (nestla.fit(data, formula) for formula in ("y ~ s(x, by=f)", "y ~ C(f) + s(x, by='f')"))
    assert_allclose(implied.predict(data), explicit.predict(data))
    assert [term["name"] for term in implied.summary().smooth_terms] == [f"s(x):f[{level}]" for level in "abc"]
    means = [row["estimate"] for row in implied.summary().fixed_effects]
    assert_allclose(implied.predict(data).eta.groupby(data.f).mean(), means[0] + np.array([0, *means[1:]]))


def test_a_numeric_by_is_a_varying_coefficient(rng):
    data = pd.DataFrame({"x": rng.uniform(size=2000), "dose": rng.normal(0, 1e4, 2000)})
    data["y"] = rng.normal((2 + np.sin(4 * data.x)) * data.dose / 1e4, 0.1)
    x = np.linspace(0.05, 0.95, 10)
    predicted = nestla.fit(data, "y ~ s(x, by=dose)").predict({"x": x, "dose": np.full(10, 1e4)})
    assert_allclose(predicted["eta"], 2 + np.sin(4 * x), atol=0.03)


def test_the_default_basis_grows_for_a_wiggly_curve(rng):
    x = rng.uniform(size=3000)
    model = nestla.fit({"x": x, "y": rng.normal(np.sin(45 * x), 0.3)}, "y ~ s(x)")
    assert model.summary().smooth_terms[0]["k"] > 20
    assert np.std(model.predict({"x": x})["eta"] - np.sin(45 * x)) < 0.05


def test_knots_follow_a_skewed_covariate(rng):
    x = rng.lognormal(0, 1.5, 3000)
    truth = np.sin(2 * np.log1p(x.clip(max=20)))
    model = nestla.fit({"x": x, "y": rng.normal(truth, 0.2)}, "y ~ s(x, k=20)")
    assert np.std(model.predict({"x": x})["eta"] - truth) < 0.05


def test_bands_hold_where_a_skewed_covariate_crowds(rng):
    shares = []
    for x in rng.lognormal(size=(40, 500)):
        truth = np.sin(2 * np.log(x + 0.2))
        band = nestla.fit({"x": x, "y": rng.normal(truth)}, "y ~ s(x)").predict({"x": x}, interval=0.95)
        shares.append(np.mean((band["mean_lower"] < truth) & (truth < band["mean_upper"])))
    assert np.mean(shares) > 0.93


def test_the_test_of_a_linear_smooth_is_the_t_test(wave):
    data = wave.assign(y=wave.y + wave.x)
    smooth = nestla.fit(data, "y ~ s(x, double_penalty=false)", priors={"lambda(s(x))": 1e12}).summary().smooth_terms[0]
    slope = nestla.fit(data, "y ~ x").summary().fixed_effects[1]
    assert_allclose([smooth["statistic"], smooth["p_value"]], [slope["statistic"] ** 2, slope["p_value"]], rtol=1e-4)


def test_a_basis_past_the_limit_is_refused():
    with pytest.raises(nestla.CompilationError, match="Give a smaller k"):
        nestla.fit(simulated(), "y ~ te(x, z, k=100)")


def test_an_ordered_by_gives_differences_from_the_first_level(tmp_path):
    data = simulated().astype({"f": pd.CategoricalDtype(list("cab"), ordered=True)})
    model = nestla.fit(data, "y ~ f + s(x) + s(x, by=f)")
    assert [row["name"] for row in model.summary().smooth_terms] == ["s(x)", "s(x):f[a]", "s(x):f[b]"]
    assert model.term_effects("s(x):f").f.unique().tolist() == ["a", "b"]
    loaded, plain = nestla.load(model.save(tmp_path / "model")), data.astype({"f": str})
    assert_allclose(loaded.predict(plain), model.predict(data))
    assert_allclose(loaded.predict(plain, exclude="s(x):f")[data.f == "c"], model.predict(data)[data.f == "c"])
    assert len(nestla.fit(data, "y ~ s(x, by=C(f))").summary().smooth_terms) == 3
    with pytest.warns(nestla.NestlaWarning, match=r"first level, which has no curve.*by=C\(f\)"):
        nestla.fit(data, "y ~ s(x, by=f)")
