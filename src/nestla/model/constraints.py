"""The linear constraints Ax = e that a user imposes on a model's labelled effects."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from nestla.arguments import check_name, check_number
from nestla.errors import ArgumentTypeError, CompilationError, ModelValidationError, suggestion
from nestla.model.layout import Placed
from nestla.numerics.arrays import Floats, Ints

_REDUNDANT = 1e-9  # a constraint is redundant if earlier ones leave less than this share of its norm


@dataclass(frozen=True)
class Equation:
    """One constraint: the sum of each coefficient times its labelled effect equals `value`."""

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
    """Return the matrix A, with shape (constraints, p)."""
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
    matrix[np.abs(matrix) < 1e-12 * gross] = 0  # rounding error, where labels cancel
    matrix[:, aliased] = 0  # they are held at zero
    return matrix


def independent(matrix: Floats, values: Floats, own: Floats) -> tuple[Floats, Floats]:
    """Return orthonormal rows for what Ax = e adds to the effects' `own` constraints, and a point that meets both.

    `matrix` is (c, p), `values` is (c,), and `own` has p columns. The results are (at most c, p) and (p,).
    """
    basis, origin = np.linalg.qr(own.T)[0].T, np.zeros(matrix.shape[1])
    for number, (row, value) in enumerate(zip(matrix, values, strict=True)):
        new = row - basis @ row @ basis
        new -= basis @ new @ basis  # a second pass of Gram-Schmidt removes the rounding error of the first
        length, shortfall = float(np.linalg.norm(new)), value - row @ origin
        if length > _REDUNDANT * np.linalg.norm(row):
            basis, origin = np.vstack([basis, new / length]), origin + new * shortfall / length**2
        elif abs(shortfall) > _REDUNDANT * (abs(value) + np.linalg.norm(row) * np.linalg.norm(origin)):
            raise CompilationError(
                f"constraints[{number}] contradicts the constraints before it, or those that the effects have of "
                "their own."
            )
    return basis[len(own) :], origin
