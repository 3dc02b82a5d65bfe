"""The NumPy and SciPy functions that a `Jet` passes through, beyond its arithmetic.

They are mostly for the log densities that users write.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from scipy import special

from nestla.numerics.calculus.jet import RULES, Jet, Value, differentiable, value_of
from nestla.numerics.calculus.special import LOG_ROOT_TWO_PI, arcsinh, expit, log_normal_cdf, softplus


def where(condition: Any, chosen: Value, otherwise: Value) -> Value:
    """Apply `np.where` to jets. The side that is not chosen has no effect, even if it is NaN."""
    value = np.where(value_of(condition), value_of(chosen), value_of(otherwise))
    if not (jets := [side for side in (chosen, otherwise) if isinstance(side, Jet)]):
        return value
    keys = dict.fromkeys(key for jet in jets for key in jet.partials)
    sides = [side.partials if isinstance(side, Jet) else {} for side in (chosen, otherwise)]
    partials = {key: np.where(value_of(condition), *(side.get(key, 0.0) for side in sides)) for key in keys}
    return Jet(value, partials, jets[0].order)


def _of_values(function: Callable[..., Any], *arguments: Value) -> Any:
    return function(*map(value_of, arguments))


def _log_add_exp(a: Value, b: Value) -> Value:
    larger, smaller = where(a > b, a, b), where(a > b, b, a)
    return larger + where(smaller == -np.inf, 0.0, softplus(smaller - larger))


def _times_log(log: Callable[[Value], Value], x: Value, y: Value) -> Value:
    """Return x · log(y), which is zero where x is zero, even if the log is infinite."""
    logged = log(y)
    return x * where((x == 0) & ~np.isfinite(logged), 0.0, logged)


def _clip(x: Value, low: Value = None, high: Value = None) -> Value:
    raised = x if low is None else np.maximum(x, low)
    return raised if high is None else np.minimum(raised, high)


@differentiable
def _sin(x: Any) -> Iterator[Any]:
    sine, cosine = np.sin(x), np.cos(x)
    yield from (sine, cosine, -sine, -cosine)


@differentiable
def _tanh(x: Any) -> Iterator[Any]:
    value, first = np.tanh(x), np.cosh(x) ** -2.0
    yield from (value, first, -2 * value * first, first * (4 - 6 * first))


@differentiable
def _arctan(x: Any) -> Iterator[Any]:
    first = 1 / (1 + x * x)
    yield from (np.arctan(x), first, -2 * x * first**2, (6 * x * x - 2) * first**3)


@differentiable
def _normal_cdf(x: Any) -> Iterator[Any]:
    yield special.ndtr(x)
    density = np.exp(-0.5 * x * x - LOG_ROOT_TWO_PI)
    yield from (density, -x * density, (x * x - 1) * density)


@differentiable
def _digamma(x: Any) -> Iterator[Any]:
    yield from (special.polygamma(order, x) for order in range(4))


@differentiable
def _scaled_bessel(x: Any) -> Iterator[Any]:
    """Return exp(-x) I₀(x), for x > 0. The derivative of Iₙ is the mean of Iₙ₋₁ and Iₙ₊₁."""
    zeroth, first = special.i0e(x), special.i1e(x)
    yield from (zeroth, first - zeroth)
    second = special.ive(2, x)
    yield 1.5 * zeroth - 2 * first + 0.5 * second
    yield -2.5 * zeroth + 3.75 * first - 1.5 * second + 0.25 * special.ive(3, x)


_COMPARISONS = (np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal)
RULES.update(
    {
        **{step: partial(_of_values, step) for step in (*_COMPARISONS, np.sign, np.isfinite, np.shape, np.ndim)},
        np.where: where,
        np.clip: _clip,
        np.maximum: lambda a, b: where(a < b, b, a),
        np.minimum: lambda a, b: where(a > b, b, a),
        np.positive: lambda x: x,
        np.absolute: lambda x: where(x < 0, -x, x),
        np.logaddexp: _log_add_exp,
        np.log2: lambda x: np.log(x) / math.log(2),
        np.log10: lambda x: np.log(x) / math.log(10),
        np.hypot: lambda a, b: np.sqrt(a * a + b * b),
        np.sin: _sin,
        np.cos: lambda x: _sin(x + math.pi / 2),
        np.sinh: lambda x: 0.5 * (np.expm1(x) - np.expm1(-x)),
        np.cosh: lambda x: 0.5 * (np.exp(x) + np.exp(-x)),
        np.tanh: _tanh,
        np.arctan: _arctan,
        np.arcsinh: arcsinh,
        special.expit: expit,
        special.log_expit: lambda x: -softplus(-x),
        special.logit: lambda x: np.log(x) - np.log1p(-x),
        special.ndtr: _normal_cdf,
        special.log_ndtr: log_normal_cdf,
        special.erf: lambda x: 2 * _normal_cdf(x * math.sqrt(2)) - 1,
        special.erfc: lambda x: 2 * _normal_cdf(x * -math.sqrt(2)),
        special.gamma: lambda x: np.exp(special.gammaln(x)) * special.gammasgn(x.value),
        special.loggamma: special.gammaln,
        special.digamma: _digamma,
        special.betaln: lambda a, b: special.gammaln(a) + special.gammaln(b) - special.gammaln(a + b),
        special.xlogy: partial(_times_log, np.log),
        special.xlog1py: partial(_times_log, np.log1p),
        special.i0e: lambda x: _scaled_bessel(abs(x)),
    }
)
