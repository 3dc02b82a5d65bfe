"""Residuals whose correlation decays with the time between them: `ar1` in whole steps, and `exp` in continuous time.

Both are Markov, so R⁻¹ is tridiagonal when the rows are in order (Pinheiro and Bates 2000, section 5.3).
"""

from abc import abstractmethod
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.linalg import lapack

from nestla.data.table import Table
from nestla.errors import DataContractError
from nestla.families.base import AuxiliaryParameter
from nestla.formula.expressions import evaluate
from nestla.numerics.arrays import Floats
from nestla.parameters.scales import CORRELATION, Decay, SpacedCorrelation
from nestla.terms.residuals.base import (
    RHO,
    TYPICAL_CORRELATION,
    CorrelatedRows,
    Correlation,
    Entries,
    Panel,
    require_repeats,
)
from nestla.terms.temporal.timeline import Timeline
from nestla.terms.training import Training
from nestla.terms.variables import Covariate

# A gap this near a whole number is one. A wider margin forgives more rounding, and more uneven times.
_WHOLE = 1e-5


class Decayed(NamedTuple):
    """The correlation r across some gaps. All three have the shape of the gaps."""

    correlation: Floats
    derivative: Floats  # in θ
    unexplained: Floats  # 1 - r², which keeps its digits as r nears 1


@dataclass(frozen=True, eq=False)
class Serial(Correlation):
    """The base class of the two structures."""

    needs_subject = False
    is_markov = True

    @abstractmethod
    def across(self, theta: Floats, gaps: Floats) -> Decayed:
        """Return the correlation across some gaps, which are not negative."""

    def between(self, theta: Floats, first: Floats, second: Floats) -> Floats:
        return self.across(theta, np.abs(first - second)).correlation

    def rows_of(self, table: Table) -> CorrelatedRows:
        return SerialRows(self, table)


@dataclass(frozen=True, eq=False)
class Autoregressive(Serial):
    """The correlation at a whole lag k is rho to the power k."""

    times: Timeline
    unit: float  # the lag that one step of the timeline counts as
    spacing: int  # the greatest lag that divides every gap of the training rows
    typical_gap: float

    @classmethod
    def learn(cls, panel: Panel, data: Training) -> Self:
        """Count lags in the column's own numbers if the gaps are whole in those, and otherwise in its regular steps."""
        assert isinstance(data.observed, Table)
        times = Timeline.learn(panel.name, panel.visit, 2, data)
        steps = require_repeats(panel, panel.arranged(data.observed, times.positions_of(data.observed))).gaps
        are_numbers = times.origin.dtype.kind not in "Mm"
        for unit in [times.step] * (are_numbers or not times.is_whole) + [1.0] * times.is_whole:
            if np.abs(steps * unit - (gaps := np.rint(steps * unit))).max() < _WHOLE and gaps.min() > 0:
                spacing = int(np.gcd.reduce(pd.unique(gaps).astype(np.int64)))
                return cls(panel, times, unit, spacing, float(np.median(gaps)))
        raise DataContractError(
            f"{panel.name} needs whole steps between the values of '{panel.visit.text}', but they are unevenly spaced. "
            f"For continuous time write {panel._replace(function='exp').name}."
        )

    @property
    def parameters(self) -> list[AuxiliaryParameter]:
        scale = CORRELATION if self.spacing == 1 else SpacedCorrelation(-1, 1, self.spacing)
        return [AuxiliaryParameter(RHO, scale, "the residuals alternate in sign", keyword=None)]

    @property
    def initial(self) -> list[float]:
        return [TYPICAL_CORRELATION ** (1 / self.typical_gap)]

    @property
    def levels(self) -> pd.Index:
        return self.times.levels

    def notes(self) -> list[str]:
        is_literal = self.times.reading == "time" and self.times.origin.dtype.kind not in "Mm"
        if self.unit == self.times.step and (is_literal or not self.times.is_whole):
            return []
        return [f"{self.times.note()} '{RHO}' is the correlation across one step."]

    def visits(self, table: Table) -> Floats:
        return self.times.positions_of(table) * self.unit

    def across(self, theta: Floats, gaps: Floats) -> Decayed:
        rho, steps = np.tanh(theta[0] / 2), gaps / self.spacing
        steps = np.where(np.abs(steps - np.rint(steps)) < _WHOLE, np.rint(steps), steps)
        if rho < 0 and (steps % 1).any():
            raise DataContractError(
                f"{self.panel.name} has a negative rho, so it has no correlation between its whole steps."
            )
        correlation = rho**steps
        return Decayed(correlation, 0.5 * (1 - rho**2) * steps * rho ** (steps - 1).clip(0), 1 - correlation**2)


