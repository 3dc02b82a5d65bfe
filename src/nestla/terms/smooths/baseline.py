"""A monotone spline of the response serves as a survival baseline, or as a transformation to normality."""

from dataclasses import dataclass

from nestla.data.table import Table
from nestla.families.curves import CurveFamily
from nestla.families.indexed import SCALE
from nestla.families.transformation import Transformation
from nestla.formula.expressions import can_evaluate
from nestla.formula.tree import Node
from nestla.numerics.arrays import Floats
from nestla.numerics.calculus.splines import MonotoneSpline
from nestla.numerics.design.strips import Strip
from nestla.terms.base import Block, Term
from nestla.terms.smooths.blocks import MonotoneBlock
from nestla.terms.smooths.roughness import VAGUE_LOG_SD, Roughness, Wiggle
from nestla.terms.training import Training
from nestla.terms.variables import Factor, underlying
from nestla.terms.view import View

# A bend that the penalty takes out of the spline is put down to the scale, with a standard error that trusts the
# straighter curve. So beside a scale the slopes may always differ by about this log ratio. More adds noise to the fit.
_LEAST_SD_BESIDE_SCALE = 0.7


@dataclass(frozen=True)
class Baseline(Term):
    """The term that gives a family the spline M(u) and M′(u) at the response.

    It also gives M(u) at any entry time, and at the start of any interval in which an event fell.
    """

    family: Transformation
    response: Node
    slope: float  # an initial estimate, on which the prior of the slopes is centred
    wiggle: Wiggle
    by: Node | None = None

    name = "baseline"

    @property
    def inputs(self) -> tuple[Node, ...]:
        """Return only the `by` variable. A prediction is a whole curve, so it reads no time."""
        return (underlying(self.by),) if self.by else ()

    def bind(self, data: Training) -> Block:
        assert self.family.spline is not None
        roughness = Roughness.of(self.name, self.family.spline.size, self.wiggle, data.settings, VAGUE_LOG_SD)
        if SCALE in self.family.further and not data.settings.is_integrated:
            roughness = roughness.no_stiffer_than(_LEAST_SD_BESIDE_SCALE)
        return BaselineBlock(self, Factor.learn(self.by, data) if self.by else None, roughness)


class BaselineBlock(MonotoneBlock):
    def __init__(self, term: Baseline, factor: Factor | None, roughness: Roughness) -> None:
        assert term.family.spline is not None
        super().__init__(term.name, term.family.spline, factor, roughness, term.slope)
        self._family, self._response, self.span = term.family, term.response, len(term.family.of_spline)

    def encode(self, table: Table) -> list[Strip]:
        first = self._curve_of(table) * self.spline.size
        return [Strip(first, values) for values in spline_values(self.spline, self._family, self._response, table)]

    def coefficient_names(self) -> list[str]:
        return [f"baseline:M{name.removeprefix(self.name)}" for name in super().coefficient_names()]

    def views(self, horizon: int | None, rows: Table | None) -> list[View]:
        return []


def spline_values(spline: MonotoneSpline, family: CurveFamily, response: Node, table: Table) -> list[Floats]:
    """Return the spline's functions (n, size) for each of the family's `of_spline`, or nothing without a response."""
    if not all(can_evaluate(node, table) for node in (response, *family.outcomes[1:])):
        return []
    own, *earlier = (spline.series(family.clock(each), 1) for each in family.spline_points(response, table))
    return [next(series) for series in (own, own, *earlier)]
