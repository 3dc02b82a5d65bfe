"""Several responses that share terms, against dense algebra, quadrature and fits of their stacked rows."""

import pickle

import numpy as np
import pandas as pd
import pytest
from dense import ar1_covariance, besag_covariance, lattice
from matplotlib import pyplot
from numpy.testing import assert_allclose
from pytest import approx
from scipy import linalg
from support import central_difference, require_exact_gradient, simulated

import nestla
from nestla import Submodel, fit_joint
from nestla.engines.laplace.reml import marginal_objective
from nestla.engines.laplace.space import Chart, Space
from nestla.numerics.runtime.threads import running

GRAPH = lattice(3, 4)


def two_outcomes():
    """Some ids have rows only in the second table."""
    rng = np.random.default_rng(110)
    u, tables = rng.normal(size=(2, 80)), []
    for n, mean, slope, effect, sigma in [(300, 1, 0.5, u[0], 0.6), (200, -2, 1, 0.9 * u[0] + 0.7 * u[1], 1.2)]:
        who, x = rng.integers(80, size=n), rng.normal(size=n)
        y = mean + slope * x + effect[who] + sigma * rng.normal(size=n)
        tables.append(pd.DataFrame({"id": who, "x": x, "y": y}))
    return tables


def pair(family="gaussian", rows=90):
    """Two tables whose responses have the same curve in x, and the same effects of the twelve groups g."""
    whole = simulated(family, 2 * rows, groups=12)
    first = simulated("gaussian", 2 * rows, groups=12)[:rows]
    return first, whole[rows:].assign(visit=lambda d: d.groupby("h").cumcount(), event=lambda d: (d.w > 1) * 1)


def assert_estimates(model, oracle, within, errors):
    """`oracle` maps names to an estimate and its standard error. `within` is in standard errors."""
    found = model.coefficients()
    for name, (estimate, error) in oracle.items():
        assert found.estimate[name] == approx(estimate, abs=within * error), name
        assert found.std_error[name] == approx(error, rel=errors), name


def test_tagged_intercepts_match_dense_reml_of_the_stacked_rows():
    joint = fit_joint(
        {key: Submodel(table, "y ~ x + (1|p|id)") for key, table in zip("ab", two_outcomes(), strict=True)}
    )
    assert_estimates(joint["a"], {"Intercept": (1.01438, 0.11541), "x": (0.572935, 0.0349795)}, 1e-3, 1e-3)
    assert_estimates(joint["b"], {"Intercept": (-2.11412, 0.128234), "x": (0.950032, 0.104145)}, 1e-3, 1e-3)
    assert joint.hyperparameters["cor(a:1,b:1|id)"] == approx(0.848462, rel=1e-3)


def test_a_copy_matches_dense_reml_of_the_stacked_rows():
    a, b = two_outcomes()
    joint = fit_joint({"a": Submodel(a, "y ~ x + (1|id)"), "b": Submodel(b, "y ~ x + copy(a, (1|id))")})
    assert_estimates(joint["a"], {"Intercept": (1.01153, 0.115342), "x": (0.572452, 0.0350069)}, 1e-3, 0.01)
    assert_estimates(joint["b"], {"Intercept": (-2.11413, 0.121641), "x": (0.923849, 0.104614)}, 1e-3, 0.01)
    assert joint.hyperparameters["b:copy(a, (1|id))"] == approx(0.652741, rel=1e-3)
    assert joint["b"].hyperparameters.keys() == {"sigma", "copy(a, (1|id))"}
    assert len(joint["a"].random_effects("id")) == len({*a.id, *b.id}) > a.id.nunique()