@dataclass(frozen=True, eq=False)
class Exponential(Serial):
    """The correlation at any distance d in time is rho to the power d."""

    time: Covariate
    times: pd.Index
    typical_gap: float

    @classmethod
    def learn(cls, panel: Panel, data: Training) -> Self:
        assert isinstance(data.observed, Table)
        time = Covariate.learn(panel.visit, data)
        gaps = require_repeats(panel, panel.arranged(data.observed, time.values(data.observed))).gaps
        times = evaluate(time.expression, data.observed).as_quantity().distinct()
        return cls(panel, time, times, float(np.median(gaps)))

    @property
    def parameters(self) -> list[AuxiliaryParameter]:
        return [AuxiliaryParameter(RHO, Decay(0, 1, self.typical_gap), "the residuals are independent", keyword=None)]

    @property
    def initial(self) -> list[float]:
        return [TYPICAL_CORRELATION ** (1 / self.typical_gap)]

    @property
    def levels(self) -> pd.Index:
        return self.times

    def visits(self, table: Table) -> Floats:
        return self.time.values(table)

    def across(self, theta: Floats, gaps: Floats) -> Decayed:
        ranges = gaps * (np.exp(-theta[0]) / self.typical_gap)
        return Decayed(np.exp(-ranges), ranges * np.exp(-ranges), -np.expm1(-2 * ranges))


class SerialRows(CorrelatedRows):
    """A row's class is given by the gaps on its two sides, and that of two neighbours by the gap between them."""

    def __init__(self, structure: Serial, table: Table) -> None:
        super().__init__(structure, found := structure.arranged(table))
        self._structure, order, followers = structure, found.order, found.followers
        self._gap_of, self._gaps = pd.factorize(found.gaps)
        count = self._gaps.size
        sides = np.full(self.size + 1, count)  # The last number stands for the end of a series.
        sides[followers] = self._gap_of
        own, distinct = pd.factorize(sides[:-1] * (count + 1) + sides[1:])
        self._sides = np.divmod(distinct, count + 1)
        self.pairs = np.append(order, order[followers]), np.append(order, order[followers - 1])
        self.classes = np.append(own, distinct.size + self._gap_of)

    def entries(self, theta: Floats) -> Entries:
        (r, change, unexplained), (before, after) = self._structure.across(theta, self._gaps), self._sides
        excess = np.pad([r**2 / unexplained, 2 * r * change / unexplained**2], ((0, 0), (0, 1)))
        diagonal = excess[:, before] + excess[:, after]
        return Entries(
            np.append(1 + diagonal[0], -r / unexplained),
            np.append(diagonal[1], -change * (1 + r**2) / unexplained**2)[None],
            np.append(np.ones(before.size), r),
            np.append(np.zeros(before.size), change)[None],
            -0.5 * float(self.counts[before.size :] @ np.log(unexplained)),
        )

    def whitening(self, theta: Floats) -> sparse.csr_array:
        """Return the matrix that gives each row's standardised innovation over the row before it."""
        (r, variances), followers = self._innovations(theta), self.arrangement.followers
        return sparse.csr_array((np.append(variances**-0.5, -(r / np.sqrt(variances))[followers]), self.pairs))

    def multiply(self, theta: Floats, vectors: Floats) -> Floats:
        (r, variances), order = self._innovations(theta), self.arrangement.order
        bands, product = np.array([np.ones(self.size), -np.roll(r, -1)]), np.empty(vectors.shape)
        half = lapack.dtbtrs(bands, vectors[order], uplo="L", trans="T", diag="U")[0]
        product[order] = lapack.dtbtrs(bands, half * variances[:, None], uplo="L", diag="U")[0]
        return product

    def _innovations(self, theta: Floats) -> tuple[Floats, Floats]:
        """Return each row's regression on the one before it, and the variance that this leaves, in their order."""
        found, followers = self._structure.across(theta, self._gaps), self.arrangement.followers
        r, variances = np.zeros(self.size), np.ones(self.size)
        r[followers], variances[followers] = found.correlation[self._gap_of], found.unexplained[self._gap_of]
        return r, variances
