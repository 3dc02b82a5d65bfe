from dataclasses import dataclass

import numpy as np
from scipy.special import stdtr

from nestla.families.base import AuxiliaryParameter, Moments, Observations
from nestla.families.gaussian import SIGMA, LocationFamily
from nestla.numerics.arrays import Floats
from nestla.numerics.calculus.jet import Value
from nestla.numerics.calculus.special import LOG_ROOT_TWO_PI, stirling_error
from nestla.parameters.declared import Setting
from nestla.parameters.scales import PRECISION


@dataclass(frozen=True)
class StudentT(LocationFamily):
    """Errors that are `sigma` times a t variable with `df` degrees of freedom, so that outliers count for less.

    An estimated `df` is at least 1, and on Gaussian data the summary notes that it is on its boundary. Standard errors
    use the observed information, so they differ from those of mgcv's `scat`.
    """

    df: Setting = 4.0

    key, label = "student-t", "Student-t"
    special_cases = (("gaussian", 1),)
    links = ("identity",)
    is_concave, is_orthogonal = False, True
    auxiliaries = (
        SIGMA,
        # Below 1 there is no mean, and the likelihood can be maximised by a spike at a few rows.
        AuxiliaryParameter(
            "df", PRECISION, "the tails are no heavier than a Gaussian's", keyword="formulas", limits=(1, 1e8)
        ),
    )

    def log_density(self, rows: Observations, eta: Value, sigma: Value, df: Value) -> Value:
        half = 0.5 * df
        # This is log Γ(½df + ½) - log Γ(½df) - ½ log ½df, in a form that vanishes smoothly as df grows.
        ratio = half * np.log1p(1 / df) - 0.5 + stirling_error(half + 0.5) - stirling_error(half)
        return (ratio - np.log(sigma)) - np.log1p(np.square(eta - rows.y) / (np.square(sigma) * df)) * (half + 0.5)

    def draw(self, rng: np.random.Generator, rows: Observations, eta: Floats, sigma: Value, df: Value) -> Value:
        return eta + sigma * rng.standard_t(df, eta.shape)

    def cdf(self, rows: Observations, eta: Floats, sigma: Value, df: Value) -> Value:
        return stdtr(df, (rows.y - eta) / sigma)

    def log_constant(self, rows: Observations) -> Value:
        return -LOG_ROOT_TWO_PI

    def initial_auxiliaries(self, moments: Moments) -> tuple[float, ...]:
        return np.sqrt(moments.variance), 6.0
