"""An axis is a margin of a smooth, bound to the data with as large a basis as they support."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Self

import numpy as np

from nestla.data.source import Ranked
from nestla.data.table import Table
from nestla.errors import CompilationError
from nestla.formula.expressions import evaluate
from nestla.formula.tree import Node
from nestla.numerics.arrays import Floats, require, require_shape
from nestla.numerics.design.strips import Strip
from nestla.terms.smooths.adaptive import local_spectrum, local_weights
from nestla.terms.smooths.bspline import BSpline, NaturalSpline, Spectrum, choose_breaks, quantile_breaks
from nestla.terms.smooths.cycles import period_of
from nestla.terms.smooths.margin import Margin
from nestla.terms.smooths.thin_plate import ThinPlate, ThinPlateCurve, candidates, outermost
from nestla.terms.training import Training
from nestla.terms.variables import Covariate
from nestla.terms.view import Dimension

# Durations that end after this part of a day, and within it, are times of day. Less would take minutes for them too.
_LATEST_SHORT_CYCLE = 0.25


class Axis(ABC):
    """A basis with `size` raw columns, which its spectrum combines into `k` functions."""

    margin: Margin
    name: str
    k: int
    size: int
    supported: int  # the number of distinct values

    @abstractmethod
    def evaluate(self, table: Table) -> Strip:
        """Return the raw columns (n, size) at some rows."""

    @abstractmethod
    def spectrum(self) -> Spectrum:
        """Return the k functions in which the penalty is diagonal."""

    @abstractmethod
    def dimensions(self) -> list[Dimension]:
        """Return an axis of a plot for each covariate."""

    @property
    def is_resizable(self) -> bool:
        """Return whether k is a default that may change. Thin plates and adaptive smooths keep mgcv's."""
        return not self.margin.k_is_given and self.margin.basis not in ("tp", "ad")

    def weights(self, count: int) -> dict[str, Floats]:
        """Return, by name, the shares (count,) of the spectrum's last penalties that each smoothing parameter has."""
        return {"": np.ones(count)}

    def notes(self, term: str) -> list[str]:
        """Return a note if too few distinct values made the default basis smaller."""
        if self.k == self.margin.k or self.k < self.supported or self.margin.k_is_given:
            return []
        outcome = "is linear in it" if self.k == 2 else f"has a basis of k={self.k} in it"
        joined = " once its ends are joined (give period= if they should not be)" * (
            self.margin.basis == "cc" and not self.margin.period
        )
        return [f"'{self.name}' has {self.supported} values{joined}, so {term} {outcome}."]


class Curve(Axis):
    """A spline in one covariate."""

    def __init__(self, margin: Margin, covariate: Covariate, spline: BSpline, k: int, supported: int) -> None:
        require(k <= spline.size, "a spline has fewer columns than functions")
        self.margin, self.covariate, self.name = margin, covariate, covariate.name
        self.spline, self.size, self.k, self.supported = spline, spline.size, k, supported

    @classmethod
    def learn(cls, margin: Margin, covariate: Covariate, distinct: Ranked, data: Training, is_alone: bool) -> Self:
        if margin.basis == "cc":
            margin = _with_period(margin, covariate, distinct, data)
        low, supported = distinct[0], len(distinct)
        period = margin.period or distinct[-1] - low
        if margin.basis == "cc":  # on a circle, values a whole period apart are one value
            phases = data.observed.distinct(lambda part: np.round((covariate.values(part) - low) / period % 1, 9) % 1)
            supported = max(len(phases), 2)
        k = min(margin.k, supported)
        degree = min(margin.degree, k - 1)
        if margin.basis == "cc":
            spline = BSpline(np.linspace(low, low + period, k + 1), degree, is_cyclic=True)
        elif margin.basis == "cr":
            spline = NaturalSpline(quantile_breaks(distinct, k - 1))
        elif margin.basis == "tp":
            # In a product the margins' raw columns multiply, so each can afford few knots.
            knots = max(100, 2 * k) if is_alone else 2 * k
            spline = ThinPlateCurve(distinct, k, margin.order, knots)
            k = spline.spectrum(margin.order).penalties.size
        else:
            spline = BSpline(choose_breaks(distinct, k - degree), degree, is_cyclic=False)
        return cls(margin, covariate, spline, k, supported)

    def evaluate(self, table: Table) -> Strip:
        return Strip(*self.spline.evaluate(self.covariate.values(table)))

    def spectrum(self) -> Spectrum:
        try:
            if self._is_adaptive:
                return local_spectrum(self.spline)
            return self.spline.spectrum(min(self.margin.order, max(self.k - 1, 2)))
        except np.linalg.LinAlgError:
            low, high = self.spline.breaks[[0, -1]]
            raise CompilationError(
                f"'{self.name}' runs from {low:g} to {high:g}, and beside that most of its values are too close "
                "together for a smooth. Look for an outlier, or a code that stands for missing."
            ) from None

    @property
    def _is_adaptive(self) -> bool:
        return self.margin.basis == "ad" and self.k > 3

    def weights(self, count: int) -> dict[str, Floats]:
        if not self._is_adaptive:
            return super().weights(count)
        shares = local_weights(self.k - 2, self.margin.penalty_count)
        return {f", part {j}": np.pad(own, (count - own.size, 0)) for j, own in enumerate(shares, 1)}

    def dimensions(self) -> list[Dimension]:
        return [self.covariate.dimension(self.spline.breaks)]


