"""Smooth quantile regression with a calibrated learning rate (Fasiolo, Wood, Zaffran, Nedellec and Goude 2021)."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from scipy.special import expit, ndtr, ndtri

from nestla.arguments import check_number
from nestla.families.base import REALS, Family, Moments, Observations, PilotFit
from nestla.families.gaussian import SIGMA, Gaussian
from nestla.numerics.arrays import Floats
from nestla.numerics.calculus.jet import Value
from nestla.numerics.calculus.special import LOG_ROOT_TWO_PI, softplus
from nestla.parameters.declared import ESTIMATE, Setting

_SCORES = np.arange(-3, 3.01, 0.25)  # The errors' quantiles are kept at these normal scores. More would follow noise.
_FARTHEST_SCORE = 9.0  # Beyond them the quantiles go on in a line up to this, where a tail is lost to rounding.
# The bandwidth takes the squared normal score as at least this. It would be infinite at the median, where a normal
# density is level. A higher floor gives less bias on skewed data, and a noisier estimate.
_LEAST_SQUARED_SCORE = 0.25
_LEAST_SPREAD = 0.1  # Ties can make the errors' local spread zero, so it is at least this share of their mean size.


@dataclass(frozen=True)
class Quantile(Family):
    """The quantile of the response at this `probability`, with no distribution assumed.

    The loss is the pinball, rounded near zero, over `sigma`. Pilot fits set its bandwidth, and the size of `sigma` at
    which the posterior variance agrees on average with the sandwich one. A `noise_formula` lets `sigma` vary.
    """

    probability: float = 0.5
    link: str = field(default="identity", kw_only=True)
    # A fit sets the rest. The bandwidth and the errors are in units of sigma.
    typical_sigma: float = field(default=1.0, kw_only=True, repr=False)
    log_scale_weight: float = field(default=1.0, kw_only=True, repr=False)  # puts sigma's estimate at that size
    bandwidth: float = field(default=0.5, kw_only=True, repr=False)
    tilt: float = field(default=0.0, kw_only=True, repr=False)  # moves the probability, to undo the rounding's bias
    errors: tuple[float, ...] = field(default=tuple(_SCORES), kw_only=True, repr=False)  # their quantiles at `_SCORES`

    key, predictor_scale = "quantile", "quantile"
    links = ("identity",)
    support, means = REALS, (-np.inf, np.inf)
    auxiliaries = (SIGMA,)
    has_likelihood = False
    residual_kinds = ("quantile", "response")
    shape_advice = "Too many responses, or too few, lie below the fitted quantile. Look for a missing term."
    spread_advice = "The share of responses below the quantile changes with the predictor. Look for a missing term."

    def __post_init__(self) -> None:
        check_number(self.probability, "A quantile's probability", 0, 1)
        super().__post_init__()

    def setting(self, name: str) -> Setting:
        return ESTIMATE

    def estimating(self, names: Iterable[str] | None = None) -> Self:
        return self

    def log_density(self, rows: Observations, eta: Value, sigma: Value) -> Value:
        error = (rows.y - eta) / sigma
        loss = softplus(error / self.bandwidth) * self.bandwidth - error * (1 - self.probability - self.tilt)
        return -(loss + np.log(sigma) * self.log_scale_weight)

    def calibrated(self, fitted_with: Callable[[Family], PilotFit]) -> Self:
        """Take the errors first from a Gaussian fit, as the paper does, and then from a quantile fit."""
        return self._given(fitted_with(self._given(fitted_with(Gaussian(ESTIMATE)))))

    def _given(self, pilot: PilotFit) -> Self:
        """Return the family that suits the leave-one-out errors of a pilot fit.

        The bandwidth is the paper's, for a normal density with the errors' own height at the quantile. In place of the
        paper's search, sigma equates the traces of the sandwich and the posterior covariance, which has a closed form.
        """
        rows, share, size = pilot.rows, self.probability, pilot.eta.size
        scale, counts = (np.broadcast_to(each, size) for each in (pilot.auxiliaries[0], rows.frequency * rows.weight))
        errors, counts = (rows.y - pilot.left_out) / scale, counts / counts.sum()
        order = np.argsort(errors)
        # A row that stands for several has the midpoint ranks of the first and the last of them.
        ends, halves = counts[order].cumsum(), (counts / rows.copies / 2)[order]
        ranks, ranked = np.sort([*(ends - counts[order] + halves), *(ends - halves)]), errors[order].repeat(2)
        errors = errors - (centre := np.interp(share, ranks, ranked))
        score = ndtri(share)
        height = np.exp(-0.5 * score**2 - LOG_ROOT_TWO_PI)
        # This is the window of Hall and Sheather (1988), on the scale of normal scores.
        window = min((5.8 / (pilot.count * height * (2 * score**2 + 1))) ** (1 / 3), 1.0)
        low, high = np.interp(ndtr([score - window, score + window]), ranks, ranked)
        spread = max((high - low) / (2 * window), _LEAST_SPREAD * counts @ np.abs(errors), 1e-8)
        squared = max(score**2, _LEAST_SQUARED_SCORE)
        bandwidth = spread * (9 * max(pilot.edf, 1) / (pilot.count * np.pi**4 * squared * height)) ** (1 / 3)
        above, leverage = expit(errors / bandwidth), counts * pilot.variance / scale**2
        scores = above - counts @ above
        sigma = max(bandwidth * (leverage @ scores**2) / (leverage @ (above * (1 - above))), bandwidth * 1e-3)
        weight = counts @ (scores * errors) / sigma
        return replace(
            self,
            typical_sigma=float(sigma * np.median(scale)),
            log_scale_weight=float(max(weight - 0.5 * pilot.edf / pilot.count, 0.5 * weight, 1e-3)),
            bandwidth=float(bandwidth / sigma),
            tilt=float(1 - counts @ above - share),
            errors=tuple(((np.interp(ndtr(_SCORES), ranks, ranked) - centre) / sigma).tolist()),
        )

    @property
    def _error_quantiles(self) -> tuple[Floats, Floats]:
        """Return normal scores and the errors' quantiles there, both increasing, with zero at the `probability`."""
        errors, score, outer = np.array(self.errors), ndtri(self.probability), _SCORES.size // 4
        reach = (_FARTHEST_SCORE - _SCORES[-1]) / (_SCORES[outer] - _SCORES[0])
        ends = errors[[0, -1]] + reach * (errors[[0, -1]] - errors[[outer, -1 - outer]])
        scores = np.sort([*_SCORES, -_FARTHEST_SCORE, _FARTHEST_SCORE, score])
        return scores, np.sort([*errors, *ends, 0.0]) + 1e-9 * (scores - score)

    def draw(self, rng: np.random.Generator, rows: Observations, eta: Floats, sigma: Value) -> Value:
        """Draw errors like the training rows', as if all that covariates change is the quantile and sigma."""
        return eta + sigma * np.interp(rng.standard_normal(eta.shape), *self._error_quantiles)

    def cdf(self, rows: Observations, eta: Floats, sigma: Value) -> Value:
        return ndtr(np.interp((rows.y - eta) / sigma, *self._error_quantiles[::-1]))

    def bracket(self, rows: Observations, cdf: Callable[[Observations], Floats]) -> tuple[Floats, Floats]:
        """Rank a response only as below the quantile or above it, since the model claims no more than that."""
        is_below = cdf(rows) <= self.probability
        return np.where(is_below, 0, self.probability), np.where(is_below, self.probability, 1)

    def turning_point(self, rows: Observations, sigma: Value) -> tuple[Value, Value]:
        low, middle, high = np.interp([-1, 0, 1], *self._error_quantiles)
        return rows.y - sigma * middle, sigma * (high - low) / 2 * np.ones(rows.y.shape)

    def pilot(self, rows: Observations, sigma: Value) -> tuple[Value, Value]:
        shift = np.average(self.errors, weights=np.exp(-0.5 * _SCORES**2))
        return rows.y - sigma * shift, self.probability * (1 - self.probability) / sigma**2

    def initial_auxiliaries(self, moments: Moments) -> tuple[float, ...]:
        return (self.typical_sigma,)

    def deviance(self, rows: Observations, eta: Floats, sigma: Value) -> Value:
        """Return twice the pinball loss."""
        return 2 * (rows.y - eta) * (self.probability - (rows.y < eta))

    @property
    def label(self) -> str:
        return f"Quantile {self.probability:g}"
