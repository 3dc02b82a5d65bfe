"""What engines and results read of the blocks that depend on the time of a survival model."""

from abc import abstractmethod

from nestla.data.table import Table
from nestla.numerics.arrays import Floats, Ints
from nestla.terms.base import Block


class TimeVarying(Block):
    """A block of curves in log time u, each of w adjacent coefficients. A row has a multiple of one of them."""

    # The map (w, w) from a curve's coefficients to its slopes, in the basis of a spline baseline with the same knots
    to_slopes: Floats
    means: Floats  # (w,) are taken from the functions that have those slopes and vanish at the spline's anchor

    @abstractmethod
    def loadings(self, table: Table) -> tuple[Ints, Floats]:
        """Return the first coefficient of each row's curve, and the number that multiplies that curve, both (n,)."""

    @abstractmethod
    def functions(self, u: Floats) -> Floats:
        """Return the w functions of which a curve is made, along a new last axis."""


class Levels(Block):
    """The block of a baseline that a partial likelihood leaves free. It has `periods` coefficients for each stratum.

    With no periods it has one coefficient, which nothing reads. See `PartialLikelihood` for their purpose.
    """

    role = "nuisance"
    periods: int
