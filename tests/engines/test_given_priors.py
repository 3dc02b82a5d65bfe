"""Fits and draws under the priors that a user gives, against quadrature and importance sampling."""

import numpy as np
import pandas as pd
import pytest
import yaml
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats
from support import coefficients, simulated

import nestla
from nestla import LKJ, GaussianPrior, HalfNormal, HalfStudentT, Horseshoe, LaplacePrior, StudentTPrior

RUN = {"samples": 1500, "warmup": 100, "chains": 2}
SHARES = np.array([0.1, 0.3, 0.5, 0.7, 0.9])
ORACLES = {StudentTPrior(2, 0.2, 0.3): stats.t(2, 0.2, 0.3), LaplacePrior(0.4): stats.laplace(0, 0.4)}


def require_distribution(draws, points, log_weights, tolerance=0.04):
    """The weighted points have these shares below the draws' quantiles, in each column."""
    weights = special.softmax(log_weights)
    for drawn, exact in zip(np.transpose(draws), np.transpose(points), strict=True):
        assert_allclose(weights @ (exact[:, None] < np.quantile(drawn, SHARES)), SHARES, atol=tolerance)


def line(rows=12, slope=0.9):
    rng = np.random.default_rng(3)
    x = rng.normal(2, 1, rows)
    return pd.DataFrame({"x": x, "y": 1 + slope * x + rng.normal(size=rows)})


@pytest.mark.parametrize("prior", ORACLES)
@pytest.mark.parametrize("slope", [0, 0.9, 30])
def test_one_slope_has_its_exact_mean_and_marginal_likelihood(prior, slope):
    data = line(slope=slope)
    model, flat = (
        nestla.fit(data, "y ~ x", priors={"sigma": 1.0, "x": own}) for own in (prior, GaussianPrior(0, 1e-4))
    )
    x, values = data.x - data.x.mean(), np.linspace(-5, 35, 20_001)
    likelihood = np.exp(-0.5 * (x @ x) * (values - x @ data.y / (x @ x)) ** 2)
    exact, vague = likelihood * ORACLES[prior].pdf(values), likelihood * stats.norm(0, 100).pdf(values)
    assert_allclose(coefficients(model).estimate["x"], exact @ values / exact.sum(), atol=0.01)
    gain = model.log_marginal_likelihood - flat.log_marginal_likelihood
    assert_allclose(gain, np.log(exact.sum() / vague.sum()), atol=0.01)
    assert "scale-mixture approximation" in str(model.summary())


@pytest.mark.parametrize("prior", ORACLES)
def test_draws_of_a_poisson_regression_follow_quadrature(prior):
    data = pd.DataFrame({"x": [1, 1, 2, 2, 3, 3], "y": [0, 1, 0, 2, 5, 3]})
    points = np.random.default_rng(0).uniform([-8, -2], [4, 4], (400_000, 2))
    eta = points[:, :1] + points[:, 1:] * data.x.to_numpy()
    log_prior = stats.t(4, 0, 2).logpdf(points[:, 0]) + ORACLES[prior].logpdf(points[:, 1])
    model = nestla.fit(data, "y ~ x", family="poisson", priors={"Intercept": StudentTPrior(4, 0, 2), "slopes": prior})
    require_distribution(model.sample(data, **RUN).samples, points, log_prior + eta @ data.y - np.exp(eta).sum(axis=1))


def test_horseshoe_draws_follow_importance_sampling():
    rng = np.random.default_rng(1)
    x = rng.normal(size=(16, 3)) @ [[1, 0.5, 0], [0, 1, 0], [0, 0, 7]]
    data = pd.DataFrame(x, columns=list("abc")).assign(y=0.8 * x[:, 0] + rng.normal(size=16))
    model = nestla.fit(data, "y ~ a + b + c", priors={"slopes": Horseshoe(expected_nonzero=1), "sigma": 1.0})
    scales = 1 / 2 * data.y.std(ddof=0) / np.sqrt(16) / x.std(axis=0)
    points = scales * rng.normal(size=(400_000, 3)) * rng.standard_cauchy((400_000, 3))
    points *= rng.standard_cauchy((400_000, 1))
    x -= x.mean(axis=0)
    log_weights = points @ (x.T @ data.y) - 0.5 * np.vecdot(points @ (x.T @ x), points)
    require_distribution(model.sample(data, **RUN).samples[:, 1:], points, log_weights, 0.05)
    fixed = coefficients(model)[1:]
    assert_allclose((fixed.estimate - special.softmax(log_weights) @ points) / fixed.std_error, 0, atol=0.25)


