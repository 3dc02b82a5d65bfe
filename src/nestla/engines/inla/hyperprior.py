"""The hyperparameters' joint prior, in coordinates u that have no bounds."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import cycle
from typing import NamedTuple

import numpy as np
from scipy.special import betaln, expit

from nestla.model.structure import Structure
from nestla.numerics.arrays import Floats
from nestla.numerics.calculus.special import LOG_ROOT_TWO_PI
from nestla.parameters.parameter import Parameter
from nestla.parameters.scales import STANDARD_DEVIATION, Interval, LogVariance, Scale, Unbounded

# A standard deviation's default prior is a half-t (Gelman 2006). This is its scale, in units of the predictor. A
# smaller one shrinks real variation, and a larger one widens the intervals of a design with very few groups.
_SD_SCALE = 2.5
_SD_DF = 3  # fewer give way to a huge sd more readily, and leave a longer tail to integrate
_AUXILIARY_SD = 10.0  # of the log; a smaller one would pull a shape or a dispersion towards 1


class Density(NamedTuple):
    """One parameter's prior, as a density of its working value θ."""

    text: str
    log: Callable[[float], float]
    limits: tuple[float, float]


class Hyperprior:
    """The prior of the free parameters. u equals θ except near a limit, which it moves to infinity."""

    def __init__(self, structure: Structure) -> None:
        parameters = structure.parameters
        self.free = np.flatnonzero(list(map(_varies, parameters)))
        self.densities = [density for density in _densities(structure) if density]
        self._fixed = np.array([parameter.start for parameter in parameters])
        self.low, self.high = np.reshape([density.limits for density in self.densities], (-1, 2)).T

    def theta(self, u: Floats) -> Floats:
        """Return the whole of θ for one u, or for each row of a matrix."""
        theta = np.tile(self._fixed, (*u.shape[:-1], 1))
        theta[..., self.free] = self.low + np.logaddexp(0, u - self.low) - np.logaddexp(0, u - self.high)
        return theta

    def u(self, theta: Floats) -> Floats:
        """Return the u of the free parameters. A θ at or past a limit is first moved a little inside."""
        width = self.high - self.low
        margin = np.minimum(0.2, 0.2 * width)
        above = np.clip(theta[self.free] - self.low, margin, width - margin)
        return np.asarray(self.low + above + np.log(np.expm1(-above) / np.expm1(above - width)))

    def stretch(self, u: Floats) -> Floats:
        """Return dθ/du for each free parameter."""
        return np.asarray(expit(u - self.low) * expit(self.high - u) * -np.expm1(self.low - self.high))

    def log_densities(self, u: Floats) -> Floats:
        """Return the log density of each coordinate of u, (m,) or (k, m). The coordinates are independent."""
        pairs = zip(cycle(self.densities), self.theta(u)[..., self.free].ravel().tolist())
        return np.reshape([density.log(theta) for density, theta in pairs], u.shape) + np.log(self.stretch(u))


def _varies(parameter: Parameter) -> bool:
    return parameter.is_free and parameter.limits[0] < parameter.limits[1]


def _densities(structure: Structure) -> Iterator[Density | None]:
    for parameter in structure.response.parameters:
        is_sd = parameter.scale == STANDARD_DEVIATION
        yield _density(replace(parameter, marginal_share=float(is_sd)), parameter.start) if _varies(parameter) else None
    for block, _, coefficients, _ in structure.blocks:
        unit = structure.units[coefficients.start]
        for given, parameter in zip(block.parameters, block.integrated_parameters, strict=True):
            reference = 2 * math.log(unit) - math.log(parameter.marginal_share or 1)
            density = _density(parameter, reference) if _varies(parameter) else None
            yield density and density._replace(
                text=(repr(given.prior) if given.prior else density.text) + block.prior_remark
            )


def _density(parameter: Parameter, reference: float) -> Density:
    """Return a parameter's prior. At the θ `reference`, its term varies by one unit of the predictor."""
    scale, limits = parameter.scale, parameter.limits
    if not (parameter.prior or parameter.uniform_over):
        parameter = replace(parameter, prior=parameter.default_prior)
    if prior := parameter.prior:
        own = parameter.prior_scale or scale
        return Density(repr(prior), lambda theta: parameter.log_prior(theta) + log_jacobian(own, theta), limits)
    if parameter.uniform_over or isinstance(scale, Interval):
        low, high = limits = parameter.uniform_over or limits
        scale = Interval(scale.low, scale.high) if isinstance(scale, Interval) else scale  # whatever users read
        ends = sorted(float(scale.natural(end)) for end in limits)
        text = f"uniform from {ends[0]:.4g} to {ends[1]:.4g}"
        if isinstance(scale, LogVariance) and not parameter.is_linear:
            return Density(f"log-{text}", lambda theta: -math.log(high - low), limits)
        return Density(text, lambda theta: log_jacobian(scale, theta) - math.log(ends[1] - ends[0]), limits)
    if isinstance(scale, Unbounded):
        width = _SD_SCALE * math.sqrt(_SD_DF)
        level = float(betaln(0.5, _SD_DF / 2)) + math.log(width)
        text = f"t with {_SD_DF} df and scale {_SD_SCALE * scale.unit:.4g}"
        return Density(text, lambda theta: -(_SD_DF + 1) / 2 * math.log1p((theta / width) ** 2) - level, limits)
    if share := parameter.marginal_share:
        center, constant = reference + math.log(_SD_DF * _SD_SCALE**2), float(betaln(0.5, _SD_DF / 2))

        def half_t(theta: float) -> float:
            return 0.5 * (theta - center) - (_SD_DF + 1) / 2 * math.log1p(math.exp(theta - center)) - constant

        sd, subject = _SD_SCALE * math.exp(reference / 2) * scale.unit, ""
        if scale.power != 2:
            sd, subject = sd * math.sqrt(share), " on its term's typical sd"
        return Density(f"half-t with {_SD_DF} df and scale {sd:.4g}{subject}", half_t, limits)
    center, spread = scale.working(1), _AUXILIARY_SD * abs(scale.power)
    return Density(
        f"log-normal with median 1 and log sd {_AUXILIARY_SD:g}",
        lambda theta: -0.5 * ((theta - center) / spread) ** 2 - math.log(spread) - LOG_ROOT_TWO_PI,
        limits,
    )


def log_jacobian(scale: Scale, theta: float) -> float:
    """Return the log of the absolute derivative of a parameter's natural value in θ."""
    if isinstance(scale, Interval):
        of_logit = -abs(theta) - 2 * math.log1p(math.exp(-abs(theta)))
        return math.log(scale.high - scale.low) + of_logit + scale.log_stretch(theta)
    if isinstance(scale, Unbounded):
        return math.log(scale.unit)
    return theta / scale.power + math.log(scale.unit / abs(scale.power))