def test_a_marker_and_survival_match_maximum_likelihood_by_quadrature():
    """The oracle is adaptive Gauss-Hermite quadrature with 30 nodes."""
    rng = np.random.default_rng(111)
    u, treated = rng.normal(size=400), rng.integers(2, size=400)
    life = (rng.exponential(size=400) / np.exp(-2 - 0.5 * treated + 0.8 * u)) ** (1 / 1.4)
    patients = {"id": np.arange(400), "treated": treated, "years": life.clip(max=6), "dead": (life < 6) * 1}
    who, visit = np.nonzero(np.arange(12) / 2 < life[:, None])
    visits = {"id": who, "t": visit / 2, "y": 2 + 0.15 * visit + u[who] + rng.normal(0, 0.5, who.size)}
    death = Submodel(patients, "Surv(years, dead) ~ treated + copy(marker, (1|id))", survival_likelihood="weibull")
    joint = fit_joint({"marker": Submodel(visits, "y ~ t + (1|id)"), "death": death})
    assert_estimates(joint["marker"], {"Intercept": (2.02571, 0.0516475), "t": (0.305016, 0.00608074)}, 0.1, 0.02)
    assert_estimates(joint["death"], {"treated": (-0.544735, 0.122629)}, 0.1, 0.02)
    (copy,) = joint.summary().copies
    assert (copy["estimate"], copy["std_error"]) == approx((0.719001, 0.0697082), rel=0.02)
    assert joint.hyperparameters["death:alpha"] == approx(1.45606, abs=0.2 * 0.0741211)


def restricted(a, b, covariance):
    """The restricted log-likelihood of the stacked rows up to a constant, and their fixed effects."""
    design = linalg.block_diag(*(np.column_stack([np.ones(len(d)), d.x]) for d in (a, b)))
    y, solved = np.append(a.y, b.y), np.linalg.solve(covariance, design)
    fixed = np.linalg.solve(information := design.T @ solved, solved.T @ y)
    squares = (y - design @ fixed) @ np.linalg.solve(covariance, y)
    return -0.5 * (squares + np.linalg.slogdet(covariance)[1] + np.linalg.slogdet(information)[1]), fixed


@pytest.mark.parametrize(
    ("term", "name", "held", "among_levels"),
    [
        ("(1|g)", "1|g", {}, np.eye(12)),
        ("ar1(g)", "ar1(g)", {"rho(ar1(g))": 0.6}, ar1_covariance(12, 0.6)),
        ("besag(g, graph=map)", "besag(g)", {}, besag_covariance(GRAPH)),
    ],
)
def test_the_likelihood_of_a_copy_is_that_of_a_dense_construction(term, name, held, among_levels):
    (a, b), found, expected = pair(), [], []
    levels, is_second = np.append(a.g, b.g), np.arange(180) >= 90
    for sd, multiplier, sigmas in [(0.5, -0.8, (0.6, 0.9)), (0.9, 1.7, (0.8, 0.5))]:
        first = Submodel(a, f"y ~ x + {term}", graphs={"map": GRAPH}, priors={f"sd({name})": sd, **held})
        second = Submodel(b, f"y ~ x + copy(a, {term}, scale={multiplier})")
        joint = fit_joint({"a": first, "b": second}, priors=dict(zip(("a:sigma", "b:sigma"), sigmas, strict=True)))
        loadings = sd * np.where(is_second, multiplier, 1)
        shared = among_levels[np.ix_(levels, levels)] * np.outer(loadings, loadings)
        value, fixed = restricted(a, b, shared + np.diag(np.square(sigmas).repeat(90)))
        assert_allclose(np.concatenate([own.coefficients().estimate for own in joint.values()]), fixed, atol=1e-5)
        assert joint.summary().copies[0]["estimate"] == multiplier
        found, expected = [*found, joint.log_marginal_likelihood], [*expected, value]
    assert np.diff(found) == approx(np.diff(expected), abs=1e-4)


def test_a_bivariate_meta_analysis_maximises_the_dense_likelihood(rng):
    effects, se = rng.multivariate_normal([0, 0], [[1, -0.3], [-0.3, 0.5]], 30).T, rng.uniform(0.2, 0.6, (2, 30))
    a, b = (
        pd.DataFrame({"study": range(30), "x": rng.normal(size=30), "se": own, "y": rng.normal(effect, own)})
        for effect, own in zip(effects, se, strict=True)
    )
    joint = fit_joint(
        {"a": Submodel(a, "y ~ x + (1|p|study)", known_sd="se"), "b": Submodel(b, "y ~ x + (1|p|study)", known_sd="se")}
    )
    found = np.array([joint.hyperparameters[name] for name in ("a:sd(1|study)", "b:sd(1|study)", "cor(a:1,b:1|study)")])

    def likelihood(first, second, rho):
        between = [[first**2, rho * first * second], [rho * first * second, second**2]]
        return restricted(a, b, np.kron(between, np.eye(30)) + np.diag(se.ravel() ** 2))[0]

    assert_allclose([central_difference(lambda h, e=e: likelihood(*found + h * e)) for e in np.eye(3)], 0, atol=5e-3)


