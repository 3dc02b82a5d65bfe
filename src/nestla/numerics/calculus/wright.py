"""Wright's function W(z) = Σ zʲ / (j! Γ(jα)), over j ≥ 1, which normalises the Tweedie density.

The sum runs outwards from its largest term (Dunn and Smyth 2005).
"""

import math

import numpy as np
from scipy import special

from nestla.numerics.arrays import Floats, Ints
from nestla.numerics.calculus.jet import Jet, Value, value_of
from nestla.numerics.calculus.special import stirling_error
from nestla.numerics.runtime.kernel import kernel

_NEGLIGIBLE = 36.0  # a term whose log is this far below the largest is lost to rounding
_INTEGRAL_FROM = 1000.0  # if the largest term's j is above this, an integral equals the sum and needs fewer terms
_LARGEST_PEAK = 1e10  # above this j, rounding error swamps the density, and the result is NaN
_ORDERS = [(a, b) for a in range(4) for b in range(4 - a)]


def log_wright(log_z: Value, alpha: Value) -> Value:
    """Return log W, in the shape of `log_z`. `alpha` is one number, and either argument may be a Jet."""
    at, shape = np.asarray(value_of(log_z)), float(value_of(alpha))
    is_varying = isinstance(log_z, Jet) or isinstance(alpha, Jet)
    points = at.ravel()
    peaks = np.exp((points - shape * math.log(shape)) / (1 + shape))
    expansions = np.full((points.size, 15 if is_varying else 6), np.nan)
    for is_integral in (False, True):
        chosen = np.flatnonzero(((peaks > _INTEGRAL_FROM) == is_integral) & (peaks < _LARGEST_PEAK))
        if chosen.size:
            terms = _terms(peaks[chosen], shape, is_integral)
            _expand(points, chosen, np.searchsorted(terms[:, 0], peaks[chosen]), terms, expansions)
    j, *series = np.ascontiguousarray(expansions.T).reshape(expansions.shape[1], *at.shape)
    largest, sums = series[:4], series[4:]
    if not is_varying:
        return j * at + largest[0] + np.log(sums[0])
    across, along = _taylor_terms(log_z), _taylor_terms(alpha)
    total = sum(
        across[a] * (along[b] * part)
        for (a, b), part in zip(_ORDERS, sums, strict=True)
        if a < len(across) and b < len(along)
    )
    return log_z * j + sum(term * part for term, part in zip(along, largest, strict=False)) + np.log(total)


def _taylor_terms(x: Value) -> list[Value]:
    """Return hⁿ/n! up to the order of a Jet, where h is the part that varies."""
    terms: list[Value] = [1.0]
    for n in range(1, x.order + 1) if isinstance(x, Jet) else ():
        power = terms[-1] * Jet(0.0, x.partials, x.order) / n
        if not (partials := {key: part for key, part in power.partials.items() if len(key) >= n}):
            break  # as happens at the third power of a hyperparameter
        terms.append(Jet(0.0, partials, x.order))
    return terms


def _terms(peaks: Floats, alpha: float, is_integral: bool) -> Floats:
    """Return a row of five numbers for each j: j, the log of its coefficient, and three derivatives of that in α."""
    # In √j the terms are a bell of constant width.
    width = 0.5 / math.sqrt(1 + alpha)
    last = math.sqrt(peaks.max()) + 12 * width + 2
    if is_integral:
        roots = np.arange(math.sqrt(peaks.min()) - 12 * width, last, 0.6 * width)
        j, log_weight = np.square(roots), np.log(1.2 * width * roots)
    else:
        j = np.arange(1, last**2)
        log_weight = np.zeros(j.size)
    x = j * alpha
    error = stirling_error(Jet.variable(x, 0, 3))  # SciPy's polygamma is a hundred times slower
    polygammas = np.log(x) - 0.5 / x + error[0], (1 + 0.5 / x) / x + error[0, 0], error[0, 0, 0] - (1 + 1 / x) / x**2
    derivatives = [-(j ** (n + 1)) * polygamma for n, polygamma in enumerate(polygammas)]
    return np.column_stack([j, log_weight - special.gammaln(j + 1) - special.gammaln(x), *derivatives])


@kernel
def _expand(log_z: Floats, chosen: Ints, peaks: Ints, terms: Floats, out: Floats) -> None:
    """Fill each row of `out` with the largest term, then the sum relative to it and its derivatives in `_ORDERS`."""
    for place in range(chosen.size):
        row, top = chosen[place], peaks[place]
        if top > 0 and (terms[top, 0] - terms[top - 1, 0]) * log_z[row] + terms[top, 1] < terms[top - 1, 1]:
            top -= 1
        for column in range(out.shape[1]):
            out[row, column] = terms[top, column] if column < 5 else 0.0
        for step in (1, -1):
            i = top if step == 1 else top - 1
            while 0 <= i < len(terms):
                gap = terms[i, 0] - terms[top, 0]
                log_ratio = gap * log_z[row] + terms[i, 1] - terms[top, 1]
                if log_ratio < -_NEGLIGIBLE:
                    break
                weight = math.exp(log_ratio)
                if out.shape[1] == 6:
                    out[row, 5] += weight
                else:
                    first, second = terms[i, 2] - terms[top, 2], terms[i, 3] - terms[top, 3]
                    third = terms[i, 4] - terms[top, 4] + first * (3 * second + first * first)
                    in_alpha, column = (1.0, first, second + first * first, third), 5
                    for a in range(4):
                        for b in range(4 - a):
                            out[row, column] += weight * in_alpha[b]
                            column += 1
                        weight *= gap
                i += step
