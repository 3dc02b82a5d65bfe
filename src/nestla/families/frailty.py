"""Survival families in which each row's hazard has a log-normal frailty, which is integrated out."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from scipy.special import wrightomega

from nestla.families.base import AuxiliaryParameter, Moments, Observations
from nestla.families.weibull import ProportionalHazards
from nestla.formula.tree import Node
from nestla.numerics.arrays import Floats
from nestla.numerics.calculus.jet import Jet, Value, substituted, value_of
from nestla.numerics.calculus.quadrature import normal_nodes
from nestla.numerics.calculus.special import finite_exp, log_exprel
from nestla.numerics.calculus.splines import horner

# A larger frailty sd makes the integrand's edge sharper, so each of these sds moves on to the next count of nodes.
_SD_BREAKS = (0.6, 1.2, 1.9)
_NODES = (16, 25, 50, 100)  # more nodes are more accurate and slower
_TYPICAL_SD = 0.5  # where the search for the frailty's sd starts
_WORTH_A_TABLE = 10_000  # with fewer rows, building a table costs more than it saves
_TABLE_STEP = 0.01  # a finer table is slower; at this step its error is below the quadrature's
_PROPORTIONAL_BELOW = -40.0  # below this level the result is proportional to exp(level), so the table can end


@dataclass(frozen=True)
class Latent(ProportionalHazards):
    """The cumulative hazard is B(t) exp(V), with V ~ N(η, σ²)."""

    entry: Node | None = None
    baseline: str = "weibull"  # or "gompertz" or "exponential"
    frailty_sd: float | None = None

    key = "latent"
    model_class: ClassVar[str] = "latent survival"
    default_sampler = "laplace"

    @property
    def auxiliaries(self) -> tuple[AuxiliaryParameter, ...]:
        """Return the baseline's shape and the frailty's sd.

        The likelihood flattens as either tends to zero, so both have proper priors.
        """
        unbounded = "the times do not bound it"
        of_baseline = {
            "weibull": [AuxiliaryParameter("baseline:log_shape", None, unbounded, None, "identity", prior_sd=10.0)],
            "gompertz": [
                AuxiliaryParameter("baseline:growth", None, unbounded, None, "identity", unit=np.exp(-self.typical))
            ],
            "exponential": [],
        }
        spread = [AuxiliaryParameter("frailty:log_sd", None, unbounded, None, "identity", prior_sd=1.0)]
        return *of_baseline[self.baseline], *spread * (self.frailty_sd is None)

    @property
    def has_free_shape(self) -> bool:
        return self.baseline != "exponential"

    def initial_auxiliaries(self, moments: Moments) -> tuple[float, ...]:
        return tuple(np.log(_TYPICAL_SD) if each.name.startswith("frailty") else 0.0 for each in self.auxiliaries)

    def power(self, *auxiliaries: Value) -> Value:
        return np.exp(auxiliaries[0]) if self.baseline == "weibull" else 1.0

    def standardised(self, u: Floats, eta: Value, /, *auxiliaries: Value) -> Value:
        level = super().standardised(u, eta, *auxiliaries)
        return level + log_exprel(self._growth(u, auxiliaries[0])) if self.baseline == "gompertz" else level

    def linear_predictor(self, u: Floats, eta: Value, /, *auxiliaries: Value) -> Value:
        return self.index(eta, *auxiliaries) + np.zeros_like(u)

    def log_likelihood(self, u: Floats, event: Value, exposure: Value, eta: Value, /, *auxiliaries: Value) -> Value:
        """Return the log-likelihood with the frailty integrated out. An event must have exposure.

        Weighting a normal V by exp(V) only shifts its mean, so an event needs no separate integral.
        """
        level = self.standardised(u, eta, *auxiliaries)
        sd = np.exp(auxiliaries[-1]) if self.frailty_sd is None else self.frailty_sd
        if not np.any(event):
            return log_mean_survival(level, sd) * exposure
        rate = auxiliaries[0] if self.baseline == "weibull" else 0.0  # the log of d log B/du
        if self.baseline == "gompertz":
            rate = -log_exprel(-self._growth(u, auxiliaries[0]))
        shift = np.square(sd) * event
        return (level + rate) * event + 0.5 * shift + log_mean_survival(level + shift, sd) * exposure

    def log_hazard(self, u: Floats, eta: Value, /, *auxiliaries: Value) -> Value:
        return self.log_likelihood(u, 1.0, 1.0, eta, *auxiliaries) - self.log_survival(u, eta, *auxiliaries)

    def _growth(self, u: Floats, per_typical_time: Value) -> Value:
        return per_typical_time * np.exp(u - self.typical)

    @property
    def title(self) -> str:
        return f"{self.label} {self.baseline.capitalize()}"


@dataclass(frozen=True)
class LatentBinary(Latent):
    """A latent survival model in which it is known only whether the event fell between entry and exit."""

    key = "latent-binary"
    model_class = "latent binary"
    knows_event_times = False

    def log_density(self, rows: Observations, eta: Value, /, *auxiliaries: Value) -> Value:
        log_survival, no_event = self.log_survival_since_entry(rows, eta, *auxiliaries), 1 - rows.event
        return np.log(np.expm1(log_survival) * -rows.event + no_event) + log_survival * no_event

    def log_constant(self, rows: Observations) -> Value:
        return 0.0

    def cdf(self, rows: Observations, eta: Floats, /, *auxiliaries: Value) -> Value:
        """Return the distribution function of the event indicator."""
        return np.where(rows.event, 1.0, np.exp(self.log_survival_since_entry(rows, eta, *auxiliaries)))

    def bracket(self, rows: Observations, cdf: Callable[[Observations], Floats]) -> tuple[Floats, Floats]:
        """Return the interval in which F(T) lies: below F(exit) for an event, and above it otherwise."""
        failed = 1 - cdf(rows._replace(event=np.zeros_like(rows.y)))
        return np.where(rows.event, 0, failed), np.where(rows.event, failed, 1)

    def expected_events(self, rows: Observations, eta: Floats, /, *auxiliaries: Value) -> Value:
        return -np.expm1(self.log_survival_since_entry(rows, eta, *auxiliaries))


def log_mean_survival(level: Value, sd: Value) -> Value:
    """Return log E[exp(-exp(level + sd·Z))] for a standard normal Z.

    Many levels with a common sd are interpolated from a table, which is faster than quadrature for each.
    """
    a, sigma = value_of(level), value_of(sd)
    if np.size(a) < _WORTH_A_TABLE or np.ptp(sigma) != 0:
        return _by_quadrature(level, sd)
    inside = np.maximum(a, _PROPORTIONAL_BELOW - 2 * np.max(sigma) ** 2)
    ends = np.array([inside.min(), inside.max()]) / _TABLE_STEP
    if not ends[1] - ends[0] < a.size / 4:
        return _by_quadrature(level, sd)
    from scipy.interpolate import CubicSpline

    levels = _TABLE_STEP * np.arange(np.floor(ends[0]) - 8, ends[1] + 8)
    arguments = enumerate([(level, levels), (sd, np.ravel(sigma)[0])])
    table = _by_quadrature(*(Jet.variable(at, j, x.order) if isinstance(x, Jet) else at for j, (x, at) in arguments))
    partials = table.partials if isinstance(table, Jet) else {}
    # The log of the value and the relative derivatives are smooth in the tail, so they interpolate well.
    columns = [np.log(-value_of(table)), *(partial / table.value for partial in partials.values())]
    if not np.isfinite(columns).all():
        return _by_quadrature(level, sd)
    interval = ((inside - levels[0]) / _TABLE_STEP).astype(np.int64)
    cubics = CubicSpline(levels, np.transpose(columns)).c[::-1]  # SciPy's evaluation would search for each interval
    logs, *multiples = np.moveaxis(horner(cubics, interval, inside - levels[interval]), -1, 0)
    value = -np.exp(logs + (a - inside))
    if not partials:
        return value
    return substituted(
        Jet(value, dict(zip(partials, (each * value for each in multiples), strict=True)), table.order), level, sd
    )


def _by_quadrature(level: Value, sd: Value) -> Value:
    """Return `log_mean_survival` by adaptive Gauss-Hermite quadrature (Liu and Pierce 1994).

    The exponent is formed from terms that vanish with the hazard, so that a tiny hazard loses no precision.
    """
    a, sigma = value_of(level), value_of(sd)
    lambert = wrightomega(a + np.log(np.square(sigma)))
    peak = np.where(lambert > 1, lambert / np.square(sigma), finite_exp(a - lambert))  # the cumulative hazard there
    width = (1 + lambert) ** -0.5
    nodes, log_weights = (
        each.reshape(-1, *[1] * np.ndim(peak))
        for each in normal_nodes(_NODES[np.searchsorted(_SD_BREAKS, np.fmax.reduce(sigma, axis=None))])
    )
    step, weights = nodes * (sigma * width), np.exp(log_weights)
    growth = np.expm1(step)
    terms = weights * np.expm1(np.square(nodes) * (0.5 * lambert * width**2) - peak * (growth - step))
    excess = terms.sum(axis=0)
    value = np.log1p(excess) - peak * (1 + 0.5 * lambert) - 0.5 * np.log1p(lambert)
    if not (jets := [each for each in (level, sd) if isinstance(each, Jet)]):
        return value
    # A derivative in the level multiplies the integrand by a polynomial in the hazard, and one in sd by Z as well.
    hazard, z, partials, order = peak * (1 + growth), nodes * width - sigma * peak, {}, jets[0].order
    first = (terms + weights) * hazard / -(1 + excess)
    for degree in range(1, order + 1):
        term = first if degree == 1 else first * (1 - hazard if degree == 2 else 1 + hazard * (hazard - 3))
        for in_sd in range(1 + degree * isinstance(sd, Jet)):
            term = term * z if in_sd else term
            partials[(0,) * (degree - in_sd) + (1,) * in_sd] = term.sum(axis=0)
    return substituted(np.log(Jet(1.0, partials, order)) + value, level, sd)
