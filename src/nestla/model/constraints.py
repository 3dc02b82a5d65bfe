"""The constraints Ax = e that a user imposes on the labels of a model."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from nestla.arguments import check_name, check_number
from nestla.errors import ArgumentTypeError, CompilationError, ModelValidationError, suggestion
from nestla.model.layout import Placed
from nestla.numerics.arrays import Floats, Ints

_REDUNDANT = 1e-9  # what earlier rows leave of one that they imply


@dataclass(frozen=True)
class Equation:
    """Σ coefficient · label = value."""

    coefficients: tuple[tuple[str, float], ...]
    value: float

    @classmethod
    def read(cls, row: object) -> "Equation":
        if isinstance(row, Equation):
            return row
        mapping, value = row if isinstance(row, tuple | list) and len(row) == 2 else (row, 0.0)
        if not isinstance(mapping, Mapping):
            raise ArgumentTypeError(f"A constraint is {{label: coefficient}} or (that mapping, value), not {row!r}.")
        for label in mapping:
            check_name(label, "A label in a constraint")
        pairs = tuple(
            (label, check_number(c, f"A constraint's coefficient of '{label}'")) for label, c in mapping.items()
        )
        if not any(coefficient for _, coefficient in pairs):
            raise ModelValidationError("A constraint needs a coefficient that is not zero.")
        return cls(pairs, check_number(value, "The value of a constraint"))


def read_equations(rows: Iterable[object]) -> tuple[Equation, ...]:
    if isinstance(rows, Mapping | str) or not isinstance(rows, Iterable):
        raise ArgumentTypeError("constraints must be a list, as in [{'region:north': 1, 'region:south': -1}].")
    return tuple(map(Equation.read, rows))


def on_coefficients(equations: Sequence[Equation], blocks: Sequence[Placed], aliased: Ints) -> Floats:
    """The matrix A, with a column for each coefficient."""
    matrix, gross = np.zeros((2, len(equations), sum(placed.block.size for placed in blocks)))
    places = {f"{p.block.name}:{label}": (p, at) for p in blocks for at, label in enumerate(p.block.labels())}
    for row, sizes, equation in zip(matrix, gross, equations, strict=True):
        for label, coefficient in equation.coefficients:
            if label not in places:
                raise CompilationError(f"A constraint names '{label}', which is no label. {suggestion(label, places)}")
            (block, _, own, _), at = places[label]
            part = None if block.report is None else block.report[[at]]
            columns, weights = (at, 1.0) if part is None else (part.indices, part.data)
            row[own][columns] += coefficient * weights
            sizes[own][columns] += np.abs(coefficient * weights)
            if block.role == "fixed" and np.isin(own.start + columns, aliased).all():
                raise CompilationError(f"A constraint names '{label}', which is aliased with earlier columns.")
    matrix[np.abs(matrix) < 1e-12 * gross] = 0  # what is left of labels that cancel
    matrix[:, aliased] = 0  # they are held at zero
    return matrix


def independent(matrix: Floats, values: Floats, own: Floats) -> tuple[Floats, Floats]:
    """Orthonormal rows for all that Ax = e adds to the effects' `own` constraints, and a point that meets both."""
    basis, origin = np.linalg.qr(own.T)[0].T, np.zeros(matrix.shape[1])
    for number, (row, value) in enumerate(zip(matrix, values, strict=True)):
        new = row - basis @ row @ basis
        new -= basis @ new @ basis  # twice, so that rounding leaves it orthogonal
        length, shortfall = float(np.linalg.norm(new)), value - row @ origin
        if length > _REDUNDANT * np.linalg.norm(row):
            basis, origin = np.vstack([basis, new / length]), origin + new * shortfall / length**2
        elif abs(shortfall) > _REDUNDANT * (abs(value) + np.linalg.norm(row) * np.linalg.norm(origin)):
            raise CompilationError(
                f"constraints[{number}] contradicts the constraints before it, or those that the effects have of "
                "their own."
            )
    return basis[len(own) :], origin
