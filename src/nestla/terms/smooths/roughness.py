"""The log slopes of a monotone spline have a prior that penalises their differences."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nestla.formula.options import Options, flag, items, whole, word
from nestla.numerics.arrays import Floats, require_shape
from nestla.parameters.declared import ESTIMATE
from nestla.parameters.parameter import Parameter, Settings
from nestla.parameters.scales import PRECISION
from nestla.priors import PCPrecision
from nestla.terms.precisions.base import Summed

# The most slopes in one term. Their precision is dense, so time grows as the cube of their number.
MAX_SLOPES = 1_000
WIGGLE_OPTIONS = ("internal_knots", "penalty_order", "double_penalty")
# The names of the penalties on the log slopes, on their differences and on their second differences
ORDERS = ("slope", "curvature", "curvature-change")
# The prior sd of the penalised differences when the search starts. A larger one starts with a more flexible curve.
_TYPICAL_SD = 0.3
# The largest that it may become. More allows sharper bends, but lets slopes overflow or vanish.
_LARGEST_SD = 5.0
# Under integration, the log slopes' typical sd passes this with a probability of 0.01. A larger one lets a spline
# flatten over whole stretches, which gives the posterior several modes.
_UNLIKELY_SD = 3.0
# The prior sd of log slopes that no penalty covers. A larger one shrinks less, and conditions H worse.
VAGUE_LOG_SD = 100.0


class Wiggle(NamedTuple):
    """The options of `linkwiggle()` and `timewiggle()`."""

    internal_knots: int | None = None
    orders: tuple[int, ...] = (1,)  # the orders of the differences that are penalised
    double_penalty: bool = True

    def with_options(self, options: Options) -> "Wiggle":
        given = options.given.get("penalty_order")
        nodes = items(given) if given else ()
        names = [
            ORDERS[whole(1, 3)(node) - 1]
            if node.kind == "number"
            else word((*ORDERS, "all"))(replace(node, kind="name", value=str(node.value or node.text).replace(" ", "")))
            for node in nodes
        ]
        return Wiggle(
            options.get("internal_knots", whole(0, 40), self.internal_knots),
            tuple(order for order, name in enumerate(ORDERS) if {name, "all"} & set(names)) or self.orders,
            options.get("double_penalty", flag, self.double_penalty),
        )


class Roughness(NamedTuple):
    """The prior of one curve's log slopes, which are `rotation` (p, p) times its coefficients.

    The coefficients have the precision `fixed` (p, p), plus each of `parts` (m, p, p) times its smoothing parameter.
    """

    rotation: Floats
    fixed: Floats
    parts: Floats
    parameters: tuple[Parameter, ...]

    @classmethod
    def of(
        cls, name: str, size: int, wiggle: Wiggle, settings: Settings, level_sd: float = 0, pinned: int | None = None
    ) -> "Roughness":
        """Return the prior of `size` log slopes. One is `pinned` at zero, or else their mean has the sd `level_sd`."""
        places = np.arange(size) - (pinned or 0)
        free = places if pinned is None else np.flatnonzero(places)
        smoothest = np.vander(places[free], 2, increasing=True)[:, pinned is not None :]
        rotation = np.linalg.qr(smoothest, "complete")[0]
        rotation *= np.where(rotation[-1] < 0, -1, 1)
        parts = {}
        for order in wiggle.orders:
            differences = np.diff(np.eye(size), order, axis=0)[:, free] @ rotation
            differences[:, : max(order - (pinned is not None), 0)] = 0
            if differences.any():
                parts[f", {ORDERS[order]}" * (len(wiggle.orders) > 1)] = differences.T @ differences
        is_open = np.diagonal(sum(parts.values(), np.zeros_like(rotation))) == 0
        fixed = is_open / VAGUE_LOG_SD**2
        if pinned is None:
            fixed[0], is_open[0] = 1 / (size * level_sd**2), False
        if wiggle.double_penalty and is_open.any():
            parts[", null"] = np.diag(is_open * 1.0)
        parameters = tuple(_smoothing(f"lambda({name}{suffix})", part, settings) for suffix, part in parts.items())
        return cls(
            rotation, np.diag(fixed), np.reshape(list(parts.values()), (len(parts), *rotation.shape)), parameters
        )

    def no_stiffer_than(self, sd: float) -> "Roughness":
        """Return the prior whose estimated penalties each leave the log slopes at least this typical sd."""
        parameters = (
            own.within(low=math.log(sd**2 / own.marginal_share)) if own.marginal_share and not own.prior else own
            for own in self.parameters
        )
        return self._replace(parameters=tuple(parameters))

    def require_size(self, size: int) -> None:
        """Raise an error unless this is a prior of `size` coefficients."""
        require_shape(self.rotation, size, size)
        require_shape(self.fixed, size, size)
        require_shape(self.parts, len(self.parameters), size, size)

    def precision(self, curves: int = 1) -> Summed:
        """Return the precision of some curves that share their smoothing parameters."""
        copies = np.eye(curves)
        return Summed(np.kron(copies, self.fixed), np.kron(copies[None], self.parts))


def _smoothing(name: str, penalty: Floats, settings: Settings) -> Parameter:
    parameter = settings.bind(ESTIMATE, name, PRECISION, 2 * math.log(_TYPICAL_SD))
    share = float(np.linalg.pinv(penalty, hermitian=True).diagonal().mean())
    prior = PCPrecision(_UNLIKELY_SD / math.sqrt(share), 0.01) if share else None
    return replace(parameter, marginal_share=share, default_prior=prior).within(high=2 * math.log(_LARGEST_SD))
