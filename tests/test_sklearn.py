import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from sklearn.compose import make_column_transformer
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.utils.estimator_checks import parametrize_with_checks
from support import simulated

import nestla
from nestla.sklearn import NestlaClassifier, NestlaRegressor


@pytest.mark.filterwarnings("ignore::nestla.NestlaWarning")
@parametrize_with_checks([NestlaRegressor(), NestlaClassifier()])
def test_the_estimator_checks(estimator, check):
    check(estimator)


def test_predictions_are_those_of_the_same_formula():
    data = simulated("poisson")
    X, formula = data.drop(columns="y").rename(columns={"z": "y"}), "s(x) + f + (1|h)"
    expected = nestla.fit(data, f"y ~ {formula}", family="poisson", offset="z", frequencies="w").predict(data)["mean"]
    for table in (X, pl.from_pandas(X)):
        regressor = NestlaRegressor(formula, family="poisson", options={"offset": "y"}).fit(table, data.y, data.w)
        assert_allclose(regressor.predict(table), expected)

    data = simulated("binomial")
    classifier = NestlaClassifier("s(x0)").fit(data[["x"]].to_numpy(), data.y.map({0: "no", 1: "yes"}))
    assert list(classifier.classes_) == ["no", "yes"]
    expected = nestla.fit(data, "y ~ s(x)").predict(data)["mean"]
    assert_allclose(classifier.predict_proba(data[["x"]].to_numpy())[:, 1], expected)


def test_pipelines_cross_validate_with_groups_that_a_fold_lacks():
    data = simulated(rows=600).astype({"g": str})
    X = data[["x", "z", "t", "g", "h"]]
    encoded = make_column_transformer((OneHotEncoder(sparse_output=False), ["h"]), remainder="passthrough")
    pipeline = make_pipeline(encoded.set_output(transform="pandas"), NestlaRegressor())
    assert cross_val_score(pipeline, X, data.y, groups=data.g, cv=GroupKFold(3)).min() > 0.5
    search = GridSearchCV(NestlaClassifier(), {"formula": ["z", "s(x)"]}, cv=3, scoring="neg_log_loss")
    assert search.fit(X, pd.qcut(data.y, 3, labels=False)).best_params_ == {"formula": "s(x)"}


def test_more_columns_than_rows_still_predict(rng):
    X = rng.normal(size=(40, 30))
    assert np.isfinite(NestlaRegressor().fit(X[:20], X[:20, 0] + rng.normal(size=20)).predict(X[20:])).all()


def test_missing_values_and_a_response_in_the_formula_are_refused(wave):
    X = wave[["x", "g"]]
    with pytest.raises(ValueError, match="right-hand side"):
        NestlaRegressor("y ~ x").fit(X, wave.y)
    with pytest.raises(ValueError, match="no mean"):
        NestlaRegressor(family="ordinal").fit(X, wave.g)
    fitted = NestlaRegressor("x").fit(X.assign(g=np.nan), wave.y)
    with pytest.raises(ValueError, match="'x' contains NaN"):
        fitted.predict(X.assign(x=np.nan))


def test_priors_in_the_options_are_read_as_fit_reads_them():
    X, y = (data := simulated("gaussian"))[["x"]], data.y
    assert_allclose(
        NestlaRegressor(options={"priors": None}).fit(X, y).predict(X), NestlaRegressor().fit(X, y).predict(X)
    )
    with pytest.raises(nestla.ModelValidationError, match="priors"):
        NestlaRegressor(options={"priors": [1]}).fit(X, y)
