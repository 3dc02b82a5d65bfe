"""The exponential and the logarithm, for use inside kernels.

A loop that calls the C library takes one number at a time. These are plain arithmetic, so it takes a vector register of
them, which is about four times as fast. They are exact to within four units in the last place.
"""

import math

import numpy as np

from nestla.numerics.runtime.kernel import inlined_in_order

# log 2 in two parts. The first has so few bits that its product with any exponent is exact.
_LOG_TWO, _REST_OF_LOG_TWO = 0.6931471803691238, 1.9082149292705877e-10
_TAYLOR = tuple(1 / math.factorial(k) for k in range(13, 1, -1))  # of eʳ, exact to rounding for |r| ≤ ½ log 2
_ARTANH = tuple(2 / k for k in range(21, 1, -2))  # of 2 artanh s, exact to rounding for |s| ≤ 3 - √8
_MANTISSA_BITS, _BIAS = 52, 1023
_WHOLE = 2.0**_MANTISSA_BITS  # A whole number that is added to this becomes its last bits.
_BITS_OF_WHOLE, _BITS_OF_ROOT_HALF = np.array([_WHOLE, math.sqrt(0.5)]).view(np.int64).tolist()


@inlined_in_order
def exp_and_expm1(x: float) -> tuple[float, float]:
    """Return eˣ and eˣ - 1."""
    x = -750.0 if x < -750 else 750.0 if x > 750 else x
    power = np.rint(x * (1 / math.log(2)))
    r = x - power * _LOG_TWO - power * _REST_OF_LOG_TWO
    rise, half = r + r * r * _polynomial(_TAYLOR, r), np.floor(0.5 * power)
    value = (1 + rise) * _two_to(half) * _two_to(power - half)  # Either factor is a float, even if the value is not.
    return value, rise if power == 0 else value - 1


@inlined_in_order
def log_of_sum(a: float, b: float) -> float:
    """Return log(a + b), with what the sum has lost of b to rounding. So it is log1p(b) if a is 1."""
    x = a + b
    is_tiny = x < 1e-300
    bits = np.float64(x * _WHOLE if is_tiny else x).view(np.int64)
    biased = np.uint64(bits - _BITS_OF_ROOT_HALF + (_BIAS << _MANTISSA_BITS)) >> np.uint64(_MANTISSA_BITS)
    mantissa = np.int64(bits - ((np.int64(biased) - _BIAS) << _MANTISSA_BITS)).view(np.float64)
    power = np.int64(np.int64(biased) | _BITS_OF_WHOLE).view(np.float64) - (_WHOLE + _BIAS) - _MANTISSA_BITS * is_tiny
    s, small = (mantissa - 1) / (mantissa + 1), power * _REST_OF_LOG_TWO + (b - (x - a)) / x
    value = power * _LOG_TWO + (2 * s + (s * s * s * _polynomial(_ARTANH, s * s) + small))
    return float(value if 0 < x < math.inf else -math.inf if x == 0 else x if x > 0 else math.nan)


@inlined_in_order
def _polynomial(coefficients: tuple[float, ...], x: float) -> float:
    """Apply Horner's rule to the odd and the even powers apart, so that neither waits for the other."""
    odd, even = coefficients[0], coefficients[1]
    for k in range(2, len(coefficients), 2):
        odd, even = odd * (x * x) + coefficients[k], even * (x * x) + coefficients[k + 1]
    return odd * x + even


@inlined_in_order
def _two_to(power: float) -> float:
    return float(np.int64(np.float64(power + (_WHOLE + _BIAS)).view(np.int64) << _MANTISSA_BITS).view(np.float64))
