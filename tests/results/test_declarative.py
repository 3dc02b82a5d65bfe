import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit
from support import simulated

import nestla
from nestla import AR1, IID, LGM, RW1, Binomial, Fixed, Gaussian, Hyperparameter, Poisson
from nestla.inference import GaussianResult, LaplaceResult, LatentMarginals

DATA, COUNTS = simulated(), simulated("poisson")


def test_both_front_doors_give_the_same_numbers():
    effects = IID("g", "g", Hyperparameter("tau", 1.0)) + RW1("t", "t", Hyperparameter("kappa", 50.0))
    result = LGM("y", nestla.NegativeBinomial(Hyperparameter("phi", 3.0)), Fixed("x + f") + effects, offset="z").fit(
        COUNTS
    )
    model = nestla.fit(COUNTS, "y ~ x + f + (1|g) + rw1(t) + offset(z)", family="nbinomial")
    assert isinstance(result, LaplaceResult)
    assert_allclose(result.log_marginal_likelihood, model.log_marginal_likelihood, atol=1e-7)
    assert_allclose(result.predictive_mean, model.predict(COUNTS).eta, atol=1e-4)
    assert_allclose(result.hyperparameters["tau"], model.hyperparameters["sd(1|g)"] ** -2, rtol=1e-4)


def test_a_result_is_labelled_immutable_and_can_be_pickled():
    result = LGM("y", Gaussian(np.float32(0.5)), Fixed("1 + C(f)") + IID("herd", "h")).fit(DATA, "exact_gaussian")
    assert isinstance(result, GaussianResult)
    assert isinstance(result.latent_marginals("herd"), LatentMarginals)
    assert result.labels[:4] == ("fixed:Intercept", "fixed:C(f)[T.b]", "fixed:C(f)[T.c]", "herd:0")
    assert result.block_slices == {"fixed": slice(0, 3), "herd": slice(3, 10)}
    assert (result.hyperparameters, result.observation_variance, result.link_name) == (None, 0.25, "identity")
    for copy in (result, pickle.loads(pickle.dumps(result))):
        assert_allclose(copy.predict(DATA).predictive_variance, result.predictive_variance)
        with pytest.raises(ValueError, match="read-only"):
            copy.mean[0] = 1
        with pytest.raises(AttributeError):
            copy.mean = None
    with pytest.raises(KeyError, match="herd"):
        result.latent_marginals("heard")


def test_targets_join_the_field_and_incomplete_rows_are_nan():
    data = pd.DataFrame(
        {"g": list("aabbcc"), "x": [1, 2, 4, 3, 5, None], "n": [4, 5, 6, 7, 8, 9], "y": [1, 2, 5, 3, None, 1]}
    )
    with pytest.warns(nestla.NestlaWarning, match="1 row with a missing value in 'x'"):
        result = LGM("y", Binomial("n"), Fixed("x") + IID("g", "g", 4.0)).fit(data)
    assert result.labels[-1] == "g:c"
    assert_allclose(result.latent_marginals("g").variance[-1], 0.25)
    assert_allclose(result.fitted_mean, data.n * expit(result.predictive_mean))
    assert np.isnan(result.fitted_mean).tolist() == [False] * 5 + [True]
    assert result.diagnostics["observed_count"] == 4
    with pytest.raises(nestla.CompilationError, match="'n'"):
        result.predict(data.assign(n=-1))


def test_only_a_bound_that_the_caller_gave_warns():
    with pytest.warns(nestla.NestlaWarning, match="'tau' stopped at its bound, 0.5"):
        bounded = LGM("y", Gaussian(), Fixed("1") + IID("h", "h", Hyperparameter("tau", 0.1, upper=0.5))).fit(DATA)
    runaway = LGM("y", Gaussian(30), Fixed("1") + IID("h", "h", Hyperparameter("tau", 0.1))).fit(DATA)
    assert_allclose(bounded.hyperparameters["tau"], 0.5)
    assert runaway.hyperparameters["tau"] > 1e5
    assert bounded.diagnostics["hyperparameters_at_bound"] == runaway.diagnostics["hyperparameters_at_bound"] == "tau"


def test_only_the_dense_covariance_is_guarded():
    data = {"g": np.arange(5000), "y": np.sin(np.arange(5000))}
    result = LGM("y", Gaussian(), IID("g", "g")).fit(data)
    assert_allclose(result.latent_marginals().variance, 0.5)
    with pytest.raises(nestla.DenseReferenceLimitError):
        _ = result.covariance


def test_an_overflowing_fitted_mean_is_infinite_with_a_warning():
    result = LGM("y", Poisson(), Fixed("x")).fit(COUNTS)
    with pytest.warns(nestla.NestlaWarning, match="overflows"):
        assert result.predict({"x": [-1e4]}).fitted_mean[0] == np.inf


TAU = Hyperparameter("tau", 1.0)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: IID("a", "g", 0), ValueError, "precision of 'a'"),
        (lambda: IID("a", "g", True), TypeError, "must be a number"),
        (lambda: AR1("a", "t", rho=1), ValueError, "rho of 'a'"),
        (lambda: Fixed("x", TAU), TypeError, "prior_precision"),
        (lambda: Fixed("s(x)"), nestla.FormulaError, "'s' cannot be used"),
        (lambda: Hyperparameter("a", 2.0, upper=1.0), ValueError, "initial value of 'a'"),
        (lambda: Hyperparameter("a", 2.0, prior=3), TypeError, "logpdf"),
        (lambda: nestla.PCPrecision(1, 1), ValueError, "alpha"),
        (lambda: Fixed("x") + Fixed("z"), nestla.ModelValidationError, "both named 'fixed'"),
        (lambda: LGM("y", Gaussian(TAU), IID("a", "g", TAU)), nestla.ModelValidationError, "both named 'tau'"),
        (lambda: LGM("y", Gaussian(), Fixed("1"), time="y"), nestla.ModelValidationError, "two of the roles"),
        (lambda: LGM("y", Gaussian(), Fixed("1"), ["h"], "t").fit(DATA), nestla.DataContractError, "identify each row"),
        (
            lambda: LGM("y", Gaussian(), Fixed("1")).fit(DATA, "laplace"),
            nestla.UnsupportedEngineError,
            "exact_gaussian",
        ),
        (
            lambda: LGM("y", Poisson(), Fixed("1")).fit(COUNTS, "exact_gaussian"),
            nestla.UnsupportedEngineError,
            "laplace",
        ),
        (
            lambda: LGM("y", Gaussian(), IID("a", "site")).fit(DATA),
            nestla.CompilationError,
            "'a' needs the column 'site'",
        ),
        (lambda: LGM("y", Gaussian(), AR1("a", "t", rho=TAU)).fit(DATA), nestla.CompilationError, "needs 'logit'"),
    ],
)
def test_a_bad_model_is_explained(build, error, message):
    with pytest.raises(error, match=message):
        build()