@pytest.mark.parametrize("term", ["s(x, k=8)", "matern(x, z, mesh=6)"])
def test_a_copied_smooth_or_field_is_that_of_the_stacked_rows(term):
    """Doubling the second response doubles its multiplier and its noise, and changes nothing else."""
    a, b = pair()
    rows = pd.concat([a.assign(part="a"), b.assign(part="b")])
    stacked = nestla.fit(rows, f"y ~ part + {term}", priors={"sigma": 0.6})
    held = (
        {f"a:{name}": value for name, value in stacked.hyperparameters.items()}
        if "matern" in term
        else {"a:sigma": 0.6}
    )
    submodels = {"a": Submodel(a, f"y ~ {term}"), "b": Submodel(b, f"I(2 * y) ~ copy(a, {term}, scale=2)")}
    joint = fit_joint(submodels, priors=held | {"b:sigma": 1.2})
    expected = stacked.predict(b.assign(part="b"))["mean"]
    assert_allclose(joint["b"].predict(b)["mean"], 2 * expected, atol=1e-3)


@pytest.mark.parametrize(
    ("first", "second", "family", "options"),
    [
        ("s(x, k=6) + (1|g)", "copy(a, s(x, k=6)) + copy(a, (1|g))", "poisson", {}),
        ("(1|g)", "copy(a, (1|g))", "gaussian", {"noise_formula": "copy(a, (1|g))"}),
        ("ar1(t)", "copy(a, ar1(t))", "gaussian", {"correlation": "ar1(visit|h)"}),
        ("(1 + z|p|g)", "(1|p|g) + s(x, k=6)", "gamma", {}),
    ],
)
def test_the_gradient_is_exact(first, second, family, options):
    a, b = pair(family)
    joint = fit_joint({"a": Submodel(a, f"y ~ {first}"), "b": Submodel(b, f"y ~ {second}", family=family, **options)})
    require_exact_gradient(joint._fit)


def test_the_gradient_is_exact_with_quadrature():
    a, b = (simulated(family, 160, groups=60) for family in ("gaussian", "binomial"))
    whole = fit_joint({"a": Submodel(a, "y ~ x + (1|g)"), "b": Submodel(b, "y ~ x + copy(a, (1|g))")})._fit
    with running(1):
        objective, chart = (
            marginal_objective(whole.problem, whole.mode),
            Chart(Space(whole.problem.parameters), whole.theta + 0.4),
        )

        def at(step):
            return objective.derivatives(objective.mode(chart.moved(step), whole.mode.x, 1e-14))

        expected = [central_difference(lambda h, e=e: at(h * e).value) for e in np.eye(3)]
        here = at(np.zeros(3))
    # As with one response, how the fixed effects move with θ is known only roughly. So the unit is a standard error.
    errors = ((here.gradient + here.omitted) @ chart.jacobian - expected) / np.sqrt(here.curvature.diagonal())
    assert_allclose(errors, 0, atol=0.01)


@pytest.fixture(scope="module")
def counts():
    a, b = pair("poisson")
    second = Submodel(b, "y ~ f + copy(a, s(x, k=8)) + copy(a, (1|g))", family="poisson")
    return fit_joint({"a": Submodel(a, "y ~ z + s(x, k=8) + (1|g)"), "b": second}), a, b


