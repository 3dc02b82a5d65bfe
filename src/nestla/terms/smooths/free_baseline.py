"""The term that gives a Cox model its strata, and the levels of its baseline."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from nestla.data.table import Table
from nestla.formula.tree import Node
from nestla.numerics.arrays import Floats, require
from nestla.numerics.design.strips import Strip
from nestla.terms.base import Block, Term
from nestla.terms.follow_up import Levels
from nestla.terms.precisions.base import Constant
from nestla.terms.training import Training
from nestla.terms.variables import Factor, underlying
from nestla.terms.view import View

# The strata share this many periods, and each has at least one. More leave less of the Hessian out, and slow a pass.
_PERIODS = 6


@dataclass(frozen=True)
class FreeBaseline(Term):
    """It adds nothing to the predictor. It `has_levels` if the model may have random terms."""

    strata: Node | None
    has_levels: bool

    name = "baseline"

    @property
    def inputs(self) -> tuple[Node, ...]:
        return (underlying(self.strata),) if self.strata else ()

    @property
    def label_inputs(self) -> tuple[Node, ...]:
        return self.inputs

    def bind(self, data: Training) -> Block:
        factor = Factor.learn(self.strata, data) if self.strata else None
        return LevelsBlock(factor, max(_PERIODS // (len(factor.levels) if factor else 1), 1) * self.has_levels)


class LevelsBlock(Levels):
    """The likelihood gives the levels a proper density, so their prior is 1. Users never see them."""

    name = FreeBaseline.name
    starts_at_zero = True

    def __init__(self, factor: Factor | None, periods: int) -> None:
        self.factor, self.periods, self.closed_factors = factor, periods, [factor] if factor else []
        self.size = periods * (len(factor.levels) if factor else 1) or 1
        require(periods <= 1 or self.size <= 64, "a baseline with many strata has one period in each")
        every = np.arange(self.size)
        self.precision = Constant(sparse.coo_array((np.full(self.size, float(not periods)), (every, every))), 0.0)
        self.report = sparse.csr_array((0, self.size))
        self.basis = [np.eye(self.size)] if periods > 1 else []  # which puts them in the dense border

    def encode(self, table: Table) -> list[Strip]:
        """Return zeros, which only tell the Hessian's pattern of each row's stratum."""
        codes = self.factor.codes(table) if self.factor else 0
        return [Strip(codes, np.zeros((len(table), 1)))] if self.periods == 1 else []

    def label_design(self, design: Floats) -> Floats:
        return design[:, :0]

    def labels(self) -> list[str]:
        return []

    def views(self, horizon: int | None, rows: Table | None) -> list[View]:
        return []
