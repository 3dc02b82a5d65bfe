import numpy as np
import pandas as pd
import pytest
from dense import assert_has_prior
from numpy.testing import assert_allclose
from scipy import linalg

import nestla
from nestla import LGM, MIDAS, CompilationError, DataContractError, Fixed, Gaussian, Seasonal


def covariance_of(penalty, precision, ridge):
    free = linalg.null_space(penalty)
    return np.linalg.inv(precision * penalty.T @ penalty + ridge * free @ free.T)


@pytest.mark.parametrize(("size", "period"), [(3, 2), (14, 4), (90, 12)])
def test_seasonal(size, period):
    sums = sum(np.eye(size - period + 1, size, k) for k in range(period))
    assert_has_prior(Seasonal("e", "t", period, 2.0, 0.3), {"t": np.arange(size)}, covariance_of(sums, 2, 0.3))


def test_skipped_steps_of_a_seasonal_effect_are_integrated_out():
    times, sums = np.array([0, 1, 2, 5, 6, 7, 8, 12, 13]), sum(np.eye(12, 14, k) for k in range(3))
    free = linalg.null_space(sums)[times]
    free = free @ np.linalg.pinv(free)
    drift = (np.eye(times.size) - free) @ np.linalg.pinv(sums)[times]
    assert_has_prior(Seasonal("e", "t", 3, 2.0, 0.3), {"t": times}, drift @ drift.T / 2 + free / 0.3)


@pytest.mark.parametrize("period", [2, 4])
def test_a_seasonal_forecast_equals_a_fit_with_those_responses_missing(rng, period):
    frame, new = (
        pd.DataFrame({"t": np.delete(np.arange(14), 6), "y": rng.normal(size=13)}),
        [*range(-7, 0), 6, *range(14, 25)],
    )
    model = LGM("y", Gaussian(0.5), Fixed("1") + Seasonal("e", "t", period, 2.0))
    predicted, joint = model.fit(frame).predict({"t": new}), model.fit(pd.concat([frame, pd.DataFrame({"t": new})]))
    assert_allclose(predicted.predictive_mean, joint.predictive_mean[13:], atol=1e-5)
    assert_allclose(predicted.predictive_variance, joint.predictive_variance[13:], rtol=1e-5)


def test_a_phase_that_never_occurs_is_vague(rng):
    days = np.flatnonzero(np.arange(70) % 7 < 5)
    result = LGM("y", Gaussian(), Seasonal("e", "t", 7)).fit({"t": days, "y": rng.normal(size=50)})
    weekday, weekend = result.predict({"t": [70, 75]}).predictive_variance
    assert weekday < 10 < 1e4 < weekend


def test_a_seasonal_effect_needs_whole_steps_and_more_than_a_period():
    model = LGM("y", Gaussian(), Seasonal("e", "t", 3))
    for times, message in (([0, 1, 2], "4 or more"), ([0, 1, 2.3, 3.1], "whole steps")):
        with pytest.raises(CompilationError, match=message):
            model.fit({"t": times, "y": np.sin(times)})
    with pytest.raises(DataContractError, match="between its steps"):
        model.fit({"t": np.arange(5), "y": np.sin(np.arange(5))}).predict({"t": [1.5]})
    for period in (1, 2.0, True):
        with pytest.raises(ValueError, match="period"):
            Seasonal("e", "t", period)


def test_two_periods_of_one_index_go_by_their_whole_text(rng):
    t = np.arange(80)
    frame = {"t": t, "y": np.sin(t * np.pi / 2) + (t % 7 == 0) + rng.normal(0, 0.1, 80)}
    model = nestla.fit(frame, "y ~ seasonal(t, period=4) + seasonal(t, period=7)")
    assert list(model.hyperparameters)[1:] == ["sd(seasonal(t, period=4))", "sd(seasonal(t, period=7))"]
    alone = model.predict({"t": [80, 81, 82]}, exclude="seasonal(t, period=7)")["eta"]
    assert_allclose(alone, np.array([0, 1, 0]) + 1 / 7, atol=0.15)


@pytest.mark.parametrize(("order", "lags"), [(1, 2), (2, 6), (2, 70)])
def test_midas(rng, order, lags):
    frame = pd.DataFrame(rng.normal(1, 3, (40, lags))).add_prefix("x")
    covariance = covariance_of(np.diff(np.eye(lags), order, axis=0), 50, 20)
    result = assert_has_prior(MIDAS("e", frame.columns, 50.0, order, 20.0), frame, covariance, frame.to_numpy())
    assert result.labels[:2] == ("e:x0", "e:x1")


def test_midas_is_free_of_units(rng):
    lags = pd.DataFrame(rng.normal(size=(200, 5)), columns=list("abcde"))
    y = lags @ np.array([0.1, 0.8, 1, 0.4, 0.1]) + rng.normal(size=200)
    plain, scaled = (nestla.fit((lags * unit).assign(y=y), "y ~ midas(a, b, c, d, e)") for unit in (1, 1e-7))
    assert_allclose(scaled.latent_marginals().mean[1:] * 1e-7, plain.latent_marginals().mean[1:], rtol=1e-6)
    assert_allclose(scaled.log_marginal_likelihood, plain.log_marginal_likelihood)


@pytest.mark.parametrize(
    "arguments", [("abc",), (["a", "b"],), (["a", "b", "a"],), (list("abcd"), 1.0, 3), (list("abc"), 1.0, 2, 0)]
)
def test_midas_checks_its_arguments(arguments):
    with pytest.raises(ValueError, match="'e'"):
        MIDAS("e", *arguments)