def test_a_horseshoe_finds_a_few_signals_among_more_slopes_than_rows():
    rng = np.random.default_rng(0)
    x, truth = rng.normal(size=(60, 90)), np.append([3, -2, 2], np.zeros(87))
    data = pd.DataFrame(x).add_prefix("x").assign(y=x @ truth + rng.normal(size=60))
    model = nestla.fit(data, "y ~ " + " + ".join(data.columns[:-1]), priors={"slopes": Horseshoe(expected_nonzero=5)})
    assert_allclose(coefficients(model).estimate[1:], truth, atol=0.4)
    assert_allclose(model.hyperparameters["sigma"], 1, atol=0.3)


def test_a_horseshoe_that_was_fitted_to_noise_samples_a_table_with_a_signal():
    data = simulated(rows=60).assign(y=np.random.default_rng(0).normal(size=60))
    model = nestla.fit(data, "y ~ x + z", priors={"slopes": Horseshoe(1)})
    posterior = model.sample(data.eval("y = y + 200 * x"), hyperparameters="integrate", samples=200, warmup=50)
    assert posterior.ess > 100
    assert_allclose(np.median(posterior.hyperparameters["sigma"]), data.y.std(), rtol=0.05)


def test_sds_and_an_lkj_matrix_follow_importance_sampling():
    rng = np.random.default_rng(2)
    y = rng.multivariate_normal(np.zeros(3), [[1, 0.8, 0.3], [0.8, 1, -0.2], [0.3, -0.2, 1]], 6)
    data = pd.DataFrame({"g": np.repeat(range(6), 3), "f": list("abc") * 6, "y": y.ravel()})
    names = [f"sd(f[{level}]|g)" for level in "abc"]
    priors = dict(zip(names, [HalfNormal(1), HalfStudentT(4, 0.5), HalfNormal(2)], strict=True))
    model = nestla.fit(data, "y ~ 0 + (0 + f|g)", priors=priors | {"cor(g)": LKJ(1.5), "sigma": 0.5})
    # The correlations of a Wishart matrix with 2η + d - 1 degrees of freedom are LKJ(η).
    roots = rng.normal(size=(100_000, 3, 5))
    roots /= np.linalg.norm(roots, axis=2, keepdims=True)
    correlations = roots @ roots.mT
    sds = np.abs([rng.normal(size=100_000), 0.5 * rng.standard_t(4, 100_000), 2 * rng.normal(size=100_000)]).T
    points = np.column_stack([sds, correlations[:, *np.triu_indices(3, 1)]])
    marginal = correlations * sds[:, None] * sds[..., None] + 0.25 * np.eye(3)
    log_weights = -3 * np.linalg.slogdet(marginal)[1] - 0.5 * (np.linalg.inv(marginal) * (y.T @ y)).sum(axis=(1, 2))
    for prior_only in (False, True):
        run = RUN | {"samples": 1500 if prior_only else 3000}  # in six dimensions a third of the draws are effective
        drawn = model.sample(data, hyperparameters="integrate", prior_only=prior_only, **run).hyperparameters
        require_distribution(np.transpose(list(drawn.values())), points, log_weights * (not prior_only))


def test_a_uniform_lkj_prior_leaves_the_estimates_alone():
    rng = np.random.default_rng(0)
    data = simulated(rows=600, groups=30).eval("x = 2 * x - 1\nz = 2 * z - 1")
    effects = rng.multivariate_normal(np.zeros(3), 0.4 + 0.6 * np.eye(3), 30)[data.g]
    data["y"] += effects[:, 0] + effects[:, 1] * data.x + effects[:, 2] * data.z
    plain, uniform, firm = (
        pd.Series(nestla.fit(data, "y ~ x + z + (x + z|g)", priors=priors).hyperparameters)
        for priors in ({}, {"cor(1,x|g)": LKJ(1)}, {"cor(g)": LKJ(500)})
    )
    assert_allclose(uniform, plain, atol=0.005)
    assert firm.filter(like="cor").abs().max() < 0.03 < plain.filter(like="cor").abs().min()