def test_a_submodel_answers_as_a_model_does(counts):
    joint, _, b = counts
    model, grid = joint["b"], b[:5]
    multiplier = model.hyperparameters["copy(a, s(x))"]
    original, copy = joint["a"].term_effects("s(x)", at=grid), model.term_effects("copy(a, s(x))", at=grid)
    assert_allclose(copy.estimate, multiplier * original.estimate)
    whole, without = (model.predict(grid, exclude=terms).eta for terms in ((), "copy(a, s(x))"))
    assert_allclose(whole - without, copy.estimate)
    found = model.predict(grid, interval=0.9, observation=True)
    assert (found.y_upper >= model.quantiles(grid, 0.5)["0.5"]).all()
    assert_allclose(
        model.simulate(grid, 4000, seed=1).mean(axis=0),
        model.average(grid, by="x").set_index("x").estimate[grid.x],
        rtol=0.1,
    )
    assert model.contrast(b.assign(f="b"), b.assign(f="a"), kind="ratio").estimate.item() == approx(
        model.coefficients(True).estimate["f[T.b]"], rel=0.02
    )
    assert len(model.means("f")) == len(model.comparisons("f")) == 3
    assert 0 < model.r_squared["marginal"] < model.r_squared["conditional"] < 1
    assert np.corrcoef(model.residuals(seed=1), b.y - model.predict(b)["mean"])[0, 1] > 0.9
    assert np.isfinite([model.criteria.waic, *model.anova().p_value, joint.aic]).all()
    assert "dispersion" in str(model.check()).lower()
    assert len(model.plot().axes) == 3
    pyplot.close("all")
    with pytest.raises(nestla.UnsupportedEngineError, match="likelihood of 'b' alone"):
        _ = model.aic
    with pytest.raises(TypeError, match=r"joint models by their aic.*a\['a'\]"):
        nestla.compare(joint, joint)


def test_a_new_level_has_the_variance_of_the_original_times_the_square_of_the_multiplier(counts):
    joint, _, b = counts
    with pytest.warns(nestla.NestlaWarning, match="New levels of 'g'"):
        new = joint["b"].predict(b[:1].assign(g=99), interval=0.95)
    without = joint["b"].predict(b[:1], interval=0.95, exclude="copy(a, (1|g))")
    sd = joint.hyperparameters["a:sd(1|g)"] * joint.hyperparameters["b:copy(a, (1|g))"]
    assert (new.effective_se**2 - without.effective_se**2).item() == approx(sd**2, rel=1e-3)


def test_saving_keeps_the_answers(counts, tmp_path):
    joint, a, b = counts
    loaded = nestla.load(joint.save(tmp_path / "joint.npz"))
    assert (str(loaded.summary()), loaded.aic) == (str(joint.summary()), joint.aic)
    for model in (
        loaded["b"],
        nestla.load(joint["b"].save(tmp_path / "b.npz")),
        pickle.loads(pickle.dumps(joint))["b"],
    ):
        assert_allclose(model.predict(b, interval=0.9), joint["b"].predict(b, interval=0.9), rtol=1e-7)
    with pytest.raises(nestla.DataContractError, match="needs those of 'a'"):
        loaded.sample({"b": b})
    assert loaded.sample({"a": a, "b": b}, method="laplace", samples=10, chains=2).n_draws == 20


def test_draws_and_integration_give_the_multipliers_exact_posterior(tmp_path):
    """With the variances known it has one dimension, and follows from the dense likelihood and its prior."""
    (a, b), name = pair(), "b:copy(a, (1|g))"
    submodels = {"a": Submodel(a, "y ~ x + (1|g)"), "b": Submodel(b, "y ~ x + copy(a, (1|g))")}
    priors = {"a:sigma": 1.2, "b:sigma": 0.8, "a:sd(1|g)": 0.4, name: nestla.GaussianPrior(0.5, 1)}
    grid, levels = np.linspace(-3, 4, 71), np.append(a.g, b.g)
    loadings, noise = (0.4 * np.repeat([1, value], 90) for value in grid), np.diag(np.repeat([1.2, 0.8], 90) ** 2)
    logs = np.array([restricted(a, b, (levels == levels[:, None]) * np.outer(own, own) + noise)[0] for own in loadings])
    weights = np.exp(logs - logs.max() - 0.5 * (grid - 0.5) ** 2)
    mean, sd = np.average(grid, weights=weights), np.cov(grid, aweights=weights, ddof=0) ** 0.5

    marginal = fit_joint(submodels, priors=priors, hyperparameters="integrate").hyperparameter_marginals()[name]
    assert (marginal.mean.item(), marginal.std.item()) == approx((mean, sd), abs=0.1 * sd)
    draws = fit_joint(submodels, priors=priors).sample(samples=1000, warmup=200, chains=2)
    assert (draws.hyperparameters[name].mean(), draws.hyperparameters[name].std()) == approx((mean, sd), abs=0.15 * sd)
    loaded = nestla.load_posterior(draws.save(tmp_path / "draws.npz"))
    assert_allclose(loaded["b"].predict(b[:3])["mean"], draws["b"].predict(b[:3])["mean"])
    assert_allclose(draws["b:x"], draws["b"]["x"])


