"""A survival likelihood for averaging over the posterior of rows that entered late.

Such rows show a hazard, but not how much of it had accumulated before they entered. So the posterior of a spline's
values at entry and at exit lies along a curved ridge, which a normal distribution leaves: many of its points have a
negative hazard in between. The log of the cumulative hazard since entry, and its slope, are nearly normal. So those
are linearised, and the row is scored as one of a Royston-Parmar model with no late entry.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nestla.families.base import Observations
from nestla.families.curves import Survival
from nestla.families.wrapper import Wrapper
from nestla.numerics.arrays import Floats
from nestla.numerics.calculus.jet import Jet, Value
from nestla.numerics.calculus.special import finite_exp


@dataclass(frozen=True)
class SinceEntry(Wrapper):
    """The survival family `base`, linearised at the `centre`, which is each row's η and auxiliary parameters.

    `from_zero` has the same outcomes but no entry. Its spline is the log cumulative hazard.
    """

    base: Any
    from_zero: Survival
    centre: Sequence[Value]

    def log_density(self, rows: Observations, eta: Value, /, *auxiliaries: Value) -> Value:
        log_load = self._log_load(rows)
        slope = np.exp((self.base.log_hazard(self.base.clock(rows.y), *self._jets) - log_load) * rows.event)
        spline = [log_load, slope]
        if self.base.gives_probabilities:
            spline.append(self._log_load(rows._replace(y=np.asarray(rows.earliest))))
            rows = rows._replace(earliest=np.where(rows.earliest > rows.entry, rows.earliest, 0.0))
        return self.from_zero.log_density(rows, 0.0, *(self._tangent(each, eta, *auxiliaries) for each in spline))

    def cdf(self, rows: Observations, eta: Floats, /, *auxiliaries: Value) -> Value:
        failed = -np.expm1(-finite_exp(self._tangent(self._log_load(rows), eta, *auxiliaries)))
        return np.where(rows.event * (rows.background == 0), failed, np.nan)

    def draw(self, *arguments: Any) -> Any:
        return self.base.draw(*arguments)

    @property
    def _jets(self) -> list[Jet]:
        return [Jet.variable(value, k, 1) for k, value in enumerate(self.centre)]

    def _log_load(self, rows: Observations) -> Any:
        """Return the log of the cumulative hazard since entry."""
        return np.log(np.maximum(-self.base.log_survival_since_entry(rows, *self._jets), 1e-290))

    def _tangent(self, function: Jet, *values: Value) -> Value:
        return sum(((value - self.centre[k]) * function[k] for k, value in enumerate(values)), function.value)
