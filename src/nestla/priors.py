"""Priors. Any object with `logpdf(value)` on its parameter's own scale can serve as that of a hyperparameter."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Protocol, runtime_checkable

import numpy as np

from nestla.arguments import check_count, check_number
from nestla.errors import ModelValidationError, plural
from nestla.numerics.arrays import Floats

__all__ = [
    "LKJ",
    "GaussianPrior",
    "HalfNormal",
    "HalfStudentT",
    "Horseshoe",
    "LaplacePrior",
    "PCBYM2Phi",
    "PCPrecision",
    "PCRange",
    "Prior",
    "StudentTPrior",
]

SLOPES = "slopes"  # the name in `priors=` for every fixed effect but the intercept


@runtime_checkable
class Prior(Protocol):
    """Any object with a log density on the parameter's own scale."""

    def logpdf(self, value: float) -> float: ...


@dataclass(frozen=True)
class GaussianPrior:
    """A normal density with variance `1 / precision`."""

    mean: float
    precision: float

    def __post_init__(self) -> None:
        check_number(self.mean, "mean")
        check_number(self.precision, "precision", 0)

    def logpdf(self, value: float) -> float:
        """Return the log density at a value."""
        return 0.5 * (math.log(self.precision / (2 * math.pi)) - self.precision * (value - self.mean) ** 2)


@dataclass(frozen=True)
class PCPrecision:
    """The penalised-complexity prior of a precision τ, with P(1/√τ > upper_sd) = alpha.

    It is an exponential density on the standard deviation (Simpson et al. 2017), and can also be given to `sigma` or an
    `sd(...)`.
    """

    upper_sd: float
    alpha: float

    def __post_init__(self) -> None:
        check_number(self.upper_sd, "upper_sd", 0)
        check_number(self.alpha, "alpha", 0, 1)

    def logpdf(self, value: float) -> float:
        """Return the log density at a precision."""
        if value <= 0:
            return -math.inf
        rate = -math.log(self.alpha) / self.upper_sd
        return math.log(rate / 2) - 1.5 * math.log(value) - rate / math.sqrt(value)


@dataclass(frozen=True)
class PCRange:
    """The penalised-complexity prior of a field's range, with P(range < lower) = alpha (Fuglstad et al. 2019).

    `dimension` is that of the field: 2 in the plane or on the globe, and 1 on a line.
    """

    lower: float
    alpha: float
    dimension: int = 2

    def __post_init__(self) -> None:
        check_number(self.lower, "lower", 0)
        check_number(self.alpha, "alpha", 0, 1)
        check_count(self.dimension, "dimension", 1, 2)

    def __repr__(self) -> str:
        return f"penalised complexity, with P(range < {self.lower:.4g}) = {self.alpha}"

    def logpdf(self, value: float) -> float:
        """Return the log density at a range."""
        distance = -math.log(self.alpha) * (self.lower / value) ** (self.dimension / 2)
        return float(math.log(0.5 * self.dimension * distance / value) - distance)


@dataclass(frozen=True)
class PCBYM2Phi:
    """The penalised-complexity prior of BYM2's phi, with P(phi < upper) = alpha (Riebler et al. 2016).

    Its density depends on the graph, which it takes from the effect that holds it.

    It is exponential in the distance from pure noise, among effects that sum to zero, and is cut off at phi = 1. It
    costs about 60 sparse factorisations, once.
    """

    upper: float = 0.5
    alpha: float = 2 / 3

    def __post_init__(self) -> None:
        check_number(self.upper, "upper", 0, 1)
        check_number(self.alpha, "alpha", 0, 1)

    def logpdf(self, value: float) -> float:
        """Raise an error, since the density is defined only with the graph of a BYM2 effect."""
        raise ModelValidationError(
            "PCBYM2Phi takes its graph from a BYM2 effect, so it can only be the prior of its phi."
        )


@dataclass(frozen=True)
class HalfNormal:
    """The prior of a standard deviation that is the size of a normal variable with sd `scale`.

    Given to a term's precision or smoothing parameter, it is the prior of 1/√value.
    """

    scale: float

    def __post_init__(self) -> None:
        check_number(self.scale, "scale", 0)

    def logpdf(self, value: float) -> float:
        """Return the log density at a standard deviation."""
        return (
            -0.5 * ((value / self.scale) ** 2 + math.log(math.pi / 2)) - math.log(self.scale)
            if value >= 0
            else -math.inf
        )


@dataclass(frozen=True)
class HalfStudentT:
    """The prior of a standard deviation that is `scale` times the size of a t variable (Gelman 2006).

    With `df=1` it is the half-Cauchy. Given to a term's precision or smoothing parameter, it is the prior of 1/√value.
    """

    df: float
    scale: float

    def __post_init__(self) -> None:
        check_number(self.df, "df", 0)
        check_number(self.scale, "scale", 0)

    def logpdf(self, value: float) -> float:
        """Return the log density at a standard deviation."""
        return math.log(2) + _log_t(value, self.df, self.scale) if value >= 0 else -math.inf


@dataclass(frozen=True)
class LKJ:
    """The prior of a correlation matrix R with density |R|^(eta - 1) (Lewandowski, Kurowicka and Joe 2009).

    With `eta=1` it is uniform, and a larger `eta` draws the correlations towards zero.
    """

    eta: float

    def __post_init__(self) -> None:
        check_number(self.eta, "eta", 0)

    def logpdf(self, value: float) -> float:
        """Return the log density at the correlation of a matrix with two rows."""
        if not -1 < value < 1:
            return -math.inf
        constant = math.lgamma(self.eta + 0.5) - math.lgamma(self.eta) - 0.5 * math.log(math.pi)
        return constant + (self.eta - 1) * (math.log1p(value) + math.log1p(-value))


