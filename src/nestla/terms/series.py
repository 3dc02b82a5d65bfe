"""The terms for a series along an ordered index. Their blocks are in `temporal`."""

from dataclasses import dataclass
from typing import ClassVar

from nestla.arguments import check_count, check_number
from nestla.formula.options import positive, whole
from nestla.formula.tree import Node
from nestla.parameters.declared import Setting, check_setting
from nestla.terms.base import Block
from nestla.terms.products.copies import GroupableTerm
from nestla.terms.temporal.ar1 import AR1Block
from nestla.terms.temporal.random_walks import RW1Block, RW2Block
from nestla.terms.temporal.seasonal import SeasonalBlock
from nestla.terms.training import Training


@dataclass(frozen=True)
class OrderedTerm(GroupableTerm):
    """A term with an effect for each value of an ordered `index`."""

    index: str | Node


@dataclass(frozen=True)
class Trend(OrderedTerm):
    """An ordered term that can serve as the main effect of time in a space-time model."""

    precision: Setting = 1.0

    def main_effect(self) -> tuple[str, Node] | None:
        return None if self.by else ("time", self.inputs[0])


@dataclass(frozen=True)
class RW1(Trend):
    """A series whose steps are independent N(0, 1/precision). It sums to zero."""

    functions = ("rw1",)

    def bind_one(self, data: Training) -> Block:
        return RW1Block.learn(self.name, self.inputs[0], self.precision, data)


@dataclass(frozen=True)
class RW2(Trend):
    """A series whose second differences are independent N(0, 1/precision). It sums to zero.

    It has a free slope of its own, unless the fixed effects already hold that trend.
    """

    functions = ("rw2",)

    def bind_one(self, data: Training) -> Block:
        return RW2Block.learn(self.name, self.inputs[0], self.precision, data)


@dataclass(frozen=True, init=False)
class AR1(Trend):
    """A stationary series in which times h steps apart have covariance rho^h / precision."""

    rho: Setting = 0.5

    functions = ("ar1",)
    estimated = ("precision", "rho")

    def __init__(  # written out so that `group` can be passed by position
        self,
        name: str,
        index: str | Node,
        precision: Setting = 1.0,
        rho: Setting = 0.5,
        group: str | Node | None = None,
        *,
        over: str = "iid",
        group_rho: Setting | None = None,
        by: str | Node | None = None,
    ) -> None:
        object.__setattr__(self, "rho", rho)
        super().__init__(name, index, precision, group=group, over=over, group_rho=group_rho, by=by)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_setting(self.rho, f"The rho of '{self.name}'", -1, 1)

    def bind_one(self, data: Training) -> Block:
        return AR1Block.learn(self.name, self.inputs[0], self.precision, self.rho, data)


@dataclass(frozen=True)
class Seasonal(OrderedTerm):
    """A series whose sums over `period` neighbouring steps are independent N(0, 1/precision).

    That leaves the exactly periodic patterns free. They have a precision of `ridge`, or else the vague prior.

    It needs whole steps, and more levels than `period`.
    """

    period: int
    precision: Setting = 1.0
    ridge: float | None = None

    functions = ("seasonal",)
    options: ClassVar = {**OrderedTerm.options, "period": whole(2, 10_000), "ridge": positive}
    required = ("period",)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count(self.period, f"The period of '{self.name}'", 2)
        if self.ridge is not None:
            check_number(self.ridge, f"The ridge of '{self.name}'", 0)

    def bind_one(self, data: Training) -> Block:
        return SeasonalBlock.learn(self.name, self.inputs[0], int(self.period), self.precision, self.ridge, data)
