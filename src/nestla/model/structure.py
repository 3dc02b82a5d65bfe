"""The structure of a model is all that it learned from its training rows. It can encode any rows, and holds none."""

from collections.abc import Collection, Iterable, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property

import numpy as np

from nestla.data.table import Table
from nestla.errors import DataContractError, ModelValidationError, warn
from nestla.formula.expressions import numbers
from nestla.model.constraints import independent, on_coefficients
from nestla.model.description import Description, offset_name
from nestla.model.layout import Placed, PriorPattern
from nestla.model.response import Response
from nestla.numerics.arrays import Floats, Ints, Mask, require_within
from nestla.numerics.design.columns import Columns
from nestla.numerics.design.design import Rows
from nestla.numerics.linalg.solver import Constraints
from nestla.numerics.runtime.memory import require_memory
from nestla.terms.base import VAGUE_SD, Block, NewLevelCovariance, Projection, Role


class Structure:
    """A structure lays out the blocks' coefficients and hyperparameters, and encodes rows as their design."""

    def __init__(
        self,
        description: Description,
        response: Response,
        blocks: Sequence[tuple[int, Block]],
        units: Sequence[float],
        vague_sd: float = VAGUE_SD,
    ) -> None:
        """Lay out the blocks. Each comes with its predictor's index, and `units` gives each predictor's scale.

        `vague_sd` is the prior standard deviation of a flat coefficient, in those units.
        """
        if not blocks:
            raise ModelValidationError("The model has no coefficients. Give it an intercept or a term.")
        self.description, self.response = description, response
        self.predictor_units, self.vague_sd = tuple(units), vague_sd
        require_within(response.predictors, max(predictor + block.span - 1 for predictor, block in blocks))
        # The Hessian of a partial likelihood is exact only in the border, so only random terms may stay out of it.
        is_partial = any(block.role == "nuisance" for _, block in blocks)
        dense = [j for j, (_, own) in enumerate(blocks) if is_partial and not own.is_random and own.role != "nuisance"]
        sizes, bases, bounds = zip(*((block.size, block.basis, block.bounds) for _, block in blocks), strict=True)
        self.columns = Columns(sizes, bases, bounds, dense)
        self.parameters = list(response.parameters)
        self.blocks: list[Placed] = []
        self.units, self.center = np.empty((2, self.columns.size))
        for (predictor, block), coefficients in zip(blocks, self.columns.slices, strict=True):
            first = len(self.parameters)
            self.parameters += block.parameters
            self.blocks.append(Placed(block, predictor, coefficients, slice(first, len(self.parameters))))
            self.units[coefficients], self.center[coefficients] = units[predictor], block.center
        if self.columns.bounds:
            self.units[self.columns.bounds.places], response.is_quadratic = 1, False
        self.imposed: Floats = np.zeros((0, self.columns.size))  # the user's constraints
        self.origin: Floats = np.zeros(0)  # the shift of the center that those constraints required
        self._only: frozenset[str] | None = None
        names: set[str] = set()
        for parameter in (parameter for parameter in self.parameters if not parameter.is_borrowed):
            if parameter.name in names:
                raise ModelValidationError(
                    f"Two hyperparameters are both named '{parameter.name}'. Rename or remove one."
                )
            names.add(parameter.name)
        require_memory(8 * self.panel_size, self.factor_purpose)

    @cached_property
    def prior_pattern(self) -> PriorPattern:
        return PriorPattern(self.blocks, self.columns, len(self.parameters))

    @property
    def main_unit(self) -> float:
        """Return the natural scale of the main predictor."""
        return float(max((self.units[p.coefficients].max() for p in self.blocks if not p.predictor), default=1.0))

    @property
    def panel_size(self) -> int:
        """Return the number of entries in the dense columns of XᵀWX."""
        return self.columns.raw_size * (self.columns.raw_size - self.columns.sparse_size)

    @property
    def factor_purpose(self) -> str:
        """Return how an error about memory describes this model."""
        largest = max((placed.block for placed in self.blocks), key=lambda block: block.size)
        return f"A model whose largest term is '{largest.name}' ({largest.size:,} coefficients)"

    @property
    def by_predictor(self) -> list[tuple[Placed, Ints | slice]]:
        """Return each block with its coefficients' positions. One that several predictors share comes in parts."""
        return [(placed, placed.coefficients) for placed in self.blocks]

    def in_role(self, role: Role) -> list[Placed]:
        return [placed for placed in self.blocks if placed.block.role == role]

    def mask_of(self, blocks: Iterable[Placed]) -> Mask:
        """Return a mask (p,) of the coefficients of some blocks."""
        is_chosen = np.zeros(self.columns.size, dtype=bool)
        for placed in blocks:
            is_chosen[placed.coefficients] = True
        return is_chosen

    @property
    def shown_fixed(self) -> list[Placed]:
        """Return the blocks of fixed effects that are not absorbed."""
        return [placed for placed in self.in_role("fixed") if not placed.block.is_absorbed]

    def reported_thetas(self, thetas: Floats) -> Floats:
        """Return, for each row of θ, (k, m), the working values of the hyperparameters that users read."""
        reported, count = thetas.copy(), len(self.response.parameters)
        reported[:, :count] = self.response.family.reported_thetas(thetas[:, :count])
        for block, _, _, parameters in self.blocks:
            reported[:, parameters] = block.reported_thetas(thetas[:, parameters])
        return reported

    def chunks(self, table: Table) -> list[Table]:
        """Split a table into chunks. Each accumulates its own XᵀWX, so a wide model gets longer and fewer chunks."""
        return table.chunks(at_least=self.panel_size // 4 + self.columns.sparse_size)

    def encode(self, table: Table) -> Rows:
        """Return the design of some training rows."""
        return Rows.pack(self.columns, len(table), [(p.predictors, p.block.encode(table)) for p in self.blocks])

    def project(self, table: Table, theta: Floats) -> tuple[Rows, Floats]:
        """Return the design of any rows, and the variance that new levels and times add to the predictors, (K, n)."""
        strips, variance = [], np.zeros((self.response.predictors, len(table)))
        for placed in self.blocks:
            block, predictor, _, parameters = placed
            if self._only is not None and block.name not in self._only:
                projection = Projection([])
            elif block.name in self._reduced:
                projection = Projection(block.project_without(table, self.description.excluded))
            else:
                projection = block.project(table, theta[parameters])
            strips.append((placed.predictors, projection.strips))
            variance[predictor] += projection.variance
        return Rows.pack(self.columns, len(table), strips).checked(self.columns, len(variance)), variance

    def new_level_covariances(self, table: Table, theta: Floats) -> list[tuple[int, NewLevelCovariance]]:
        """Return each term's prior covariance of new levels and times, if it has any, with its predictor's index."""
        kept = [placed for placed in self.blocks if placed.block.name not in self._reduced]
        return [
            (k, found)
            for block, k, _, parameters in kept
            if (found := block.new_level_covariance(table, theta[parameters]))
        ]

    def warn_about(self, table: Table) -> None:
        """Give the blocks' warnings about some rows that are to be predicted."""
        for block, *_ in self.blocks:
            for message in [] if block.name in self._reduced else block.warnings(table):
                warn(message)

    def new_groups(self, table: Table) -> dict[str, Mask]:
        """Return the groupings that have new levels in some of these rows, and for each a mask (n,) of those rows."""
        blocks = (placed.block for placed in self.blocks if placed.block.name not in self._reduced)
        return {name: rows for block in blocks for name, rows in block.new_groups(table).items() if rows.any()}

    def without(self, components: Collection[str]) -> "Structure":
        """Return a copy whose predictions leave out the named components of terms."""
        reduced = copy(self)
        reduced.description = replace(self.description, excluded=frozenset(components))
        return reduced

    def with_blocks(self, blocks: Sequence[Block]) -> "Structure":
        """Return a copy with blocks that differ from its own only in the values of their precisions."""
        changed = copy(self)
        changed.blocks = [placed._replace(block=block) for placed, block in zip(self.blocks, blocks, strict=True)]
        changed.prior_pattern = PriorPattern(changed.blocks, self.columns, len(self.parameters))
        return changed

    def only(self, blocks: Collection[str]) -> "Structure":
        """Return a copy whose design has zeros for all but these blocks, even for those that the family needs."""
        reduced = copy(self)
        reduced._only = frozenset(blocks)
        return reduced

    @property
    def _reduced(self) -> list[str]:
        """Return the names of the terms that have a component left out."""
        terms = (term for predictor in self.description.predictors for term in predictor.terms)
        return (
            [term.name for term in terms if self.description.excluded & term.components().keys()]
            if self.description.excluded
            else []
        )

    @property
    def lacks_fixed_effects(self) -> bool:
        return any(placed.block.name in self._reduced for placed in self.in_role("fixed"))

    @property
    def hidden(self) -> Ints:
        """Return the indices of the coefficients that are transformed before they are reported."""
        numbers = np.arange(self.columns.size)  # Saved draws hold them in the order of the blocks, not that of x.
        hiding = (p.coefficients for p in self.blocks if p.block.report is not None or p.block.bounds)
        return np.concatenate([numbers[:0], *(numbers[coefficients] for coefficients in hiding)])

    def encode_known(self, table: Table) -> Rows:
        """Return the design of new rows, and raise an error if any has a level or time without a coefficient."""
        theta = np.array([parameter.start for parameter in self.parameters])
        rows, variance = self.project(table, theta)
        for block, _, _, parameters in self.blocks if variance.any() else ():
            if np.any(is_new := block.project(table, theta[parameters]).variance > 0):
                raise DataContractError(
                    f"Row {table.positions[is_new][0]} has a level or time of {block.name} that the fit never saw, "
                    "and so has no coefficient for. Fit the model to these rows first."
                )
        return rows

    def can_predict(self, table: Table) -> Mask:
        """Return a mask, (n,), of the rows with finite covariates and known levels of every fixed factor."""
        names = [name for name in self.description.covariate_names if name in table.columns]
        usable = ~table.missing(names) & np.all([np.isfinite(table[name].values) for name in names], axis=0)
        rows = table.take(usable)
        known = [factor.match(rows) >= 0 for placed in self.blocks for factor in placed.block.closed_factors]
        usable[usable] = np.all(known, axis=0)
        return usable

    def settle_center(self, aliased: Ints) -> None:
        """Fix the point from which the engines measure coefficients. It meets every constraint."""
        self.center[aliased] = 0
        if equations := self.description.constraints:
            matrix = on_coefficients(equations, self.blocks, aliased)
            values = np.array([equation.value for equation in equations]) - matrix @ self.center
            self.imposed, self.origin = independent(matrix, values, self.constraints().without(aliased).dense)
            self.center += self.origin

    def constraints(self) -> Constraints:
        own = [(p.coefficients.start, p.block.constraints) for p in self.blocks if p.block.constraints]
        return Constraints.joined(self.columns.size, [*own, (0, Constraints(self.imposed, np.zeros(0, np.int64)))])


def offsets(description: Description, table: Table) -> Floats:
    """Return the offset of each predictor, with shape (K, n)."""
    total = np.zeros((len(description.predictors), len(table)))
    for row, predictor in zip(total, description.predictors, strict=True):
        for expression in predictor.offsets:
            if offset_name(expression) not in description.excluded:
                row += numbers(expression, table)
    return total
