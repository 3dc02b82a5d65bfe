"""A `Term` describes part of a predictor. Bound to the training rows, it becomes a `Block`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from nestla.data.table import Table
from nestla.errors import ArgumentTypeError, ModelValidationError
from nestla.formula.tree import Node
from nestla.numerics.arrays import Floats, Ints, Mask
from nestla.numerics.design.bounds import Bounds
from nestla.numerics.design.strips import Strip
from nestla.numerics.linalg.solver import Constraints
from nestla.parameters.parameter import Parameter
from nestla.terms.precisions.base import Precision
from nestla.terms.training import Training
from nestla.terms.variables import Factor
from nestla.terms.view import Dimension, View

VAGUE_SD = 1000.0  # of a flat coefficient, in units of its predictor
NO_COEFFICIENTS = np.zeros(0, dtype=np.int64)

Role = Literal["fixed", "smooth", "random"]


class Term(ABC):
    """An immutable description, which knows nothing of any table."""

    name: str
    functions: ClassVar[tuple[str, ...]] = ()  # how a formula calls it
    grows_for_accuracy: ClassVar[bool] = False  # so an enlarged one is kept even if its evidence is no higher

    @property
    @abstractmethod
    def inputs(self) -> tuple[Node, ...]:
        """The expressions that it reads from a table."""

    @property
    def label_inputs(self) -> tuple[Node, ...]:
        """Those of the `inputs` whose values are labels, even if they look like numbers or dates."""
        return ()

    @property
    def has_free_intercept(self) -> bool:
        """Whether it can take up any shift of its predictor."""
        return False

    def without_intercept(self, keeps_origins: float = np.inf) -> "Term":
        """The term for a predictor whose level something else sets, as the cuts of an ordinal family do."""
        return self

    @abstractmethod
    def bind(self, data: Training) -> "Block | None":
        """Learn from the training rows. None means that they leave the term nothing to do."""

    @classmethod
    def from_call(cls, call: Node, prefix: str) -> "Term":
        """The term that a formula asks for. `prefix` marks the names of a second predictor."""
        raise NotImplementedError

    def spelled_out(self, text: str) -> "Term":
        """The term under its whole text in a formula, because another has the same short name."""
        return self

    def with_graphs(self, graphs: Mapping[str, Any]) -> "Term":
        """The term with the graph that its formula names."""
        return self

    def main_effect(self) -> tuple[str, Node] | None:
        """Whether it is a main effect of "space" or "time", and of which column."""
        return None

    def cautions(self, terms: Sequence["Term"]) -> list[str]:
        """What to warn of, given all the terms of its predictor."""
        return []

    def components(self) -> dict[str, tuple[Node, ...]]:
        """The parts that a prediction can leave out one by one, with what each reads."""
        return {self.name: self.inputs}

    def factor_needing_means(self, table: Table) -> Node | None:
        """A factor within whose levels the term is centred, so that they need means of their own."""
        return None

    def __add__(self, other: "Term | Predictor") -> "Predictor":
        return Predictor((self,)).__add__(other)


@dataclass(frozen=True)
class Predictor:
    """A sum of effects, with unique names."""

    effects: tuple[Term, ...]

    def __post_init__(self) -> None:
        object.__setattr__(self, "effects", tuple(self.effects) if np.iterable(self.effects) else (self.effects,))
        if not all(isinstance(effect, Term) for effect in self.effects):
            raise ArgumentTypeError("A predictor is a sum of effects, such as Fixed('x') + IID('site', 'site').")
        if not self.effects:
            raise ModelValidationError("A predictor needs at least one effect.")
        names = [effect.name for effect in self.effects]
        for name in names:
            if names.count(name) > 1:
                raise ModelValidationError(f"Two terms are both named '{name}'. Rename or remove one.")

    def __add__(self, other: "Term | Predictor") -> "Predictor":
        if not isinstance(other, Term | Predictor):
            return NotImplemented
        return Predictor(self.effects + (other.effects if isinstance(other, Predictor) else (other,)))


def marked(names: Iterable[str], terms: Iterable[Term]) -> dict[str, bool]:
    """Some columns, and for each whether any of the terms reads it as labels."""
    labels = {node.text for term in terms for node in term.label_inputs}
    return {name: name in labels for name in names}


class Projection(NamedTuple):
    """New rows of a term: their design, and the variance of what no coefficient describes."""

    strips: list[Strip]
    variance: Floats | float = 0.0


class NewLevelCovariance(NamedTuple):
    """The part of new rows' predictor that no coefficient describes: `loadings @ root @ ξ`, for standard normal ξ."""

    loadings: sparse.csr_array
    root: sparse.csr_array


