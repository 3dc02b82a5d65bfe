import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import interpolate, linalg
from support import given_theta, simulated

import nestla
from nestla.terms.smooths.thin_plate import ThinPlate

NEW = pd.DataFrame(
    {"x": [0.1, 0.45, 1.2], "z": [0.7, 0.2, 0.9], "a": [-0.6, 0.1, 1.3], "b": [0.5, -0.4, 0.8], "f": list("abc")}
).assign(w=[1, 2, 3])
# The total edf, and the predictions at NEW with their standard errors, from gam(method="REML") of mgcv 1.9-4.
MGCV = [
    ("s(x, bs='cr', k=8)", 4.988, [-0.0797, 0.8980, -1.8670], [0.1901, 0.1758, 0.9356]),
    ("s(x, bs='tp')", 5.097, [-0.0740, 0.8951, -1.8488], [0.1954, 0.1800, 0.8886]),
    ("s(a, b)", 13.738, [0.5194, -0.1818, -2.0806], [0.2948, 0.2571, 0.6620]),
    ("s(a, b, m=3, k=20)", 11.579, [0.7259, -0.1624, -2.8515], [0.2676, 0.2191, 1.3369]),
    ("s(x, z, sin(9 * a), k=30)", 16.063, [0.1545, 0.4410, -4.0112], [0.4835, 0.2783, 0.7196]),
    ("s(a, b, by=w, k=12)", 10.585, [0.3039, -0.1436, -2.5000], [0.1879, 0.2354, 0.7003]),
    ("f + s(a, b, by=f, k=8)", 19.952, [0.8886, -0.0030, -1.6996], [0.3434, 0.3551, 0.6143]),
]
EVERY_KIND = [
    "s(x, bs=cr)",
    "s(x, bs=tp)",
    "s(x, z)",
    "s(x, z, by=f, k=8)",
    "te(x, z, bs=[tp, cr])",
    "s(x) + s(z) + ti(x, z, periodic=[1])",
    "ti(x, z, by=f, k=4)",
    "ti(x, z, by=w, k=4)",
    "s(x) + s(x, g, bs=fs, k=4)",
    "s(x, z, h, bs=fs, k=6, by=w)",
]


def fitted(data, formula, new=None, **options):
    predicted = nestla.fit(data, formula, **options).predict(data if new is None else new, interval=0.9)
    return predicted[["eta", "effective_se"]].to_numpy()


def posterior(design, precision, y, new):
    """The mean and standard deviation at some rows, with noise of variance 1."""
    covariance = np.linalg.inv(design.T @ design + precision)
    return np.column_stack([new @ covariance @ design.T @ y, np.sqrt((new @ covariance * new).sum(axis=1))])


class Textbook:
    """Cubic B-splines on even knots, with their difference penalty and a rule for means over their range."""

    def __init__(self, x, k):
        self.knots = x.min() + np.ptp(x) * np.arange(-3, k + 1) / (k - 3)
        self.penalty = np.diff(np.eye(k), 2, axis=0).T @ np.diff(np.eye(k), 2, axis=0)
        self.grid = (np.arange(20_000) + 0.5) / 20_000
        self.on_grid = self.rows(x.min() + np.ptp(x) * self.grid)

    def rows(self, x):
        return interpolate.BSpline.design_matrix(x, self.knots, 3, extrapolate=True).toarray()


@pytest.mark.parametrize(("terms", "edf", "eta", "se"), MGCV, ids=[case[0] for case in MGCV])
def test_agrees_with_mgcv(terms, edf, eta, se):
    data = simulated(rows=100)
    # In two dimensions mgcv's low-rank basis depends a little on the unit. Ours is mgcv's in this one.
    centred = data[["x", "z"]] - data[["x", "z"]].mean()
    data[["a", "b"]] = centred / centred.abs().max(axis=None)
    model = nestla.fit(data, f"y ~ {terms[:-1]}, double_penalty=false)")
    predicted = given_theta(model).predict(NEW, interval=0.9)  # as mgcv's errors are
    assert_allclose(model.summary().edf_total, edf, atol=5e-3)
    assert_allclose([predicted.eta, predicted.effective_se], [eta, se], atol=1e-3)


