import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from nestla import AR1, LGM, RW1, RW2, CompilationError, DataContractError, Fixed, Gaussian, NestlaWarning

STEPS, Y = np.array([0, 1, 2, 5, 6, 9, 10, 11]), np.array([1, 2, 1.5, -1, -0.5, 0.3, 1, 2.2])
EFFECTS = pytest.mark.parametrize(
    "effect", [RW1("e", "t", 2.0), RW2("e", "t", 5.0), AR1("e", "t", 2.0, 0.7)], ids=lambda e: type(e).__name__
)


def fitted(effect, times, y=Y):
    return LGM("y", Gaussian(0.5), Fixed("1") + effect).fit(pd.DataFrame({"t": times, "y": y}))


@EFFECTS
def test_a_forecast_equals_a_fit_with_those_responses_missing(effect):
    new = [-3, 3, 4, 8, 12, 17]
    result, joint = (fitted(effect, STEPS), fitted(effect, np.append(STEPS, new), np.append(Y, [np.nan] * 6)))
    predicted = result.predict({"t": new})
    assert_allclose(predicted.predictive_mean, joint.predictive_mean[8:], atol=1e-5)
    assert_allclose(predicted.predictive_variance, joint.predictive_variance[8:], rtol=1e-5)
    assert joint.labels[1:3] == ("e:-3", "e:0")


@EFFECTS
def test_future_targets_change_neither_the_evidence_nor_the_past(effect):
    result, joint = (fitted(effect, STEPS), fitted(effect, np.append(STEPS, [12, 15]), np.append(Y, [np.nan] * 2)))
    assert_allclose(joint.log_marginal_likelihood, result.log_marginal_likelihood)
    assert_allclose(joint.mean[:9], result.mean, atol=1e-9)


@EFFECTS
@pytest.mark.parametrize(
    ("times", "step"),
    [
        (2000 + 0.1 * np.arange(15), "0.1"),
        (pd.date_range("2020-01-31", periods=15, freq="ME"), "1 month"),
        (pd.date_range("2020-01-01", periods=15, freq="QS") + pd.Timedelta(days=14), "3 months"),
        (pd.date_range("2020-01-01", periods=15, freq="W"), "7 days"),
        (pd.date_range("2020-01-01", periods=15, freq="s"), "days"),
        (pd.date_range("2020-03-20", periods=15, freq="D", tz="Europe/Paris"), "1 day"),
        (pd.date_range("2020-01-01", periods=15, freq="YS").strftime("%Y-%m-%d"), "12 months"),
        (np.arange(15).astype(str), "1"),
    ],
)
def test_any_regular_index_counts_its_steps(effect, times, step):
    result, expected = fitted(effect, times[STEPS]), fitted(effect, STEPS)
    assert_allclose(result.log_marginal_likelihood, expected.log_marginal_likelihood)
    assert_allclose(result.predict({"t": times[[3, 14]]}).to_frame(), expected.predict({"t": [3, 14]}).to_frame())
    assert f"{step} in 't'" in str(result.summary())


def test_irregular_times_use_the_continuous_process():
    times = np.array([0, 0.7, 2, 3.1, 3.3, 4.3, 8.01, 9.5])
    lags = np.abs(times[:, None] - times) / np.median(np.diff(times))
    centring = np.eye(8) - 1 / 8
    for effect, covariance in ((AR1("e", "t", 1.0, 0.7), 0.7**lags), (RW1("e", "t"), -centring @ lags @ centring / 2)):
        result = LGM("y", Gaussian(0.5), effect).fit({"t": times, "y": Y})
        assert_allclose(
            result.log_marginal_likelihood,
            stats.multivariate_normal(None, covariance + np.eye(8) / 4).logpdf(Y),
            atol=1e-5,
        )


def test_irregular_second_differences_are_weighed_by_their_span():
    times = np.array([0, np.e, 4, 5.5, 7, 8.5, 12, 13.1])
    gaps, basis = np.diff(times) / 1.5, np.linalg.svd(np.vander(times, 2))[0][:, 2:]
    bends = (
        np.diff(np.diff(np.eye(8), axis=0) / gaps[:, None], axis=0)
        @ basis
        / np.sqrt((gaps[1:] + gaps[:-1]) / 2)[:, None]
    )
    covariance = basis @ np.linalg.inv(bends.T @ bends) @ basis.T + np.outer(times, times) + 1 + np.eye(8) / 4
    result = LGM("y", Gaussian(0.5), Fixed("t", 1.0) + RW2("e", "t")).fit({"t": times, "y": Y})
    assert_allclose(result.log_marginal_likelihood, stats.multivariate_normal(None, covariance).logpdf(Y))


def test_an_ordered_categorical_is_consecutive():
    names = pd.CategoricalIndex(list("zyxwvutsrqponm"), list("zyxwvutsrqponm"), ordered=True)
    result, expected = fitted(RW1("e", "t"), names[STEPS]), fitted(RW1("e", "t"), np.arange(8))
    assert_allclose(result.mean, expected.mean)
    assert_allclose(result.predict({"t": names[13:]}).to_frame(), expected.predict({"t": [9]}).to_frame())


def test_an_index_with_no_order_is_questioned():
    with pytest.raises(CompilationError, match="'t' is an unordered categorical"):
        fitted(RW1("e", "t"), pd.Categorical(STEPS))
    with pytest.warns(NestlaWarning, match="alphabetical order"):
        result = fitted(RW1("e", "t"), list("abcdefgh"))
    with pytest.raises(DataContractError, match="cannot tell where 'q'"):
        result.predict({"t": ["q"]})
    with pytest.raises(CompilationError, match="'e' needs 3 or more distinct values of 't'"):
        fitted(RW2("e", "t"), STEPS % 2)
