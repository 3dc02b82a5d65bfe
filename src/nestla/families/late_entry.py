"""A survival likelihood for averaging over the posterior of rows that entered late.

Such rows show a hazard, but not how much of it had accumulated before they entered. So the posterior of a spline's
values at entry and at exit lies along a curved ridge, which a normal distribution leaves: many of its points have a
negative hazard in between. The logs of the hazard and of its integral since entry are nearly normal, so those are
linearised.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nestla.families.base import Observations
from nestla.families.wrapper import Wrapper
from nestla.numerics.arrays import Floats
from nestla.numerics.calculus.jet import Jet, Value
from nestla.numerics.calculus.special import finite_exp


@dataclass(frozen=True)
class SinceEntry(Wrapper):
    """The survival family `base`, linearised at the `centre`, which is each row's η and auxiliary parameters."""

    base: Any
    centre: Sequence[Value]

    def log_density(self, rows: Observations, eta: Value, /, *auxiliaries: Value) -> Value:
        load = self._load(rows)
        rest = self._at_centre(self.base.log_density, rows) + load
        return rest.value + self._change(rest, eta, *auxiliaries) - self._grown(load, eta, *auxiliaries)

    def cdf(self, rows: Observations, eta: Floats, /, *auxiliaries: Value) -> Value:
        failed = -np.expm1(-self._grown(self._load(rows), eta, *auxiliaries))
        return np.where(rows.event * (rows.background == 0), failed, np.nan)

    def draw(self, *arguments: Any) -> Any:
        return self.base.draw(*arguments)

    def _load(self, rows: Observations) -> Jet:
        """Return the cumulative hazard since entry."""
        return -self._at_centre(self.base.log_survival_since_entry, rows)

    def _at_centre(self, function: Callable[..., Jet], rows: Observations) -> Jet:
        return function(rows, *(Jet.variable(value, k, 1) for k, value in enumerate(self.centre)))

    def _change(self, function: Jet, *values: Value) -> Value:
        return sum((value - self.centre[k]) * function[k] for k, value in enumerate(values))

    def _grown(self, load: Jet, *values: Value) -> Value:
        return finite_exp(self._change(load, *values) / np.maximum(load.value, 1e-300)) * load.value
