"""The further families as a user meets them: their errors, and what can be done with a fit."""

import numpy as np
import pandas as pd
import pytest
from null_sweep import run_null_case
from numpy.testing import assert_allclose
from support import FURTHER_RESPONSES, simulated

import nestla
from nestla.families.base import Moments, Observations


@pytest.mark.parametrize(
    ("family", "value", "remedy"),
    [
        ("hurdle-poisson", 2.5, "quasipoisson"),
        ("com-poisson", -1, "gaussian"),
        ("hurdle-gamma", -1, "gaussian"),
        ("lognormal", 0, "hurdle-lognormal"),
        ("beta", 0, "ordered-beta"),
        ("ordered-beta", 3, "beta-binomial"),
        ("quasibinomial", 3, "quasipoisson"),
    ],
)
def test_a_response_outside_the_support_names_its_column_its_row_and_a_family(family, value, remedy):
    data = simulated(family).astype({"y": float}).rename(columns={"y": "seen"})
    data.loc[17, "seen"] = value
    with pytest.raises(nestla.DataContractError, match=rf"'seen'.* in row 17\).*{remedy}"):
        nestla.fit(data, "seen ~ x", family=family)


@pytest.mark.parametrize("kind", [nestla.Binomial, nestla.BetaBinomial, nestla.QuasiBinomial])
@pytest.mark.parametrize("trials", [5, np.ones(3)])
def test_trials_must_name_a_column(kind, trials):
    with pytest.raises(nestla.NestlaError, match="trials, the name of a column"):
        kind(trials=trials)


@pytest.mark.parametrize("levels", ["abc", 3, [1, 1], {"low", "high"}, np.eye(2), [[1], [2]]])
def test_levels_must_be_in_order_and_distinct(levels):
    with pytest.raises(nestla.ModelValidationError, match="list without repeats"):
        nestla.Ordinal(levels)


def test_levels_may_come_from_an_iterator():
    assert nestla.Ordinal(reversed("abc")).levels == ("c", "b", "a")


def test_reversed_ends_and_truncated_responses_name_their_row():
    data = simulated("gamma").eval("top = y + 1")
    data.loc[17, ["y", "top"]] = 0, -1
    with pytest.raises(nestla.DataContractError, match=r"Interval\(y, top\).*row 17.*lower end comes first"):
        nestla.fit(data, "Interval(y, top) ~ x")
    with pytest.raises(nestla.DataContractError, match=r"in \(0, inf\].*'y'.*row 17.*hurdle"):
        nestla.fit(data, "y ~ x", truncation=(0, None))


@pytest.mark.parametrize("family", FURTHER_RESPONSES)
def test_a_saved_fit_predicts_the_same_and_its_quantiles_are_those_of_its_simulations(family, tmp_path):
    data = simulated(family, rows=120).assign(n=12)
    model = nestla.fit(data, "y ~ x", family=family, trials="n" if family == "beta-binomial" else None)
    loaded, new = nestla.load(model.save(tmp_path / "model")), data[:3]
    assert_allclose(loaded.predict(new, interval=0.9), model.predict(new, interval=0.9))
    if family == "multinomial":
        with pytest.raises(nestla.NestlaError, match="order"):
            loaded.quantiles(new, [0.7])
        return
    quantiles, draws = np.asarray(loaded.quantiles(new, [0.7])).ravel(), np.asarray(model.simulate(new, 2000, seed=0))
    assert ((draws < quantiles).mean(axis=0) < 0.74).all() and ((draws <= quantiles).mean(axis=0) > 0.66).all()


def test_a_loss_is_not_compared_as_a_likelihood():
    data = simulated("quasipoisson")
    models = [nestla.fit(data, formula, family="quasipoisson") for formula in ("y ~ x", "y ~ x + z")]
    with pytest.raises(nestla.UnsupportedEngineError, match="needs a likelihood"):
        nestla.compare(*models)


@pytest.mark.parametrize("predictor", [-0.5, -1.0, -3.0])
def test_a_predicted_shape_cannot_reward_a_maximum_beyond_the_upper_end(predictor):
    family = nestla.GEV()
    shape = family.auxiliary_from(family.auxiliaries[-1], np.array(predictor), Moments(0.0, 1.0, 1.0))
    assert_allclose(shape, max(predictor, -0.95), atol=0.005)
    assert family.log_density(Observations(np.array([5.0])), 0.0, 1.0, shape) < -100


def test_a_quantile_counts_frequencies_as_repeated_rows():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {"x": (x := rng.normal(size=150)), "y": x + rng.gamma(2, size=150), "n": rng.integers(1, 4, 150)}
    )
    counted, repeated = (
        nestla.fit(rows, "y ~ x", family=nestla.Quantile(0.8), **options).coefficients()
        for rows, options in [(table, {"frequencies": "n"}), (table.loc[table.index.repeat(table.n)], {})]
    )
    assert_allclose(counted[["estimate", "std_error"]], repeated[["estimate", "std_error"]], rtol=1e-6)


def test_intervals_of_ordinal_levels_may_run_downwards():
    rng = np.random.default_rng(0)
    y = np.digitize((x := rng.normal(size=200)) + rng.logistic(size=200), [-1, 0, 1]) + 1
    table = pd.DataFrame({"x": x, "low": y, "high": np.where(np.arange(200) % 3, y, np.minimum(y + 1, 4))})
    up, down = (
        nestla.fit(table, "Interval(low, high) ~ x", family=nestla.Ordinal(levels=levels)).coefficients().estimate["x"]
        for levels in ([1, 2, 3, 4], [4, 3, 2, 1])
    )
    assert down == pytest.approx(-up, rel=1e-5)


@pytest.mark.filterwarnings("ignore::nestla.NestlaWarning")
@pytest.mark.parametrize(
    ("family", "seed"), [("shash", 197), ("gev", 49), ("gev", 187), ("gev", 247), ("gev", 204), ("hurdle-gamma", 182)]
)
def test_shapes_settle_beside_many_random_effects_and_null_effects_stay_null(family, seed):
    outcome = run_null_case(f"null-sweep/families/{family}", seed)
    assert not outcome.failures
    assert outcome.least_p_value > 1e-3
