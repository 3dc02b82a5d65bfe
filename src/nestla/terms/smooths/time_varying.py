"""The term `tv(x)`, which is the part of an effect in a survival model that changes with time."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from nestla.data.table import Table
from nestla.families.curves import Survival
from nestla.formula.tree import Node, name
from nestla.numerics.arrays import Floats, Ints
from nestla.numerics.calculus.splines import MonotoneSpline
from nestla.numerics.design.strips import Strip
from nestla.parameters.parameter import Parameter
from nestla.terms.base import Block, Term
from nestla.terms.follow_up import TimeVarying
from nestla.terms.precisions.base import Diagonal
from nestla.terms.smooths.baseline import spline_values
from nestla.terms.smooths.blocks import CurvesBlock
from nestla.terms.smooths.smoothing import smoothing_parameter
from nestla.terms.training import Training
from nestla.terms.variables import Covariate, Factor, declared_factors, is_factor, underlying
from nestla.terms.view import Dimension, View

_TIME = name("`time`")  # No formula can spell this column.
_POINTS = 100  # These stand for the events when the functions are centred. More would change little.


@dataclass(frozen=True)
class TimeVaryingEffect(Term):
    """A natural cubic spline in log time, times a number or for each level of a factor but the first.

    It averages zero over the times of the events, and a fixed effect gives the size of the effect. Differences of its
    slopes are penalised, so it shrinks towards a straight line in log time.
    """

    variable: Node
    spline: MonotoneSpline
    family: Survival
    response: Node

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"tv({self.variable.text})"

    @property
    def inputs(self) -> tuple[Node, ...]:
        return (underlying(self.variable),)

    @property
    def label_inputs(self) -> tuple[Node, ...]:
        return declared_factors(self.variable)

    def bind(self, data: Training) -> Block | None:
        if is_factor(self.variable, data.observed.head):
            variable: Factor | Covariate = Factor.learn(self.variable, data)
            curves, mean, sd = len(variable.levels) - 1, 0.0, 1.0  # type: ignore[union-attr]
        else:
            variable = Covariate.learn(self.variable, data)
            [(mean, sd)] = data.moments(variable.expression)
            curves = int(sd > 0)
        if not curves:
            return None
        penalty = _spectrum(self.spline)[0]
        smoothing = [smoothing_parameter(f"lambda({self.name})", penalty, False, curves, data)] if penalty.any() else []
        return TimeVaryingBlock(self, variable, mean, sd, tuple(smoothing))


class TimeVaryingBlock(CurvesBlock, TimeVarying):
    """A number is counted from its `origin` in its `unit`, so that the baseline is that of a typical row."""

    starts_at_zero = True

    def __init__(
        self,
        term: TimeVaryingEffect,
        variable: Factor | Covariate,
        origin: float,
        unit: float,
        parameters: tuple[Parameter, ...],
    ) -> None:
        super().__init__(term.name, variable if isinstance(variable, Factor) else None)
        if self.factor:
            del self._curves[self.factor.reference]
        self._term, self.variable, self.origin, self.unit, self.parameters = term, variable, origin, unit, parameters
        penalty, self.to_slopes, self.means = _spectrum(term.spline)
        self._run, curves = term.spline.size, len(self._curves)
        self.size, self.basis_size, self.flat = curves * self._run, self._run + 1, self._run * np.arange(curves)
        self.precision = Diagonal(np.tile(penalty, (len(parameters), curves)))
        self.span = len(term.family.of_spline) or 1

    def loadings(self, table: Table) -> tuple[Ints, Floats]:
        if isinstance(self.variable, Covariate):
            return np.zeros(len(table), dtype=np.int64), (self.variable.values(table) - self.origin) / self.unit
        codes, reference = self.variable.codes(table), self.variable.reference
        return self._run * (codes - (codes >= reference)).clip(0), (codes != reference) * 1.0

    def functions(self, u: Floats) -> Floats:
        return self._term.spline.functions(u, 1) @ self.to_slopes - self.means

    def encode(self, table: Table) -> list[Strip]:
        term, (first, multiples) = self._term, self.loadings(table)
        values = spline_values(term.spline, term.family, term.response, table)[: self.span]
        if _TIME.text in table.columns:  # the grid of a view
            values = [term.spline.functions(np.log(table[_TIME.text].numbers()), 1)]
        curves = (
            own @ self.to_slopes - self.means * (k != 1) for k, own in enumerate(values)
        )  # The second is a slope.
        return [Strip(first if self.factor else 0, own * multiples[:, None]) for own in curves]

    def views(self, horizon: int | None, rows: Table | None) -> list[View]:
        term, variable = self._term, self.variable
        time = Dimension("time", "number", pd.Index(np.exp(term.spline.knots)), _TIME)
        if isinstance(variable, Factor):
            own = variable.dimension()._replace(values=variable.levels.delete(variable.reference))
        else:
            own = variable.dimension(np.array([self.origin + 1]))._replace(kind="multiplier")
        return [View(self.name, [own, time], remark="less the fixed effect")]


def _spectrum(spline: MonotoneSpline) -> tuple[Floats, Floats, Floats]:
    """Return the penalty (w,), the slopes (w, w) and the mean (w,) of each function, with the straight line first.

    Over the events they have unit size, and the others are uncorrelated with the line. Intervals allow for a curvature
    that was smoothed away with the line and the level held still, which is only right if it says nothing about them.
    """
    differences, knots = np.diff(np.eye(spline.size), axis=0), spline.knots
    penalty, slopes = np.linalg.eigh(differences.T @ differences)
    penalty[0], slopes = 0, slopes * np.sign(slopes[-1])
    # The knots are quantiles of the log times of events.
    events = np.interp((np.arange(_POINTS) + 0.5) / _POINTS, np.linspace(0, 1, knots.size), knots)
    values = spline.functions(events, 1)
    covariance = np.atleast_2d(np.cov(values @ slopes, rowvar=False))
    slopes[:, 1:] -= slopes[:, :1] * covariance[0, 1:] / covariance[0, 0]
    slopes /= (sizes := (values @ slopes).std(axis=0))
    return penalty * np.square(sizes[0] / sizes), slopes, values.mean(axis=0) @ slopes