def test_sampling_holds_the_noise_while_it_draws_a_multiplier_and_a_shape():
    a, b = pair("gamma")
    death = Submodel(b, "Surv(y, event) ~ copy(a, (1|g))", survival_likelihood="weibull")
    draws = fit_joint({"a": Submodel(a, "y ~ (1|g)"), "b": death}).sample(samples=200, warmup=100, chains=2)
    assert draws.hyperparameters.keys() == {"b:alpha", "b:copy(a, (1|g))"}


def test_a_tag_correlates_the_effects_of_two_predictors_of_one_response(rng):
    g, effect = np.arange(400) // 10, rng.normal(size=(2, 40))
    table = {"g": g, "y": rng.normal(effect[0, g], np.exp(0.4 * effect[0, g] + 0.3 * effect[1, g]))}
    model = nestla.fit(table, "y ~ (1|p|g)", noise_formula="(1|p|g)")
    assert model.hyperparameters["cor(1,scale:1|g)"] == approx(0.8, abs=0.15)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ copy(c, (1|g))", "In the submodel 'b'.*no submodel 'c' to copy from"),
        ("y ~ copy(a, (1|h))", r"The submodel 'a' has no term '\(1 \| h\)' to copy. Did you mean"),
        ("y ~ copy(a, x)", "'x' is a fixed effect of 'a'"),
        ("y ~ copy(a)", "takes the name of a submodel and one of its terms"),
        ("y ~ copy(a, (1|g), scale=0)", "adds nothing"),
        ("y ~ (1|g) + copy(b, (1|g))", "in this formula already"),
        ("y ~ (1|p|g)", "the tag 'p' but different groupings"),
        ("y ~ copy(a, (1|p|f))", "'f' holds labels in the table of 'a', but numbers in that of 'b'"),
        ("y ~ copy(a, s(z))", "In the submodel 'b'.*'z'"),
    ],
)
def test_a_mistake_is_refused_in_the_users_names(formula, message):
    a, b = pair(rows=30)
    with pytest.raises(nestla.NestlaError, match=f"(?s){message}"):
        fit_joint(
            {
                "a": Submodel(a, "y ~ x + s(z, k=5) + (1|g) + (1|p|f)"),
                "b": Submodel(b.assign(f=b.h).drop(columns="z"), formula),
            }
        )


def test_what_belongs_to_another_call_is_refused():
    a, _ = pair(rows=30)
    with pytest.raises(nestla.NestlaError, match=r"needs nestla\.fit_joint"):
        nestla.fit(a, "y ~ copy(a, (1|g))")
    with pytest.raises(TypeError, match="one for the whole model"):
        Submodel(a, "y ~ x", hyperparameters="integrate")
    with pytest.raises(nestla.NestlaError, match="b:sigma"):
        fit_joint({"a": Submodel(a, "y ~ x")}, priors={"b:sigma": 1})


def test_a_loaded_survival_submodel_keeps_its_concordance(tmp_path):
    a, b = pair("gamma")
    death = Submodel(b, "Surv(y, event) ~ x + copy(a, (1|g))", survival_likelihood="weibull")
    joint = fit_joint({"a": Submodel(a, "y ~ (1|g)"), "b": death})
    assert nestla.load(joint.save(tmp_path / "joint.npz"))["b"].concordance == approx(joint["b"].concordance)
