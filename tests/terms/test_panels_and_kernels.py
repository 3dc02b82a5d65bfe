import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import least_squares
from support import GRAPHS, simulated

import nestla
from nestla import LGM, Fixed, Gaussian, Hyperparameter, NestlaError, forecast_dynamic_spatial_panel
from nestla.config import load_model
from nestla.effects.midas import midas_weights
from nestla.effects.spec import DynamicSpatialPanel


@pytest.mark.parametrize(("kernel", "shapes"), [("beta", (1.5, 4)), ("exp_almon", (0.2, -0.05))])
def test_a_kernel_is_estimated_as_by_nonlinear_least_squares(rng, tmp_path, kernel, shapes):
    lags = rng.normal(5, 1, (400, 10))
    data = pd.DataFrame(lags).add_prefix("x").assign(y=rng.normal(2 * lags @ midas_weights(kernel, 10, shapes), 0.1))
    name = f"midas_parametric({', '.join(data.columns[:10])})"
    model = nestla.load(nestla.fit(data, f"y ~ {name[:-1]}, kernel={kernel})").save(tmp_path / "model.npz"))
    best = least_squares(lambda p: p[0] + p[1] * lags @ midas_weights(kernel, 10, p[2:]) - data.y, [0, 2, *shapes])
    errors = np.sqrt(np.linalg.inv(best.jac.T @ best.jac).diagonal() * 2 * best.cost / 396)
    found = [*model.latent_marginals().mean, *(model.hyperparameters[f"{name}.shape{k}"] for k in (1, 2))]
    assert np.abs((found - best.x) / errors).max() < 0.1
    assert_allclose(model.latent_marginals().std, errors[:2], rtol=0.03)
    profile = found[1] * midas_weights(kernel, 10, found[2:])
    assert_allclose(model.latent_marginals(f"{name}.lags").mean, profile, atol=1e-5)


@pytest.mark.parametrize("hyperparameters", ["optimize", "integrate"])
def test_a_forecast_is_the_fit_of_periods_without_rows(hyperparameters):
    data, future = simulated(), {"d": GRAPHS["H"], "e": GRAPHS["P"]["a"]}
    gamma = (
        Hyperparameter("gamma", 0.5, nestla.GaussianPrior(0.5, 25), "identity")
        if hyperparameters == "integrate"
        else 0.7
    )

    def fitted(graphs):
        effect = DynamicSpatialPanel("panel", "h", "f", graphs, 0.4, gamma, 0.2, 4.0)
        model = LGM("y", Gaussian(0.7), Fixed("1") + effect)
        return model.fit(data, hyperparameters=hyperparameters), effect

    forecast, (longer, _) = forecast_dynamic_spatial_panel(*fitted(GRAPHS["P"]), future), fitted(GRAPHS["P"] | future)
    expected = longer.linear_combinations(np.eye(36)[-14:])
    assert list("panel:" + forecast.unit + "@" + forecast.time) == list(longer.labels[-14:])
    assert_allclose(forecast[["latent_mean", "latent_variance"]].T, [expected.mean, expected.variance], atol=1e-5)


def test_a_period_without_a_graph_names_its_row():
    data = simulated()
    model = nestla.fit(data, "y ~ dynamic_spatial_panel(h, f, graphs=P)", graphs=GRAPHS)
    with pytest.raises(NestlaError, match=r"first: z in row 1.*forecast_dynamic"):
        model.predict({"h": [0, 0], "f": ["a", "z"]})
    with pytest.raises(NestlaError, match="covers already"):
        forecast_dynamic_spatial_panel(model, "dynamic_spatial_panel(h, f)", GRAPHS["P"])
    assert load_model is nestla.load_model
