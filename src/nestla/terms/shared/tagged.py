"""Random effects with the same tag, as in `(1|p|g)`, are correlated across predictors and responses (Bürkner 2018).

They form one block, in which each effect is measured in the unit of its own predictor, so that responses on very
different scales can share a covariance matrix. Each predictor sees its own effects of that block as a `MemberBlock`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg, sparse

from nestla.data.table import Table
from nestla.formula.algebra import Product
from nestla.numerics.arrays import Floats, Ints, Mask, require, require_shape
from nestla.parameters.parameter import borrowed
from nestla.terms.base import NewLevelCovariance, Term
from nestla.terms.parametric.coding import Coding
from nestla.terms.precisions.base import Diagonal
from nestla.terms.random.group_block import CorrelatedBlock, GroupBlock
from nestla.terms.random.random_effects import RandomEffects
from nestla.terms.training import Training


def tag_of(term: Term) -> tuple[str, Product] | None:
    """Return a term's tag and its grouping, or None if it has no tag."""
    return (term.tag, term.group) if isinstance(term, RandomEffects) and term.tag else None


class Member(NamedTuple):
    """A tagged term, with the prefix of its submodel's names and the rows that it learns from."""

    owner: str
    term: RandomEffects
    data: Training


class JoinedEffects:
    """The w effects of all members in one group. It stands in for a `Coding`, but no rows are encoded through it."""

    factors = ()

    def __init__(self, names: Sequence[str], owners: Sequence[str], matrix: Floats) -> None:
        """Take each effect's name, the prefix of its submodel, and the `matrix` (w, w) to the values that users see."""
        require_shape(matrix, len(names), len(owners))
        require(len(names) == len(owners) and matrix.diagonal().all(), "each effect needs an owner and a unit")
        self.names, self.owners, self.matrix, self.size = list(names), list(owners), matrix, len(names)

    def report(self) -> sparse.csr_array:
        return sparse.csr_array(self.matrix)


class _LearnedEffects(JoinedEffects):
    """The effects while they are being bound, with the coding of each member."""

    def __init__(self, members: Sequence[Member], centre: bool) -> None:
        self._members, self.codings = members, [Coding.learn(own.term.effects, own.data, centre) for own in members]
        pairs = list(zip(members, self.codings, strict=True))
        super().__init__(
            [
                own.term.prefix + ("1" if name == "Intercept" else name)
                for own, coding in pairs
                for name in coding.names
            ],
            [own.owner for own, coding in pairs for _ in coding.names],
            linalg.block_diag(*(own.data.unit * coding.report().toarray() for own, coding in pairs)),
        )
        self.remoteness = max(coding.remoteness for coding in self.codings)

    def varying_shares(self, data: Training) -> list[float]:
        pairs = zip(self._members, self.codings, strict=True)
        return [share for own, coding in pairs for share in coding.varying_shares(own.data)]


@dataclass(frozen=True)
class _AllMembers(RandomEffects):
    """The one term that the members of a tag make together."""

    members: Sequence[Member] = ()

    @property
    def name(self) -> str:  # type: ignore[override]
        return " and ".join(member.owner + member.term.name for member in self.members)

    def _coding(self, data: Training, centre: bool) -> Any:
        return _LearnedEffects(self.members, centre)

    def _parameter_names(self, coding: Any, group: str) -> tuple[list[str], list[str]]:
        effects = list(zip(coding.owners, coding.names, strict=True))
        correlations = [
            f"{owner}cor({a},{b}|{group})" if owner == other else f"cor({owner}{a},{other}{b}|{group})"
            for (owner, a), (other, b) in combinations(effects, 2)
        ]
        return [f"{owner}sd({effect}|{group})" for owner, effect in effects], correlations


def bind_members(members: Sequence[Member], groups: Training) -> list["MemberBlock"]:
    """Return each member's block. `groups` has the grouping of all their rows, and priors under the joint's names."""
    whole = _AllMembers((), members[0].term.group, members=members).bind(replace(groups, unit=1.0))
    assert isinstance(whole, CorrelatedBlock)
    learned: Any = whole.coding
    whole.coding = JoinedEffects(learned.names, learned.owners, learned.matrix)  # type: ignore[assignment]
    firsts = np.cumsum([0, *(coding.size for coding in learned.codings)]).tolist()
    return [
        MemberBlock(member.term, whole, coding, first, member.data.unit)
        for member, coding, first in zip(members, learned.codings, firsts, strict=False)
    ]


class MemberBlock(GroupBlock):
    """The effects from number `first` on, in each group of the `whole` block, times `unit`. θ is the whole block's."""

    def __init__(self, term: RandomEffects, whole: CorrelatedBlock, coding: Coding, first: int, unit: float) -> None:
        effects: Any = whole.coding
        require(first + coding.size <= effects.size, "its effects are not among those of its tag")
        self.tag, self.whole, self.first, self.unit = term.tag, whole, first, unit
        self._own, owner = slice(first, first + coding.size), effects.owners[first]
        # A correlation is listed by both submodels that it joins, and within one of them by its later term.
        is_own = np.isin(np.arange(effects.size), np.arange(first, self._own.stop))
        earlier, later = np.triu_indices(effects.size, 1)
        is_listed = [*is_own, *(is_own[later] | is_own[earlier] & (np.take(effects.owners, later) != owner))]
        parameters = [
            replace(parameter, name=parameter.name.removeprefix(owner), is_borrowed=not listed)
            for parameter, listed in zip(borrowed(whole.parameters), is_listed, strict=True)
        ]
        super().__init__(term.name, whole.groups, coding, parameters, term.prefix, len(parameters))
        self.precision = Diagonal(np.zeros((len(parameters), self.size)))  # Its prior is the whole block's.

    @property
    def places(self) -> Ints:
        """Return the position of each of its coefficients in the whole block, (p,)."""
        return np.arange(self.whole.size).reshape(self.groups.size, -1)[:, self._own].ravel()

    def _covariance(self, theta: Floats) -> Floats:
        return self.unit**2 * self.whole.precision.covariance(theta)[0][self._own, self._own]

    def new_level_covariance(self, table: Table, theta: Floats) -> NewLevelCovariance | None:
        root = self.unit * np.linalg.cholesky(self.whole.precision.covariance(theta)[0])[self._own]
        return self.groups.new_level_covariance(table, lambda rows: self._effects(rows) @ root)

    def reported_thetas(self, thetas: Floats) -> Floats:
        return self.whole.reported_thetas(thetas)

    def estimates(self, theta: Floats) -> list[float]:
        return self.whole.estimates(theta)

    def boundary_notes(self, at_boundary: Mask) -> list[str]:
        return self.whole.boundary_notes(at_boundary)