class Surface(Axis):
    """A thin-plate spline in several covariates. Its design is dense."""

    def __init__(self, margin: Margin, covariates: Sequence[Covariate], plate: ThinPlate, supported: int) -> None:
        require_shape(plate.center, len(covariates))
        self.margin, self.covariates, self.plate, self.supported = margin, covariates, plate, supported
        self.name = ", ".join(covariate.name for covariate in covariates)
        self.k = self.size = plate.penalties.size

    @classmethod
    def learn(cls, margin: Margin, covariates: Sequence[Covariate], data: Training) -> Self:
        rows, points_of = data.observed, partial(_points, covariates)
        distinct = rows.distinct(points_of)
        points = candidates(
            distinct,
            lambda: rows.gather(lambda part: outermost(points_of(part)), lambda *two: outermost(np.vstack(two))),
        )
        plate = ThinPlate.learn(points, margin.k, margin.order, max(200, min(4 * margin.k, 2000), margin.k))
        return cls(margin, covariates, plate, len(distinct))

    def evaluate(self, table: Table) -> Strip:
        return Strip(0, self.plate.evaluate(_points(self.covariates, table)))

    def spectrum(self) -> Spectrum:
        return Spectrum(np.eye(self.k), self.plate.penalties)

    def dimensions(self) -> list[Dimension]:
        ends = np.quantile(self.plate.knots, [0, 1], axis=0).T
        return list(map(Covariate.dimension, self.covariates, ends))


def _points(covariates: Sequence[Covariate], table: Table) -> Floats:
    return np.column_stack([covariate.values(table) for covariate in covariates])


def _with_period(margin: Margin, covariate: Covariate, distinct: Ranked, data: Training) -> Margin:
    """Return a cyclic margin with the period that its values imply, unless it has one or their ends meet."""
    kind = evaluate(covariate.expression, data.observed.head).as_quantity().kind
    is_time_of_day = kind == "duration" and distinct[0] >= 0 and _LATEST_SHORT_CYCLE < distinct[-1] <= 1
    if is_time_of_day and margin.period == 24:
        raise CompilationError(f"'{covariate.name}' is counted in days, so a daily cycle has period=1, not 24.")
    return replace(margin, period=margin.period or (1.0 if is_time_of_day else period_of(distinct)))


def varying_covariate(node: Node, data: Training, term: str) -> tuple[Covariate, Ranked] | None:
    """Return a covariate and its distinct values, or None with a warning if it has only one."""
    covariate = Covariate.learn(node, data)
    if len(distinct := data.distinct(covariate.expression)) > 1:
        return covariate, distinct
    data.settings.warnings.append(f"'{covariate.name}' is the same in every row, so {term} leaves it out.")
    return None


def learn_axis(margin: Margin, data: Training, term: str, is_alone: bool = True) -> Axis | None:
    """Return the axis of a margin, or None if none of its covariates varies."""
    varying = [found for node in margin.nodes if (found := varying_covariate(node, data, term))]
    if not varying:
        return None
    covariates = [covariate for covariate, _ in varying]
    axis = (
        Surface.learn(margin, covariates, data)
        if len(varying) > 1
        else Curve.learn(margin, *varying[0], data, is_alone)
    )
    if axis.k < min(margin.k, axis.supported):
        data.settings.warnings.append(
            f"Most values of '{axis.name}' are too close together, beside their range, for a thin plate to tell "
            f"apart, so {term} uses k={axis.k}. Rescale or transform the covariates, or use P-splines."
        )
    elif axis.k < margin.k and margin.k_is_given:
        data.settings.warnings.append(
            f"'{axis.name}' has only {axis.supported} distinct values, so {term} uses k={axis.k}, not k={margin.k}."
        )
    return axis