class ScaleMixturePrior(ABC):
    """A prior of coefficients that are normal given a local variance each (Andrews and Mallows 1974).

    Its methods count a coefficient from its `location`, in the `units` of the prior, and work elementwise.
    """

    location: float
    # Whether the coefficients also share a global variance, which has the same prior as a local one.
    has_global_variance: ClassVar[bool] = False

    @abstractmethod
    def units(self, slope_units: Floats, information: float) -> Floats:
        """Return the sds (d,) of the coefficients when their local and global variances are 1.

        `slope_units` (d,) are the coefficients that move the predictor by 1 per sd of their covariate. `information`
        is the precision that the data would give an intercept alone.
        """

    @abstractmethod
    def log_mixing(self, log_variances: Floats) -> Floats:
        """Return the log prior density of the logs of local variances, up to a constant."""

    @abstractmethod
    def redrawn(self, rng: np.random.Generator, variances: Floats, squares: Floats) -> Floats:
        """Return the local variances after a Gibbs step, given the squares of their coefficients."""


@dataclass(frozen=True)
class StudentTPrior(ScaleMixturePrior):
    """The prior of a coefficient that is `location` plus `scale` times a t variable. With `df=1` it is the Cauchy."""

    df: float
    location: float = 0.0
    scale: float = 1.0

    def __post_init__(self) -> None:
        check_number(self.df, "df", 0)
        check_number(self.location, "location")
        check_number(self.scale, "scale", 0)

    def logpdf(self, value: float) -> float:
        """Return the log density at a value."""
        return _log_t(value - self.location, self.df, self.scale)

    def units(self, slope_units: Floats, information: float) -> Floats:
        return np.full(slope_units.size, float(self.scale))

    def log_mixing(self, log_variances: Floats) -> Floats:
        return -0.5 * self.df * (log_variances + np.expm1(-log_variances))

    def redrawn(self, rng: np.random.Generator, variances: Floats, squares: Floats) -> Floats:
        return (self.df + squares) / rng.chisquare(self.df + 1, squares.size)


@dataclass(frozen=True)
class LaplacePrior(ScaleMixturePrior):
    """The prior of the Bayesian lasso, with density exp(-|value - location| / scale) (Park and Casella 2008)."""

    scale: float
    location: float = 0.0

    def __post_init__(self) -> None:
        check_number(self.scale, "scale", 0)
        check_number(self.location, "location")

    def logpdf(self, value: float) -> float:
        """Return the log density at a value."""
        return -abs(value - self.location) / self.scale - math.log(2 * self.scale)

    def units(self, slope_units: Floats, information: float) -> Floats:
        return np.full(slope_units.size, float(self.scale))

    def log_mixing(self, log_variances: Floats) -> Floats:
        return log_variances - 0.5 * np.exp(log_variances)

    def redrawn(self, rng: np.random.Generator, variances: Floats, squares: Floats) -> Floats:
        # The precision is inverse Gaussian. This is the method of Michael, Schucany and Haas (1976), written for the
        # variance so that nothing cancels at a coefficient near zero.
        sizes, half = np.sqrt(squares), 0.5 * rng.chisquare(1, squares.size)
        larger = sizes + half + np.sqrt(half * (half + 2 * sizes))
        return np.where(rng.random(squares.size) * (larger + sizes) < larger, larger, squares / larger)


@dataclass(frozen=True)
class Horseshoe(ScaleMixturePrior):
    """The prior of many coefficients of which few are far from zero (Carvalho, Polson and Scott 2010).

    It applies per standard deviation of each covariate. `expected_nonzero` sets the scale of the half-Cauchy prior on
    their global sd, as in Piironen and Vehtari (2017). By default it is half of the coefficients.
    """

    expected_nonzero: float | None = None

    location = 0.0
    has_global_variance = True

    def __post_init__(self) -> None:
        if self.expected_nonzero is not None:
            check_number(self.expected_nonzero, "expected_nonzero", 0)

    def units(self, slope_units: Floats, information: float) -> Floats:
        count = slope_units.size
        nonzero = self.expected_nonzero or count / 2
        if nonzero >= count:
            raise ModelValidationError(
                f"{self!r} is the prior of {plural(count, 'coefficient')}, so expected_nonzero must be less than "
                f"{count}. If most are far from zero, use a StudentTPrior."
            )
        return slope_units * nonzero / (count - nonzero) / math.sqrt(information)

    def log_mixing(self, log_variances: Floats) -> Floats:
        return 0.5 * log_variances - np.logaddexp(0, log_variances)

    def redrawn(self, rng: np.random.Generator, variances: Floats, squares: Floats) -> Floats:
        # An auxiliary variable makes both conditionals exponential (Makalic and Schmidt 2016).
        first, second = rng.standard_exponential((2, squares.size))
        return (first / (1 + 1 / variances) + squares / 2) / second


def _log_t(value: float, df: float, scale: float) -> float:
    constant = math.lgamma((df + 1) / 2) - math.lgamma(df / 2) - 0.5 * math.log(df * math.pi) - math.log(scale)
    return constant - (df + 1) / 2 * math.log1p((value / scale) ** 2 / df)