class Block(ABC):
    """Some coefficients, their prior, and all that is needed to encode rows. It holds no rows.

    The engines work in the block's own coefficients. Users see `report @ x`, under `labels`.
    """

    role: ClassVar[Role]
    name: str
    size: int
    precision: Precision
    parameters: tuple[Parameter, ...] = ()
    center: Floats | float = 0.0  # the prior mean
    flat: Ints = NO_COEFFICIENTS  # these have the vague prior, and are dropped if they are aliased
    basis: Sequence[Floats] = ()  # the diagonal blocks of the map to the strips' columns
    constraints: Constraints | None = None
    report: Any = None  # a dense or sparse matrix; None is the identity
    notes: Sequence[str] = ()
    closed_factors: Sequence[Factor] = ()  # those of which a new level cannot be predicted
    bounds: Bounds | None = None  # the map to the coefficients that `basis` and `report` take
    span = 1  # the neighbouring predictors that it enters, with one strip for each if they are several
    is_testable = True  # whether a smooth's coefficients are all zero where it has no effect
    basis_size = 0  # a smooth's k
    is_intercept = False  # the block is a column of ones and no more

    @abstractmethod
    def encode(self, table: Table) -> list[Strip]:
        """The design of training rows."""

    def project(self, table: Table, theta: Floats) -> Projection:
        """The design of any rows, at the working values of this block's parameters."""
        return Projection(self.encode(table))

    def new_level_covariance(self, table: Table, theta: Floats) -> NewLevelCovariance | None:
        """How the variances of `project` are shared between rows."""
        return None

    def labelled(self, x: Floats) -> Floats:
        """Coefficients, or a column of them for each draw, as users see them."""
        return x if self.report is None else self.report @ x

    def hidden_part(self, name: str, theta: Floats) -> sparse.csr_array | None:
        """The map to a hidden part that users can ask for as `<block>.<name>`, if there is one."""
        return None

    def label_design(self, design: Floats) -> Floats:
        """The design that multiplies the labels' values, from the one that multiplies the coefficients."""
        from scipy.sparse.linalg import splu

        return design if self.report is None else splu(self.report.T.tocsc()).solve(np.asfortranarray(design.T)).T

    def project_without(self, table: Table, components: Collection[str]) -> list[Strip]:
        """The design of any rows, with some of the term's pieces left out."""
        return []

    @abstractmethod
    def labels(self) -> list[str]: ...

    def coefficient_names(self) -> list[str]:
        """The labels as the formula API spells them."""
        return [f"{self.name}[{label}]" for label in self.labels()]

    @property
    def parametric(self) -> Ints:
        """The coefficients whose columns can make a later `flat` one redundant."""
        return self.flat

    def parts(self) -> dict[str, slice]:
        """The coefficients behind each of the block's lines in a summary."""
        return {self.name: slice(0, self.size)}

    def estimates(self, theta: Floats) -> list[float]:
        """The parameters as users read them."""
        return [float(p.scale.natural(value)) for p, value in zip(self.parameters, theta, strict=True)]

    def boundary_notes(self, at_boundary: Mask) -> list[str]:
        return [f"'{self.parameters[j].name}' is on the boundary of its range." for j in np.flatnonzero(at_boundary)]

    def score_sums(self, table: Table, scores: Floats) -> Floats:
        """Sums of some training rows' scores, which show whether the term is cramped. They add up over the rows."""
        return np.zeros(0)

    def larger(self, edf: Floats, score_sums: Callable[[], Floats]) -> Term | None:
        """A larger term to try, if its degrees of freedom or its `score_sums` show that this one is cramped."""
        return None

    def cautions(self, table: Table) -> list[str]:
        """What to warn of when these rows are predicted."""
        return []

    def unsupported_levels(self, table: Table, lost: Mask) -> list[str]:
        """Phrases for the levels whose rows are all among the `lost`."""
        return []

    def dimensions(self, horizon: int | None) -> list[Dimension]:
        """All that `project` reads, if it can be laid out on a grid. Times run `horizon` steps past the data."""
        return []

    def views(self, horizon: int | None, rows: Table | None) -> list[View]:
        """One for each of the term's pieces that is worth a picture. `rows` are some training rows, if any are held."""
        if dimensions := self.dimensions(horizon):
            return [View(self.name, dimensions)]
        return [View(self.name, [Dimension("label", "level", pd.Index(self.labels()))], np.arange(self.label_count))]

    @property
    def grouping(self) -> str:
        """The name under which `random_effects` finds the block."""
        return self.name

    @property
    def label_count(self) -> int:
        return self.size if self.report is None else int(self.report.shape[0])

    @property
    def level_count(self) -> int:
        return self.label_count

    def by_level(self, values: Floats) -> pd.DataFrame:
        """A value for each label, as a table with a row for each level."""
        return pd.DataFrame({"Intercept": values}, index=self.labels())