def test_a_cubic_regression_spline_with_a_knot_at_every_value_is_the_smoothing_spline(rng):
    x = np.sort(rng.lognormal(size=25))
    data = pd.DataFrame({"x": x, "y": rng.normal(np.log(x))})
    found = fitted(data, "y ~ s(x, bs=cr, knots=23, double_penalty=false)", priors={"sigma": 1, "lambda(s(x))": 2})
    assert_allclose(
        found[:, 0], interpolate.make_smoothing_spline(x, data.y, lam=2 * (np.ptp(x) / 24) ** 3)(x), atol=1e-5
    )


@pytest.mark.parametrize("dimensions", [1, 2, 3])
def test_a_few_weighted_knots_give_nearly_the_functions_of_all_the_points(dimensions, rng):
    points = rng.normal(size=(700, dimensions))
    exact, cheap = (ThinPlate.learn(points, 15, 2, knots).evaluate(points) for knots in (700, 200))
    assert_allclose(exact.T @ exact / 700, np.eye(15), atol=1e-8)
    assert linalg.subspace_angles(exact[:, :8], cheap).max() < 0.05


def test_an_interaction_is_the_product_of_centred_margins():
    data, margins = simulated(), []
    for column, k in (("x", 5), ("z", 6)):
        spline = Textbook(data[column], k)
        centring = linalg.null_space(spline.rows(data[column]).mean(axis=0)[None])
        spread = np.cov(spline.on_grid @ centring, rowvar=False, bias=True)
        margins.append((spline.rows(data[column]) @ centring, centring.T @ spline.penalty @ centring, spread))
    (left, left_penalty, left_spread), (right, right_penalty, right_spread) = margins
    design = np.column_stack([np.ones(len(data)), (left[:, :, None] * right[:, None]).reshape(len(data), -1)])
    penalty = 2 * np.kron(left_penalty, right_spread) + 0.3 * np.kron(left_spread, right_penalty)
    priors = {"sigma": 1, "lambda(ti(x, z), x)": 2, "lambda(ti(x, z), z)": 0.3}
    found = fitted(data, "y ~ ti(x, z, k=[5, 6], bs=ps, double_penalty=false)", priors=priors)
    assert_allclose(found, posterior(design, linalg.block_diag(0, penalty), data.y, design), atol=1e-6)
    assert_allclose(found[:, 0].mean(), nestla.fit(data, "y ~ ti(x, z)").summary().fixed_effects[0]["estimate"])


def test_an_interaction_with_a_cyclic_margin_repeats():
    model = nestla.fit(simulated(), "y ~ ti(x, z, bs=[cc, cr], period=[1.5, None])")
    assert_allclose(model.predict(NEW).eta, model.predict(NEW.assign(x=NEW.x - 3)).eta, atol=1e-10)
    assert model.predict(NEW).eta.std() > 0.01


@pytest.mark.parametrize("group", ["h", "g"])  # a few levels join the dense border, and many do not
def test_factor_curves_are_a_mixed_model_whose_new_levels_follow_the_population(group):
    data = simulated()
    spline, levels = Textbook(data.x, 6), data[group].max() + 2
    new = pd.DataFrame({"x": [0.2, 0.9, 0.2, 0.9], group: [1, 2, levels - 1, levels - 1]})
    height, slope = np.array([np.ones(20_000), 12**0.5 * (spline.grid - 0.5)]) @ spline.on_grid / 20_000
    each = 3 * spline.penalty + 2 * np.outer(height, height) + 5 * np.outer(slope, slope)

    def design(rows):
        own = np.eye(levels)[rows[group]][:, :, None] * spline.rows(rows.x)[:, None]
        return np.column_stack([np.ones(len(rows)), rows.x, own.reshape(len(rows), -1)])

    expected = posterior(design(data), linalg.block_diag(0, 0, *[each] * levels), data.y, design(new))
    name = f"s(x, {group})"
    priors = {"sigma": 1, f"lambda({name})": 3, f"lambda({name}, null 1)": 2, f"lambda({name}, null 2)": 5}
    assert_allclose(fitted(data, f"y ~ x + s(x, {group}, bs=fs, k=6)", new, priors=priors), expected, atol=1e-6)


