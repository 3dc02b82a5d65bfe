"""Additive models as scikit-learn estimators."""

from collections.abc import Iterable
from typing import Any, Self

import numpy as np
import pandas as pd

from nestla.arguments import optional_module
from nestla.errors import DataContractError, ModelValidationError
from nestla.families.categorical import Categorical
from nestla.families.curves import CurveFamily
from nestla.formula.expressions import names_in
from nestla.formula.parser import parse_right_side
from nestla.formula.tree import name
from nestla.frontend.classes import choose_family
from nestla.frontend.fit import fit
from nestla.numerics.arrays import Floats
from nestla.parameters.parameter import checked_priors
from nestla.priors import GaussianPrior
from nestla.results.model import Model

optional_module("sklearn", "sklearn")

from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin  # noqa: E402
from sklearn.utils import multiclass, validation  # noqa: E402

# These constants shape the default formula.
_VALUES_FOR_A_SMOOTH = 10  # A column with fewer distinct values enters linearly, as it cannot support a basis.
_ROWS_FOR_A_SMOOTH = 25  # With fewer rows per column, all terms are linear: more bias, but less variance.
_SLOPE_SD = 2.5  # This prior on a standardised slope shrinks more if smaller, and guards less if larger.


class _Estimator(BaseEstimator):
    formula: str | None
    options: dict[str, Any] | None

    def _columns(self, X: Any, reset: bool) -> dict[str, Any]:
        """Validate `X` and return its columns by name. Those of an array are named x0, x1 and so on."""
        if hasattr(X, "columns") and not isinstance(X, pd.DataFrame):
            X = X.to_pandas()
        if isinstance(X, pd.DataFrame):
            validation.validate_data(self, X, reset=reset, skip_check_array=True)
            columns = [column for _, column in X.items()]
        else:
            columns = list(
                validation.validate_data(self, X, reset=reset, dtype=np.float64, ensure_min_samples=1 + reset).T
            )
        names = getattr(self, "feature_names_in_", [f"x{index}" for index in range(len(columns))])
        return dict(zip(names, columns, strict=True))

    def _fitted(self, columns: dict[str, Any], y: Floats, sample_weight: Any, **choices: Any) -> Model:
        response, counts = (_unused(stem, columns) for stem in ("y", "sample_weight"))
        table, options = columns | {response: y}, choices | (self.options or {})
        if sample_weight is not None:
            weights = validation.check_array(sample_weight, ensure_2d=False, input_name="sample_weight")
            table[counts] = validation.column_or_1d(weights)
            options["frequencies"] = counts
            if (table[counts] < 0).any() or not table[counts].any():
                raise DataContractError("sample_weight cannot be negative, nor every weight zero.")
        validation.check_consistent_length(*table.values())
        _require_complete(columns, columns if self.formula is None else names_in(parse_right_side(self.formula)))
        if self.formula is None:
            is_identity = choose_family(options["family"], options.get("link"), None).link == "identity"
            formula, priors = _default_terms(columns, table.get(counts, np.ones(len(y))), y if is_identity else None)
            options["priors"] = priors | checked_priors(options.get("priors"))
        else:
            formula = self.formula.strip().removeprefix("~")
        return fit(table, f"{response} ~ {formula}", **options)

    def _means(self, models: list[Model], X: Any) -> Floats:
        columns = self._columns(X, reset=False)
        _require_complete(columns, models[0]._fit.covariate_names)
        return np.column_stack([model.predict(columns)["mean"] for model in models])


class NestlaRegressor(RegressorMixin, _Estimator):
    """An additive mixed model for a numeric response. The fitted `nestla.Model` is `model_`.

    Without a formula, each column that varies gets a term. Text or a categorical gets `(1|column)`, which can predict a
    level that a fold lacks. Numbers or dates with 10 or more values get `s(column)`, if there are 25 rows for each
    column. Any other gets a slope, which for a number has a N(0, 2.5²) prior on the standardised scale, so that none is
    aliased.

    Args:
        formula: A right-hand side, such as "s(age) + sex + (1|site)". A frame's columns keep their names, and an
            array's are `x0`, `x1` and so on.
        family: As in `nestla.fit`.
        options: Other keywords of `nestla.fit`, such as `{"offset": "log_exposure"}`.
    """

    def __init__(
        self, formula: str | None = None, *, family: Any = "gaussian", options: dict[str, Any] | None = None
    ) -> None:
        self.formula, self.family, self.options = formula, family, options

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the model. `sample_weight` says how many times each row counts."""
        y = validation.validate_data(self, y=y, y_numeric=True)
        if isinstance(family := choose_family(self.family, None, None), Categorical | CurveFamily):
            raise ModelValidationError(f"The {family.key} family predicts no mean, which a regressor needs.")
        self.model_ = self._fitted(self._columns(X, reset=True), y, sample_weight, family=self.family)
        return self

    def predict(self, X: Any) -> Floats:
        """Return each row's mean response."""
        validation.check_is_fitted(self)
        return self._means([self.model_], X)[:, 0]


