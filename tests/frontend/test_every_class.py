"""All twelve classes, through everything that a user does with one."""

import pickle

import numpy as np
import pytest
from class_data import CLASSES, covered
from numpy.testing import assert_allclose
from support import coefficients, require_exact_gradient

import nestla

BY_NUTS = {"standard", "link wiggle", "royston-parmar", "weibull", "survival marginal-slope"}
MODEL_CLASSES = {
    "link wiggle": "standard", "royston-parmar": "survival", "weibull": "survival", "latent": "latent survival",
    "latent-binary": "latent binary",
}  # fmt: skip


@pytest.fixture(scope="module", params=CLASSES)
def case(request):
    simulation = CLASSES[request.param]
    table = simulation.table(700, 2)
    return (
        request.param,
        simulation,
        table,
        nestla.fit(table, simulation.formula("w + s(x, k=6)"), **simulation.options),
    )


def eta_and_error(model, table):
    predicted = model.predict(table, interval=0.95)
    if isinstance(predicted, nestla.SurvivalPrediction):
        return np.array([predicted.linear_predictor, predicted.eta_se])
    return np.array([predicted["eta"], predicted["effective_se"]])


def test_it_recovers_the_truth(case):
    name, simulation, _, model = case
    assert model.model_class == model.summary().model_class == MODEL_CLASSES.get(name, name)
    assert "s(x)" in str(model.summary())
    if simulation.slope:
        slope = coefficients(model).loc["w"]
        assert abs(slope.estimate - simulation.slope) < 3 * slope.std_error < 0.6 * simulation.slope


@pytest.mark.parametrize("name", CLASSES)
def test_its_limits_cover_the_truth(name):
    """The rows of one table miss together, so coverage is averaged over 60 tables, to a standard error near 0.013.

    The 80% limits are 95% limits with errors a third too small. The same bound must reject those, which shows that the
    test can fail, and that the errors are not too large either.
    """
    simulation, shares = CLASSES[name], []
    tables = simulation.table(60 * 500, 3)
    for _, table in tables.groupby(tables.index // 500):
        model = nestla.fit(table, simulation.formula("w + s(x, k=8)"), **simulation.options)
        shares.append([covered(simulation, model, table[:40], level) for level in (0.95, 0.8)])
    right, too_narrow = np.mean(shares, axis=0)
    assert too_narrow < 0.88 < right


def test_it_survives_saving_and_pickling(case, tmp_path):
    *_, table, model = case
    for copy in (nestla.load(model.save(tmp_path / "model")), pickle.loads(pickle.dumps(model))):
        assert_allclose(eta_and_error(copy, table[:20]), eta_and_error(model, table[:20]), rtol=1e-7, atol=1e-9)
        assert str(copy.summary()) == str(model.summary())


@pytest.mark.filterwarnings("ignore:The posterior is far")  # Pareto k is too noisy at so few draws
def test_both_samplers_agree_with_the_fit(case, tmp_path):
    name, simulation, table, model = case
    settings, (eta, error) = {"samples": 400, "warmup": 150}, eta_and_error(model, table[:8])
    default = model.sample(table, **settings)
    assert default.method == ("nuts" if name in BY_NUTS else "laplace")
    other = model.sample(table, method="laplace" if default.is_exact else "nuts", **settings)
    for posterior in (default, nestla.load_posterior(other.save(tmp_path / "draws"))):
        assert posterior.coefficient_names == tuple(coefficients(model).index)
        assert abs(posterior["w"].mean() - coefficients(model).estimate["w"]) < 0.6 * posterior["w"].std()
        draws, summary = posterior.predict_draws(table[:8]), posterior.predict(table[:8])
        assert_allclose(summary["mean"], draws.mean.mean(axis=0))
        assert (np.abs(summary["eta_mean"] - eta) < 0.7 * error).all()
        assert_allclose(draws.eta.std(axis=0), error, rtol=0.35)
        if simulation.is_survival:
            assert_allclose(
                summary["mean"], model.predict(table[:8]).survival_at(table.exit[:8]).diagonal(), atol=0.025
            )


def test_the_gradient_of_its_log_marginal_likelihood_is_exact(case):
    require_exact_gradient(case[-1]._fit)


def test_it_integrates_to_nearly_the_same_answer(case):
    _, simulation, table, model = case
    integrated = nestla.fit(table, model.formula, hyperparameters="integrate", **simulation.options)
    (eta, error), (mean, sd) = (eta_and_error(each, table[:40]) for each in (model, integrated))
    assert np.median(np.abs(mean - eta) / error) < 0.5
    assert np.median(sd / error) == pytest.approx(1, abs=0.15)


def test_frequencies_repeat_rows_in_any_order(case):
    _, simulation, table, _ = case
    table = table[:250].assign(n=np.arange(250) % 3)
    counted = nestla.fit(table, simulation.formula("w + x"), frequencies="n", **simulation.options)
    repeated = nestla.fit(table.loc[table.index.repeat(table.n)][::-1], counted.formula, **simulation.options)
    assert_allclose(eta_and_error(counted, table), eta_and_error(repeated, table), atol=2e-4)


def test_simulated_responses_follow_the_truth(case):
    _, simulation, table, model = case
    draws = model.simulate(table[:300], 20, seed=1)
    above = simulation.law(0.0 * table.x[:300].to_numpy() + 0.7 * (not simulation.is_binary), table[:300])
    assert (draws > 0.7).mean() == pytest.approx(above.mean(), abs=0.06)