def test_rows_of_one_new_level_share_its_curve():
    data, new = simulated(), pd.DataFrame({"x": [0.3, 0.3, 0.3, 0.9], "h": [99, 99, 98, 98]})
    model = nestla.fit(data, "y ~ s(x) + s(x, h, bs='fs')")
    predicted, population = model.predict(new, interval=0.9), model.predict(new[["x"]], exclude="s(x, h, bs='fs')")
    assert_allclose(predicted.eta, population.eta)
    eta = model.sample(data, samples=10_000, method="laplace").predict_draws(new).eta
    assert_array_equal(eta[:, 0], eta[:, 1])
    assert np.corrcoef(eta[:, 0], eta[:, 2])[0, 1] < 0.4
    assert_allclose(eta.std(axis=0), predicted.effective_se, rtol=0.03)


@pytest.mark.parametrize("terms", EVERY_KIND)
def test_every_kind_is_summarised_sampled_and_saved(terms, tmp_path):
    data = simulated("poisson")
    model = nestla.fit(data, f"y ~ {terms}", family="poisson")
    predicted, loaded = model.predict(data, interval=0.9), nestla.load(model.save(tmp_path / "model"))
    assert_allclose(loaded.predict(data, interval=0.9), predicted, atol=1e-9)
    p_values = [[term["p_value"] for term in each.summary().smooth_terms] for each in (model, loaded)]
    assert_allclose(*p_values, rtol=1e-6)
    draws = model.sample(data, samples=200, chains=2, seed=1)
    assert len(set(draws.coefficient_names)) == draws.n_coeffs
    assert np.abs((draws.predict(data)["eta_mean"] - predicted.eta) / predicted.effective_se).max() < 0.6


@pytest.mark.parametrize("terms", EVERY_KIND)
@pytest.mark.parametrize(("scale", "shift"), [(1e9, 0), (1e-9, 0), (1, 1e6)])
def test_units_and_the_order_of_rows_do_not_matter(terms, scale, shift):
    data = simulated(rows=250)
    changed = data.assign(x=data.x * scale + shift, z=data.z * scale - shift)
    assert_allclose(fitted(changed[::-1], f"y ~ {terms}")[::-1], fitted(data, f"y ~ {terms}"), atol=1e-6)


@pytest.mark.parametrize("basis", ["cr", "tp"])
def test_few_values_shrink_the_basis(wave, basis):
    data = wave.assign(two=np.arange(60) % 2, three=np.arange(60) % 3)
    assert_allclose(fitted(data, f"y ~ s(two, bs={basis})"), fitted(data, "y ~ two"), atol=1e-6)
    assert nestla.fit(data, f"y ~ s(three, bs={basis})").summary().smooth_terms[0]["k"] == 3


def test_a_thin_plate_copes_with_degenerate_points(wave):
    data = wave.assign(twice=2 * wave.x, two=np.arange(60) % 2, other=np.arange(60) // 30, one=1.0)
    assert np.abs(fitted(data, "y ~ s(x, twice)") - fitted(data, "y ~ s(x)")).max() < 0.15
    assert nestla.fit(data, "y ~ s(two, other)").summary().smooth_terms[0]["k"] == 4
    with pytest.warns(UserWarning, match="'one' is the same in every row"):
        assert_allclose(fitted(data, "y ~ s(x, one)"), fitted(data, "y ~ s(x, bs=tp, k=30)"))
    with pytest.warns(UserWarning, match="'one' is the same in every row"):
        assert_allclose(fitted(data, "y ~ ti(x, one)"), fitted(data, "y ~ 1"))


def test_a_thin_plate_says_when_an_outlier_costs_it_its_basis(wave):
    with pytest.warns(UserWarning, match="Most values of 'x' are too close together"):
        nestla.fit(wave.assign(x=np.append(wave.x[1:], 1e9)), "y ~ s(x, bs=tp)")


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ("s(x, z, bs=cr)", r"write te\(x, z\)"),
        ("s(x, z, periodic=true)", r"write te\(x, z\)"),
        ("s(x, z, k=3)", "k must be above 3"),
        ("s(x, z, m=1)", "needs m=2 or more"),
        ("s(x, bs=tp, knots=4)", "'knots' is an option of P-splines"),
        ("s(x, bs=cr, m=3)", "always penalises curvature"),
        ("s(x, bs=fs)", "and then a factor"),
        ("s(f, x, bs=fs)", "'f' must hold numbers"),
        ("s(x, h, bs=fs, by=f)", "'f' must hold numbers"),
        ("te(x, h, bs=fs)", "Expected one of"),
    ],
)
def test_a_mistake_is_named(terms, message):
    with pytest.raises((nestla.FormulaError, nestla.CompilationError), match=message):
        nestla.fit(simulated(), f"y ~ {terms}")
