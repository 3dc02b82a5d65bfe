"""These are the codings of a factor other than treatment contrasts, with formulaic's columns and names."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from nestla.numerics.arrays import Floats


class Contrasts(NamedTuple):
    matrix: Callable[[int], Floats]  # from the number k of levels to the columns' values (k, k - 1)
    names: Callable[[Sequence[str]], list[str]]  # from the levels' labels to the columns'


def _sum(count: int) -> Floats:
    return np.vstack([np.eye(count - 1), -np.ones(count - 1)])


def _helmert(count: int) -> Floats:
    return np.eye(count, count - 1, -1) * np.arange(1, count) - np.triu(np.ones((count, count - 1)))


def _backward_differences(count: int) -> Floats:
    return np.arange(1, count) / count - np.triu(np.ones((count, count - 1)))


def _polynomials(count: int) -> Floats:
    """Return orthonormal polynomials in evenly spaced scores, each with a positive leading coefficient."""
    columns, triangle = np.linalg.qr(np.polynomial.legendre.legvander(np.linspace(-1, 1, count), count - 1))
    return np.asarray((columns * np.sign(triangle.diagonal()))[:, 1:])


def _degrees(labels: Sequence[str]) -> list[str]:
    return [{1: ".L", 2: ".Q", 3: ".C"}.get(degree, f"^{degree}") for degree in range(1, len(labels))]


CONTRASTS = {
    "sum": Contrasts(_sum, lambda labels: [f"S.{label}" for label in labels[:-1]]),
    "helmert": Contrasts(_helmert, lambda labels: [f"H.{label}" for label in labels[1:]]),
    "poly": Contrasts(_polynomials, _degrees),
    "diff": Contrasts(_backward_differences, lambda labels: [f"D.{label}" for label in labels[1:]]),
}
# How a formula may spell each
SPELLINGS = {spelling: key for key in CONTRASTS for spelling in (key.capitalize(), f"contr.{key}")}
