"""The hyperparameters of a Matérn field, with their starts, limits and default priors."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from nestla.errors import ModelValidationError, listing
from nestla.parameters.declared import ESTIMATE, Setting
from nestla.parameters.parameter import Parameter
from nestla.parameters.scales import STANDARD_DEVIATION, LogVariance, Scale, Unbounded
from nestla.priors import PCPrecision, PCRange
from nestla.terms.spatial.spde import Ellipse
from nestla.terms.training import Training

# The longest estimated range, in widths of the data. Longer ones fit almost alike, so the search would only drift.
_LONGEST_IN_WIDTHS = 5
# The range at the second start, in edges. A shorter one finds finer structure, but the mesh represents it less well.
_SHORT_RANGE_IN_EDGES = 5
# The limit of each component of the log ratio of two ranges. A higher one leaves the precision worse conditioned.
_MOST_LOG_RATIO = 3.0
# The prior sd of each component. A lower one pulls harder towards equal ranges.
_LOG_RATIO_SD = 1.0


@dataclass(frozen=True)
class AnisotropyPrior:
    """A normal prior on a component of an `Ellipse`'s direction. It is a density of the component's exponential."""

    sd: float

    def __repr__(self) -> str:
        return f"any direction, and a log ratio of the ranges that is Rayleigh with scale {self.sd:g}"

    def logpdf(self, value: float) -> float:
        return -0.5 * (math.log(value) / self.sd) ** 2 - math.log(value * self.sd * math.sqrt(2 * math.pi))


def field_parameters(
    name: str, settings: Sequence[Setting | None], nu: float, dimension: int, width: float, data: Training
) -> list[Parameter]:
    """Return the hyperparameters of a field over data of this `width`.

    `settings` are the sd and the range, and for an anisotropic field also the minor range and the angle. Such a field's
    working values are those of an `Ellipse`, so only together do they give what their names say.
    """
    # The data determine sd² / range^2ν best, and in this scale of the range that ridge is straight.
    scale = LogVariance(2 * nu, width)
    names = ("sd", "range", "minor_range", "angle")
    scales: list[Scale] = [data.per_unit(STANDARD_DEVIATION), scale, replace(scale, steps_in_logs=True), Unbounded()]
    starts = math.log(0.25 * data.unit**2), scale.working(0.3 * width), 0.0, 0.0
    sd, *shape = (
        data.settings.bind(ESTIMATE if setting is None else setting, f"{own}({name})", own_scale, start)
        for setting, own, own_scale, start in zip(settings, names, scales, starts, strict=False)
    )
    if isinstance(prior := shape[0].prior, PCPrecision):
        raise ModelValidationError(f"{prior!r} is a prior of variances. For '{shape[0].name}' use PCRange.")
    shape = _as_ellipse(shape) if shape[1:] else shape
    shape[0] = replace(shape[0], default_prior=PCRange(0.1 * width, 0.25, dimension))
    return [replace(sd, marginal_share=1.0), *shape]


def _as_ellipse(axes: Sequence[Parameter]) -> list[Parameter]:
    """Return the parameters of an `Ellipse` in place of those of two ranges and an angle."""
    major, minor, angle = axes
    if not any(each.is_free for each in axes):
        reach, *direction = Ellipse.of(*(float(each.scale.natural(each.start)) for each in axes))
        starts = major.scale.working(reach), *direction
        return [replace(each, start=start) for each, start in zip(axes, starts, strict=True)]
    if any(each.prior or each.typical is not None for each in axes):
        raise ModelValidationError(
            f"{listing(each.name for each in axes)} are estimated together. Fix all three, or leave them all to be "
            "estimated, with no priors or bounds."
        )
    prior, limits = AnisotropyPrior(_LOG_RATIO_SD), (-_MOST_LOG_RATIO, _MOST_LOG_RATIO)
    free = (replace(p, limits=limits, default_prior=prior, prior_scale=LogVariance(1)) for p in (minor, angle))
    return [major, *free]


def within_mesh(
    parameters: Sequence[Parameter], width: float, edge: float, longest: float, is_first: bool
) -> list[Parameter]:
    """Return the hyperparameters with the range kept between an `edge` and the `longest` that the mesh can hold.

    Only the `is_first` mesh gets a second start, since a refined one starts from the optimum that a coarser one chose.
    That is far from a variance of zero, and along the ridge that is left steps in logs are truer than linear ones.
    """
    sd, range_, *direction = parameters
    working = range_.scale.working
    if is_first:
        sd = replace(sd, undersmoothed=sd.start if sd.typical is None else sd.typical)
        range_ = replace(range_, undersmoothed=working(_SHORT_RANGE_IN_EDGES * edge), is_range=True)
    else:
        sd, range_ = map(_in_logs, (sd, range_))
    longest = max(min(_LONGEST_IN_WIDTHS * width, longest), 2 * edge)
    return [sd, range_.within(working(edge), working(longest)), *direction]


def _in_logs(parameter: Parameter) -> Parameter:
    assert isinstance(parameter.scale, LogVariance)
    return replace(parameter, scale=replace(parameter.scale, steps_in_logs=True))
