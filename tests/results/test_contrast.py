import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from support import RESPONSES, coefficients, simulated

import nestla
from nestla import NestlaError, NestlaWarning

LIMITS = ["estimate", "ci_lower", "ci_upper"]


@pytest.mark.parametrize(
    ("family", "hyperparameters"), [("binomial", "optimize"), ("poisson", "optimize"), ("poisson", "integrate")]
)
def test_the_interval_is_that_of_exact_posterior_draws(family, hyperparameters):
    data = simulated(family, 800)
    model = nestla.fit(data, "y ~ z + s(x, k=8) + (1|h)", family=family, hyperparameters=hyperparameters)
    posterior = model.sample(data, samples=2000, warmup=200, chains=2)
    tables = data[:200].assign(z=1.0, x=0.3), data[:200].assign(z=0.0)
    a, b = (posterior.predict_draws(table).mean.mean(axis=1) for table in tables)
    for kind, draws in {"difference": a - b, "ratio": a / b}.items():
        found = model.contrast(*tables, kind=kind).loc["mean"]
        # The mode of a logistic model is a little short of its mean, and the draws have an error of 0.05.
        assert_allclose(found[LIMITS], np.quantile(draws, [0.5, 0.025, 0.975]), atol=0.2 * draws.std())
        assert found.std_error == pytest.approx(draws.std(), rel=0.05)


def test_a_rate_ratio_and_a_slope_are_their_coefficients():
    data = simulated("poisson")
    for family, kind, step, read in (
        ("poisson", "ratio", 1, np.exp),
        ("gaussian", "difference", 1e-4, lambda b: b / 1e4),
    ):
        model = nestla.fit(data, "y ~ z + s(x) + (1|h)", family=family)
        estimate, error = coefficients(model).loc["z", ["estimate", "std_error"]]
        found = model.contrast(data.assign(z=data.z + step), data, kind=kind, level=0.9)
        assert_allclose(
            found.loc["mean", LIMITS], read(estimate + error * np.array([0, -1.644854, 1.644854])), rtol=1e-4
        )


@pytest.mark.parametrize("hyperparameters", ["optimize", "integrate"])
@pytest.mark.parametrize("family", RESPONSES)
def test_the_averages_are_those_of_the_predictions(family, hyperparameters):
    data = simulated(family, 200)
    model = nestla.fit(data, "y ~ x + (1|h)", family=family, hyperparameters=hyperparameters)
    found = model.contrast(data[:50], data.assign(x=0.9), weights="w")
    for column, table in {"mean_a": data[:50], "mean_b": data.assign(x=0.9)}.items():
        assert_allclose(found[column], np.average(model.predict(table)[found.index], 0, table.w))
    assert ((found.ci_lower < found.estimate) & (found.estimate < found.ci_upper)).all()


def test_a_new_group_cancels_only_if_both_tables_share_it(tmp_path):
    model = nestla.load(nestla.fit(simulated(), "y ~ x + (1|h)").save(tmp_path / "model"))
    slope, sd = coefficients(model).std_error["x"], model.hyperparameters["sd(1|h)"]
    for other, error in (("new", slope), ("another", np.sqrt(slope**2 + 2 * sd**2))):
        found = model.contrast([{"x": 1, "h": "new"}], {"x": [0], "h": [other]})
        assert found.std_error.item() == pytest.approx(error, rel=1e-3)
    assert model.contrast({"x": [1]}, {"x": [0]}, exclude="(1|h)").std_error.item() == pytest.approx(slope, rel=1e-3)


def test_frequencies_and_missing_values_weigh_the_rows():
    data = simulated("binomial")
    model = nestla.fit(data, "y ~ x + z", frequencies="w")
    long, gaps = data.loc[data.index.repeat(data.w)].drop(columns="w"), data.assign(x=data.x.where(data.index > 2))
    pd.testing.assert_frame_equal(model.contrast(data.assign(z=1), data), model.contrast(long.assign(z=1), long))
    with pytest.warns(NestlaWarning, match="3 rows"):
        pd.testing.assert_frame_equal(
            model.contrast(data.assign(z=1), gaps), model.contrast(data[3:].assign(z=1), data[3:])
        )
    assert_allclose(model.contrast(data, data)[LIMITS], 0, atol=1e-8)


def test_bad_arguments_are_named(wave):
    model = nestla.fit(wave, "y ~ x")
    for arguments, message in [
        ({"kind": "odds"}, "'difference', 'ratio'"),
        ({"weights": "y"}, "negative"),
        ({"new_b": wave[:0]}, "new_b has no"),
        ({"new_a": {"z": [1]}}, "no column 'x'"),
    ]:
        with pytest.raises(NestlaError, match=message):
            model.contrast(**{"new_a": wave, "new_b": wave} | arguments)