def test_a_half_normal_on_a_precision_is_the_prior_of_its_sd():
    data, prior = simulated(groups=5), HalfNormal(0.1)
    effect = nestla.IID("g", "g", nestla.Hyperparameter("tau", 1, prior))
    declared = nestla.LGM("y", nestla.Gaussian(1.0), nestla.Fixed("1") + effect).fit(data)
    written = nestla.fit(data, "y ~ (1|g)", priors={"sd(1|g)": prior, "sigma": 1.0})
    assert_allclose(declared.hyperparameters["tau"] ** -0.5, written.hyperparameters["sd(1|g)"], rtol=1e-3)


def test_priors_come_from_documents_and_are_saved(tmp_path):
    data, path = simulated("poisson", groups=8), tmp_path / "model.yaml"
    priors = {"slopes": Horseshoe(1), "x": LaplacePrior(0.5), "Intercept": StudentTPrior(3, 1, 2)}
    written = {
        "slopes": {"type": "horseshoe", "expected_nonzero": 1},
        "x": {"type": "laplace", "scale": 0.5},
        "Intercept": {"type": "student_t", "df": 3, "location": 1, "scale": 2},
    }
    document = {"response": "y", "likelihood": "poisson", "predictor": {"fixed": "x + z + f"}, "priors": written}
    path.write_text(yaml.safe_dump(document))
    assert nestla.load_model(path).priors == priors
    declared = nestla.LGM("y", nestla.Poisson(), nestla.Fixed("x + z + f"), priors=priors).fit(data)
    assert_allclose(
        declared.mean, coefficients(nestla.fit(data, "y ~ x + z + f", family="poisson", priors=priors)).estimate
    )

    written |= {
        "cor(g)": {"type": "lkj", "eta": 2},
        "sd(1|g)": {"type": "half_normal", "scale": 1},
        "sd(x|g)": {"type": "half_student_t", "df": 3, "scale": 1},
    }
    path.write_text(yaml.safe_dump({"formula": "y ~ x + z + f + (x|g)", "family": "poisson", "priors": written}))
    model = nestla.load_model(path).fit(data)
    loaded = nestla.load(model.save(tmp_path / "model.npz"))
    assert str(loaded.summary()) == str(model.summary())
    assert "HalfStudentT(df=3" in str(model.summary())
    one, other = (each.sample(data, prior_only=True, samples=20).samples for each in (model, loaded))
    assert_array_equal(one, other)


@pytest.mark.parametrize(
    ("priors", "message"),
    [
        ({"slopes": HalfNormal(1)}, "prior of 'slopes' must be"),
        ({"slopes": Horseshoe(2)}, "expected_nonzero must be less than 2"),
        ({"sigma": Horseshoe(1)}, "'sigma' is a hyperparameter"),
        ({"sd(1|g)": LKJ(1)}, "is not one"),
        ({"cor(1,x|g)": HalfNormal(1)}, "can be negative"),
        ({"cor(1,x|g)": nestla.PCPrecision(1, 0.01)}, "can be negative"),
        ({"cor(1,x|g)": nestla.PCRange(1, 0.01)}, "can be negative"),
        ({"cor(g)": 0.3}, "can only have an LKJ prior"),
        ({"cor(g)": LKJ(1), "cor(1,x|g)": 0.3}, "covers a whole matrix"),
    ],
)
def test_a_prior_in_the_wrong_place_is_refused(priors, message):
    with pytest.raises(nestla.ModelValidationError, match=message):
        nestla.fit(simulated(), "y ~ x + z + (x|g)", priors=priors)


def test_a_prior_of_precisions_is_refused_for_a_share():
    data = simulated().assign(area=lambda table: np.arange(len(table)) % 3)
    graphs, priors = {"map": [(0, 1), (1, 2)]}, {"phi(bym2(area))": nestla.PCPrecision(1, 0.01)}
    with pytest.raises(nestla.ModelValidationError, match="cannot exceed 1"):
        nestla.fit(data, "y ~ bym2(area, graph=map)", graphs=graphs, priors=priors)
