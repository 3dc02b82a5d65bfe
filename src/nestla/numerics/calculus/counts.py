"""Sums over the probabilities of counts that have no closed form: the Conway-Maxwell-Poisson and the beta-binomial.

The first has P(y) ∝ exp(b·U(y) + ν·V(y)). Here U is y - m, for a whole m near the mean, and V is -log y! less a line
that nearly touches it at m. That centring keeps the moments of U and V far from collinear.
"""

import math
from itertools import product

import numpy as np

from nestla.numerics.arrays import Floats
from nestla.numerics.calculus.jet import Jet, Value, substituted, value_of
from nestla.numerics.runtime.kernel import inlined, kernel

_NEGLIGIBLE = 40.0  # A term whose log is this far below the largest is lost to rounding, even in a fourth moment.
_LARGEST_MEAN = 1e10  # Above this, rounding error swamps log y!, and the result is NaN.
_MOST_STEPS = 100  # enough for the bracketed search for b to reach rounding error
_FARTHEST_ZERO = 12.0  # With zero this many standard deviations below the mean, a sum is as smooth as an integral.
_STEPS_PER_SD = 2.0  # Such a sum then takes this many terms in each standard deviation, and is exact to rounding.
_LOG_FACTORIALS = np.array([math.lgamma(k + 1) for k in range(2048)])  # A longer table spares more calls of lgamma.


def com_poisson_log_probability(y: Floats, log_mean: Value, nu: Value) -> Value:
    """Return log P(y) in the Conway-Maxwell-Poisson distribution with this mean (Huang 2017), as a Jet if given any.

    The cumulants of U and V are the derivatives of the log normaliser. The b that gives the mean is found by Newton's
    method, and its derivatives by the same steps in Jet arithmetic, each of which adds an order.
    """
    order = max((each.order for each in (log_mean, nu) if isinstance(each, Jet)), default=0)
    mean = np.exp(log_mean)
    y, means, nus = np.broadcast_arrays(y, value_of(mean), value_of(nu))
    found, moments = np.empty((3, y.size)), np.zeros((y.size, 5, 5))
    _solve_rows(_flat(y), _flat(means), _flat(nus), order + 1, found, moments)
    (b, at_y, log_total), centre = found.reshape(3, *y.shape), np.rint(means)
    value = b * (y - centre) + nus * at_y - log_total
    if not order:
        return value
    cumulants = _cumulants(np.moveaxis(moments, 0, -1).reshape(5, 5, *y.shape), order + 1)
    count = 1 + isinstance(nu, Jet)  # of the variables among b and ν
    keys = [(0,) * i + (1,) * j for i, j in cumulants if j < 1 or count > 1]
    of_key = {key: cumulants[key.count(0), key.count(1)] for key in keys}
    normaliser = Jet(0.0, {key: of_key[key] for key in keys if len(key) <= order}, order)
    its_mean = Jet(0.0, {key[1:]: of_key[key] for key in keys if key[1:] and key[0] == 0}, order)
    rise, step = mean - value_of(mean), Jet(0.0, {}, order)
    for _ in range(order):
        step = step + (rise - substituted(its_mean, step, nu)) / cumulants[2, 0]
    return step * (y - centre) + (nu - nus) * at_y - substituted(normaliser, step, nu) + value


def _cumulants(moments: Floats, order: int) -> dict[tuple[int, int], Floats]:
    """Return joint cumulants up to the fourth order, from the two means and the central moments (5, 5, ...)."""
    found = {(i, j): moments[i, j] for i, j in product(range(5), repeat=2) if 0 < i + j <= order}
    for j in range(5) if order == 4 else ():
        a, b, c, d = [0] * (4 - j) + [1] * j
        pairings = (a + b, c + d), (a + c, b + d), (a + d, b + c)
        found[4 - j, j] = moments[4 - j, j] - sum(moments[2 - k, k] * moments[2 - m, m] for k, m in pairings)
    return found


def com_poisson_cumulated(mean: Value, nu: Value, y: Value = np.inf, share: Value = 1.0) -> tuple[Floats, Floats]:
    """Add the probabilities upwards until a count reaches y or their sum reaches `share`. Return the count and sum."""
    mean, nu, y, share = np.broadcast_arrays(mean, nu, y, share)
    found = np.empty((2, y.size))
    _cumulate_rows(_flat(mean), _flat(nu), _flat(y), _flat(share), found)
    return found[0].reshape(y.shape), found[1].reshape(y.shape)


def _flat(values: Value) -> Floats:
    return np.array(values, dtype=np.float64).ravel()


@inlined
def _log_factorial(k: float) -> float:
    return float(_LOG_FACTORIALS[int(k)] if k < _LOG_FACTORIALS.size else math.lgamma(k + 1))


@inlined
def _v(k: float, centre: float, slope: float) -> float:
    return _log_factorial(centre) - _log_factorial(k) + slope * (k - centre)


