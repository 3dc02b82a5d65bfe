"""A joint model bound to the tables of its submodels."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from nestla.model.aliasing import Aliasing
from nestla.model.joint.embedding import Embedding, EntryMap
from nestla.model.joint.structure import JointStructure
from nestla.model.problem import Problem, System, Totals
from nestla.numerics.linalg.arrow import ArrowPattern


class BoundSubmodel(NamedTuple):
    """A submodel with its rows, and its place in the joint model."""

    name: str
    problem: Problem
    embedding: Embedding
    entries: EntryMap


class JointProblem(Problem):
    """It has no rows of its own. Its likelihood is the sum of those of its `subproblems`."""

    structure: JointStructure

    def __init__(self, structure: JointStructure, problems: Mapping[str, Problem]) -> None:
        prior, columns, embeddings = structure.prior_pattern, structure.columns, structure.embeddings
        entries = [embeddings[name].entries_of(own.pattern) for name, own in problems.items()]
        rows, cols = map(np.concatenate, zip((prior.rows, prior.cols), *entries, strict=True))
        pattern = ArrowPattern.holding(columns.sparse_size, columns.size - columns.sparse_size, rows, cols)
        System.__init__(self, structure, pattern, *joined(structure, problems))
        self._sample = []
        self.subproblems = [
            BoundSubmodel(name, own, embeddings[name], EntryMap(embeddings[name], own.pattern, pattern))
            for name, own in problems.items()
        ]

    @property
    def pass_flops(self) -> float:
        return sum(own.problem.pass_flops for own in self.subproblems if not own.problem.response.is_least_squares)


def joined(structure: JointStructure, systems: Mapping[str, System]) -> tuple[Aliasing, Totals]:
    """Return the joint model's aliasing and totals from those of its submodels, and settle its center."""
    aliased, inflation = [], np.ones(structure.columns.size)
    for name, own in systems.items():
        places = structure.embeddings[name].places
        aliased.append(places[own.aliasing.coefficients])
        if own.aliasing.inflation is not None:
            np.maximum.at(inflation, places, own.aliasing.inflation)
    structure.settle_center(coefficients := np.concatenate(aliased))
    totals = Totals._make(map(sum, zip(*(own.totals for own in systems.values()), strict=True)))
    return Aliasing(coefficients, None, inflation), totals