class NestlaClassifier(ClassifierMixin, _Estimator):
    """An additive mixed model for classification.

    With two classes, `models_` holds one `nestla.Model`, for the second class. With more it holds one for each class
    against the rest, and their probabilities are scaled to add up to 1.

    Args:
        formula: A right-hand side, as in `NestlaRegressor`.
        link: "logit", "probit" or "cloglog".
        options: Other keywords of `nestla.fit`, such as `{"hyperparameters": "integrate"}`.
    """

    def __init__(
        self, formula: str | None = None, *, link: str = "logit", options: dict[str, Any] | None = None
    ) -> None:
        self.formula, self.link, self.options = formula, link, options

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the models. `sample_weight` says how many times each row counts."""
        y = validation.validate_data(self, y=y)
        multiclass.check_classification_targets(y)
        columns = self._columns(X, reset=True)
        self.classes_, codes = np.unique(y, return_inverse=True)
        if (count := len(self.classes_)) < 2:
            raise DataContractError(
                f"A classifier needs two or more classes, but y has one class, '{self.classes_[0]}'."
            )
        self.models_ = [
            self._fitted(columns, 1.0 * (codes == code), sample_weight, family="binomial", link=self.link)
            for code in range(count == 2, count)
        ]
        return self

    def predict_proba(self, X: Any) -> Floats:
        """Return each row's probability of each of `classes_`."""
        validation.check_is_fitted(self)
        probabilities = self._means(self.models_, X)
        probabilities = (
            np.column_stack([1 - probabilities, probabilities])
            if len(self.models_) == 1
            else np.maximum(probabilities, 1e-300)
        )
        return probabilities / probabilities.sum(axis=1, keepdims=True)

    def predict(self, X: Any) -> Any:
        """Return each row's most probable class."""
        likeliest = self.predict_proba(X).argmax(axis=1)
        return self.classes_[likeliest]


def _require_complete(columns: dict[str, Any], needed: Iterable[str]) -> None:
    """Raise if a needed column has a missing value, since scikit-learn cannot score a prediction of NaN."""
    for key in needed:
        if key in columns and (missing := np.flatnonzero(pd.isna(columns[key]))).size:
            raise DataContractError(
                f"Column '{key}' contains NaN or another missing value (first: row {missing[0]}). Impute it earlier "
                "in the pipeline, or drop those rows."
            )


def _unused(stem: str, columns: dict[str, Any]) -> str:
    return _unused(f"{stem}_", columns) if stem in columns else stem


def _default_terms(columns: dict[str, Any], counts: Floats, y: Floats | None) -> tuple[str, dict[str, GaussianPrior]]:
    """Return a default right-hand side and priors, chosen so that any cross-validation fold can be predicted.

    A text column gets a random effect, which covers the levels that a fold lacks. A linear term gets a weak prior, so
    that none is aliased. `y` is given only under the identity link, where it sets the scale of those priors.
    """

    def variance(values: Any) -> float:
        return float(np.cov(values, aweights=counts, bias=True)) or 1.0

    terms, priors = [], {}
    for key, values in columns.items():
        column, spelled = pd.Series(values).infer_objects(), name(key)._code
        if (distinct := column[counts > 0].nunique()) < 2:
            continue
        if column.dtype.kind not in "biufmM":
            terms.append(f"(1|{spelled})")
        elif distinct >= _VALUES_FOR_A_SMOOTH and counts.sum() >= _ROWS_FOR_A_SMOOTH * len(columns):
            terms.append(f"s({spelled})")
        else:
            terms.append(spelled)
            if column.dtype.kind in "iuf":
                priors[key] = GaussianPrior(0, variance(column) / (1 if y is None else variance(y)) / _SLOPE_SD**2)
    return " + ".join(terms) or "1", priors