@kernel
def _solve(mean: float, nu: float) -> tuple[float, float, float, float, float, float]:
    """Return b, the log normaliser, the mean of V, and the first count, last count and stride of the sum."""
    centre, sd = np.rint(mean), math.sqrt(mean / nu)
    slope, stride = math.log(centre + 0.5), max(sd // _STEPS_PER_SD, 1.0) if mean > _FARTHEST_ZERO * sd else 1.0
    guess = nu * math.log(mean + 0.5 - 0.5 / nu) if mean > 0.5 + 0.5 / nu else math.log(mean / (1 + (1 - nu) * mean))
    b, low, high = (guess if math.isfinite(guess) else 0.0) - nu * slope, -math.inf, math.inf
    for _ in range(_MOST_STEPS):
        total, first, second, of_v, lowest, highest = 0.0, 0.0, 0.0, 0.0, centre, centre
        for direction in (stride, -stride):
            k, top = centre + min(direction, 0.0), -math.inf
            while k >= 0:
                v = _v(k, centre, slope)
                level = b * (k - centre) + nu * v
                term = math.exp(level)
                total, first, second, of_v = (
                    total + term,
                    first + term * k,
                    second + term * (k - mean) ** 2,
                    of_v + term * v,
                )
                lowest, highest = min(lowest, k), max(highest, k)
                top = max(top, level) if k > 0 else top  # A tiny mean is carried by the counts above zero.
                if not (level > top - _NEGLIGIBLE or k == 0) or k > 2 * _NEGLIGIBLE * (mean + 1):
                    break
                k += direction
        reached = first / total
        gap = math.log(reached / mean) if total < math.inf else math.copysign(math.inf, b)
        low, high = (b, high) if gap < 0 else (low, b)
        step = -gap * reached / (second / total - (reached - mean) ** 2)
        if abs(gap) < 1e-13 or abs(step) < 1e-14:
            break
        reach = 1 + nu
        b += max(min(step, reach), -reach) if step * gap < 0 else -math.copysign(reach, gap)
        b = b if low < b < high else 0.5 * (low + high)
    return b, math.log(total * stride), of_v / total, lowest, highest, stride


@kernel
def _solve_rows(y: Floats, means: Floats, nus: Floats, order: int, found: Floats, moments: Floats) -> None:
    for row in range(y.size):
        mean, nu = means[row], nus[row]
        if not (0 < mean < _LARGEST_MEAN and nu > 0 and y[row] >= 0):
            found[0, row] = found[1, row] = found[2, row] = math.nan
            continue
        b, log_total, of_v, k, highest, stride = _solve(mean, nu)
        centre = np.rint(mean)
        slope = math.log(centre + 0.5)
        found[0, row], found[1, row], found[2, row] = b, _v(y[row], centre, slope), log_total
        while order > 1 and k <= highest:
            v = _v(k, centre, slope)
            with_u = stride * math.exp(b * (k - centre) + nu * v - log_total)
            for i in range(order + 1):
                term = with_u
                for j in range(order + 1 - i):
                    moments[row, i, j] += term
                    term *= v - of_v
                with_u *= k - mean
            k += stride
        moments[row, 1, 0], moments[row, 0, 1] = mean - centre, of_v


@kernel
def _cumulate_rows(means: Floats, nus: Floats, y: Floats, shares: Floats, found: Floats) -> None:
    for row in range(y.size):
        mean, nu = means[row], nus[row]
        if not (0 < mean < _LARGEST_MEAN and nu > 0):
            found[0, row], found[1, row] = mean, (y[row] >= mean if nu > 0 else math.nan)
            continue
        b, log_total, _, k, highest, stride = _solve(mean, nu)
        centre, total = np.rint(mean), 0.0
        slope, k = math.log(centre + 0.5), min(max(k - stride, 0.0), y[row])
        while True:
            total += math.exp(b * (k - centre) + nu * _v(k, centre, slope) - log_total)
            if not (k < y[row] and k < highest and total < shares[row]):
                break
            k += 1
        found[0, row], found[1, row] = k, min(total, 1.0)


def beta_binomial_cdf(y: Value, trials: Value, a: Value, b: Value, log_first: Value) -> Floats:
    """Return P(Y ≤ y) for shapes a and b, given log P(0). All arguments broadcast together."""
    y, trials, a, b, log_first = np.broadcast_arrays(y, trials, a, b, log_first)
    _add_successes(_flat(y), _flat(trials), _flat(a), _flat(b), total := _flat(log_first))
    return total.reshape(y.shape)


@kernel
def _add_successes(y: Floats, trials: Floats, a: Floats, b: Floats, total: Floats) -> None:
    for row in range(y.size):
        n, log_unit, term, running = trials[row], total[row], 1.0, 1.0
        for k in range(int(y[row]) if y[row] < n else 0):
            term *= (n - k) * (a[row] + k) / ((k + 1) * (b[row] + (n - k - 1)))
            running += term
            if running > 1e100:  # P(0) alone can underflow
                log_unit, term, running = log_unit + math.log(running), term / running, 1.0
        total[row] = 1.0 if y[row] >= n else min(math.exp(log_unit + math.log(running)), 1.0)
