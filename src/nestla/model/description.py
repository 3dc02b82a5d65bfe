"""The description of a model, which the formula API, the declarative API and documents all build."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from nestla.data.source import Source
from nestla.data.table import Table
from nestla.families.base import AuxiliaryParameter, Family
from nestla.formula.expressions import names_in, numbers
from nestla.formula.tree import Node
from nestla.model.constraints import Equation
from nestla.model.estimator import Estimator
from nestla.numerics.arrays import Floats, snapped
from nestla.parameters.declared import ESTIMATE
from nestla.terms.base import Term
from nestla.terms.parametric.scalars import Scalar, intercept_of


@dataclass(frozen=True)
class LinearPredictor:
    """A linear predictor is a sum of terms and offsets."""

    terms: tuple[Term, ...]
    offsets: tuple[Node, ...] = ()
    auxiliary: str | None = None  # the auxiliary parameter that it predicts, or None for the mean

    def components(self) -> dict[str, tuple[Node, ...]]:
        """Return the components that a prediction can leave out, by name, with the expressions that each reads."""
        of_terms = {name: nodes for term in self.terms for name, nodes in term.components().items()}
        return of_terms | {offset_name(node): (node,) for node in self.offsets}

    def prefixed(self, prefix: str) -> "LinearPredictor":
        return replace(self, terms=tuple(term.prefixed(prefix) for term in self.terms))


def _predictor_of(auxiliary: AuxiliaryParameter, family: Family, main: LinearPredictor) -> LinearPredictor:
    """Return the predictor of an auxiliary parameter that needs one, and for which the user gave no formula."""
    name = auxiliary.name
    if auxiliary.column:
        return LinearPredictor((), (auxiliary.column,), name)
    if name in family.shares_terms:
        return replace(main.prefixed(f"{name}:"), auxiliary=name)
    scalar = Scalar(name, auxiliary.prior_sd or Scalar.prior_sd, auxiliary.unit)
    return LinearPredictor((intercept_of(name) if auxiliary.keyword else scalar,), (), name)


def offset_name(expression: Node) -> str:
    return f"offset({expression.text})"


@dataclass(frozen=True)
class Description:
    """A model before it has seen data. The first predictor is the mean's; each other gives an auxiliary parameter."""

    response: Node
    family: Family
    predictors: tuple[LinearPredictor, ...]
    weights: Node | None = None
    frequencies: Node | None = None
    priors: Mapping[str, object] = field(default_factory=dict)
    excluded: frozenset[str] = frozenset()  # the components that predictions leave out
    is_integrated: bool = False
    vanished: frozenset[str] = frozenset()  # the auxiliary parameters that are held at their lower bound
    constraints: tuple[Equation, ...] = ()
    sampling_scale: float | None = None  # the factor on the `weights`, if they are sampling weights
    is_corrected: bool = False  # whether intervals allow for the hyperparameters being estimated
    estimator: Estimator = field(default_factory=Estimator)
    submodel: str | None = None  # its name, if it is bound as part of a joint model

    @property
    def response_names(self) -> list[str]:
        """Return the columns of the response. A row that lacks any of them is predicted, but not fitted."""
        return names_in(self.response, *self.family.outcomes)

    @cached_property
    def covariate_names(self) -> list[str]:
        """Return the columns that prediction needs."""
        components = (component for predictor in self.predictors for component in predictor.components().items())
        return list(
            dict.fromkeys(
                names_in(*(node for name, nodes in components if name not in self.excluded for node in nodes))
            )
        )

    @property
    def predicted(self) -> list[AuxiliaryParameter]:
        """Return the auxiliary parameters that the further predictors give."""
        by_name = {auxiliary.name: auxiliary for auxiliary in self.family.auxiliaries}
        return [by_name[str(predictor.auxiliary)] for predictor in self.predictors[1:]]

    def frequencies_in(self, table: Table) -> Floats | float:
        """Return the frequency of each row, (n,), or 1 if the model has none."""
        return numbers(self.frequencies, table) if self.frequencies else 1.0

    def learned_from(self, rows: Source) -> "Description":
        """Return a copy whose family has seen the response, with a predictor for each parameter that needs one."""
        family, (main, *others) = self.family.learned_from(self.response, rows, self.frequencies), self.predictors
        if not family.has_intercept:
            main = replace(main, terms=tuple(term.without_intercept() for term in main.terms))
        elif any(term.has_free_intercept for term in main.terms) and not (
            self.constraints or "Intercept" in self.priors or others
        ):
            family = family.beside_free_intercept()
        given = {predictor.auxiliary for predictor in others}
        others += [_predictor_of(d, family, main) for d in family.auxiliaries if not (d.scale or d.name in given)]
        if family.shares_terms and not self.family.shares_terms:
            main = main.prefixed(f"{family.shares_terms[0]}:")
        return replace(self, family=family, predictors=(main, *others), sampling_scale=self._sampling_scale(rows))

    def _sampling_scale(self, rows: Source) -> float | None:
        """Return the factor that makes sampling weights add up to the effective number of rows (Kish 1965), if any.

        Weights are sampling weights if they multiply the log density and are not all whole. With this factor their
        unit does not matter, and penalties and variances are estimated from as much information as the rows hold.
        """
        weights = self.weights
        if weights is None or self.family.weights_divide_dispersion:
            return None

        def sums(part: Table) -> Floats:
            w, counts = numbers(weights, part), self.frequencies_in(part)
            return np.array([np.count_nonzero(snapped(w) % 1), np.sum(counts * w), np.sum(counts * w * w)])

        fractional, total, squares = rows.gather(sums, np.add)
        return float(total / squares) if fractional else None

    def with_constant_auxiliaries(self) -> "Description":
        """Return a simpler model, in which every auxiliary parameter that can be a hyperparameter is one."""
        names = [auxiliary.name for auxiliary in self.predicted if auxiliary.scale]
        kept = tuple(predictor for predictor in self.predictors if predictor.auxiliary not in names)
        return replace(self, family=self.family.estimating(names), predictors=kept)

    def better_as_coefficients(self) -> list[str]:
        """Return the auxiliary parameters that are confounded with the mean and that the user has not set."""
        if self.is_integrated:  # integration already allows for every hyperparameter
            return []
        unsaid = (d for d in self.family.auxiliaries if d not in self.predicted and d.name not in self.priors)
        return [d.name for d in unsaid if d.trades_with_mean and self.family.setting(d.name) is ESTIMATE]

    def with_intercepts_for(self, names: Iterable[str]) -> "Description":
        added = (LinearPredictor((intercept_of(name),), (), name) for name in names)
        return replace(self, predictors=(*self.predictors, *added))

    def with_terms(self, replacements: Mapping[str, Term]) -> "Description":
        return replace(
            self,
            predictors=tuple(
                replace(predictor, terms=tuple(replacements.get(term.name, term) for term in predictor.terms))
                for predictor in self.predictors
            ),
        )
