"""A `Term` describes part of a predictor. Bound to the training rows, it becomes a `Block`.

In the shapes given throughout this package, n is the number of rows, p the number of a block's own coefficients and m
the number of its own hyperparameters θ. θ is on its working scale, where a variance is a log variance.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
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
from nestla.parameters.declared import Hyperparameter
from nestla.parameters.mixture import ScaleMixture
from nestla.parameters.parameter import Parameter
from nestla.terms.precisions.base import Precision
from nestla.terms.training import Training
from nestla.terms.variables import Factor
from nestla.terms.view import Dimension, View

# The prior sd of an unpenalised coefficient, in units of its predictor. A larger one shrinks less, but leaves H worse
# conditioned where the data say nothing.
VAGUE_SD = 1000.0
NO_COEFFICIENTS = np.zeros(0, dtype=np.int64)

Role = Literal["fixed", "smooth", "random", "copy", "nuisance"]


class Term(ABC):
    """An immutable description of part of a predictor. It holds nothing that was learned from data."""

    name: str
    functions: ClassVar[tuple[str, ...]] = ()  # the names by which a formula calls the term
    # If so, a larger version approximates the same model better, and is kept whatever its marginal likelihood.
    grows_for_accuracy: ClassVar[bool] = False
    needs_intercept: ClassVar[bool] = False  # whether a formula's intercept is part of it, and so is always kept

    @property
    @abstractmethod
    def inputs(self) -> tuple[Node, ...]:
        """Return the expressions that the term reads from a table."""

    @property
    def label_inputs(self) -> tuple[Node, ...]:
        """Return the `inputs` whose values are labels, even if they look like numbers or dates."""
        return ()

    @property
    def has_free_intercept(self) -> bool:
        """Return whether the term can absorb a constant shift of its predictor at no cost."""
        return False

    def without_intercept(self, keeps_origins: float = np.inf) -> "Term":
        """Return the term for a predictor whose level is set elsewhere, as by the cutpoints of an ordinal family.

        Covariates are centred if any lies more than `keeps_origins` standard deviations from zero.
        """
        return self

    @abstractmethod
    def bind(self, data: Training) -> "Block | None":
        """Return the term's block, learned from the training rows, or None if they leave it no coefficients.

        On Spark it is called several times, and must ask the same of `data` each time.
        """

    @classmethod
    def from_call(cls, call: Node, prefix: str) -> "Term":
        """Return the term that a call in a formula asks for. `prefix` marks the names of a further predictor."""
        raise NotImplementedError

    def spelled_out(self, text: str) -> "Term":
        """Return the term named by its whole `text` in the formula, for when another has the same short name."""
        return self

    def prefixed(self, prefix: str) -> "Term":
        """Return a copy for another predictor, whose name and declared hyperparameters start with `prefix`."""
        own = {slot.name: getattr(self, slot.name) for slot in fields(self)}  # type: ignore[arg-type]
        declared = {k: replace(v, name=prefix + v.name) for k, v in own.items() if isinstance(v, Hyperparameter)}
        naming = "prefix" if "prefix" in own else "name"
        return replace(self, **declared, **{naming: prefix + own[naming]})  # type: ignore[type-var]

    def with_graphs(self, graphs: Mapping[str, Any]) -> "Term":
        """Return the term with the name of its graph replaced by that entry of `graphs`."""
        return self

    def with_matrices(self, matrices: Mapping[str, Any]) -> "Term":
        """Return the term with the name of its known matrix replaced by that entry of `matrices`."""
        return self

    def main_effect(self) -> tuple[str, Node] | None:
        """Return "space" or "time" and the index, if the term is such a main effect, and otherwise None."""
        return None

    def warnings(self, terms: Sequence["Term"]) -> list[str]:
        """Return the warnings that the term raises, given all the `terms` of its predictor."""
        return []

    def components(self) -> dict[str, tuple[Node, ...]]:
        """Return the components that a prediction can exclude one by one, with the expressions that each reads."""
        return {self.name: self.inputs}

    def factor_needing_means(self, table: Table) -> Node | None:
        """Return the factor within whose levels the term is centred, or the covariate whose mean slope it lacks."""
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
    """Return, for each column name, whether any of the terms reads that column as labels."""
    labels = {node.text for term in terms for node in term.label_inputs}
    return {name: name in labels for name in names}


class Projection(NamedTuple):
    """A term's design at n new rows, and the prior variance (n,) that new levels add to each row."""

    strips: list[Strip]
    variance: Floats | float = 0.0


class NewLevelCovariance(NamedTuple):
    """The effects of new levels on n rows, written as `loadings @ root @ ξ` for a standard normal ξ.

    `loadings` (n, q) maps q new effects to the rows, and `root @ root.T` (q, q) is their prior covariance.
    """

    loadings: sparse.csr_array
    root: sparse.csr_array


class TermHypotheses(NamedTuple):
    """The linear functions of a block's labelled values by which one term is tested. Each has a column per label."""

    own: sparse.csr_array  # its coefficients
    higher: sparse.csr_array  # those of the terms that contain it
    marginal: sparse.csr_array  # its effects, averaged equally over the levels of all other factors


class Block(ABC):
    """A term's coefficients, their prior, and all that is needed to build their design. It holds no rows.

    The engines work with the block's own coefficients x. Users see `report @ x`, named by `labels`.
    """

    role: ClassVar[Role]
    name: str
    size: int
    precision: Precision
    parameters: tuple[Parameter, ...] = ()
    center: Floats | float = 0.0  # the prior mean
    flat: Ints = NO_COEFFICIENTS  # these have the vague prior, and are dropped if they are aliased
    mixtures: Sequence[ScaleMixture] = ()  # the priors that are not normal, for which `precision` stands in
    basis: Sequence[Floats] = ()  # the diagonal blocks of the matrix that maps x to the strips' columns
    constraints: Constraints | None = None
    report: Any = None  # a dense or sparse matrix; None is the identity
    notes: Sequence[str] = ()
    closed_factors: Sequence[Factor] = ()  # the factors whose new levels cannot be predicted
    bounds: Bounds | None = None  # maps x to bounded coefficients, before `basis` and `report` apply
    span = 1  # how many consecutive predictors the block enters; if several, it has one strip for each
    starts_at_zero = False  # whether the least-squares start of a fit leaves it out
    is_testable = True  # whether a smooth's coefficients are all zero where it has no effect
    group_size = 0  # the effects in each group, if groups are independent and each row is in one
    is_indicator = False  # whether each row has one coefficient, besides any `flat` ones, although those are dependent
    basis_size = 0  # a smooth's k
    is_resizable = False  # whether its size is a default, which `larger` and `smaller` may change
    is_absorbed = False  # whether it holds fixed effects that are left out of the tables of those
    is_discretised = False  # whether it only approximates its term, by a mesh that the term chose
    shapes_the_mean = False  # whether its hyperparameters are part of the mean, as the shape of a lag kernel is
    is_copy = False  # whether it is another submodel's block, times its own first hyperparameter
    is_intercept = False  # whether the design is a single column of ones

    @abstractmethod
    def encode(self, table: Table) -> list[Strip]:
        """Return the design (n, p) of some training rows, as strips that add up to it."""

    def project(self, table: Table, theta: Floats) -> Projection:
        """Return the design of any rows, and the variance that their new levels add, at `theta` (m,)."""
        return Projection(self.encode(table))

    def new_level_covariance(self, table: Table, theta: Floats) -> NewLevelCovariance | None:
        """Return the prior covariance of the rows' new levels at `theta` (m,), or None if they have none.

        Its diagonal is the variance that `project` returns.
        """
        return None

    @property
    def is_random(self) -> bool:
        """Return whether its effects are draws from a population, so that its variances are variance components."""
        return self.role == "random"

    def population_variance(self, table: Table, theta: Floats) -> Floats | None:
        """Return the variance (n,) of each row's effect between groups, or None if the block has no groups."""
        return None

    def labelled(self, x: Floats) -> Floats:
        """Return coefficients `x` (p,) or (p, draws) as users see them, with a row for each label."""
        return x if self.report is None else self.report @ x

    def hidden_part(self, name: str, theta: Floats) -> sparse.csr_array | None:
        """Return the matrix (labels, p) that gives the latent component `<block>.<name>`, or None if there is none."""
        return None

    def label_design(self, design: Floats) -> Floats:
        """Convert a design (n, p) for the coefficients to one (n, labels) for the values that users see."""
        from scipy.sparse.linalg import splu

        return design if self.report is None else splu(self.report.T.tocsc()).solve(np.asfortranarray(design.T)).T

    def project_without(self, table: Table, components: Collection[str]) -> list[Strip]:
        """Return the design of any rows, with the named `components` of the term left out."""
        return []

    @abstractmethod
    def labels(self) -> list[str]:
        """Return the name of each value that users see."""

    def coefficient_names(self) -> list[str]:
        """Return the labels as the formula API spells them."""
        return [f"{self.name}[{label}]" for label in self.labels()]

    @property
    def parametric(self) -> Ints:
        """Return the indices of the coefficients with which a later `flat` coefficient can be aliased."""
        return self.flat

    def parts(self) -> dict[str, slice]:
        """Return the coefficients that belong to each of the block's lines in a summary."""
        return {self.name: slice(0, self.size)}

    def hypotheses(self) -> dict[str, TermHypotheses]:
        """Return, by name, the parametric terms that an analysis of variance tests."""
        return {}

    def with_mixtures(self, mixtures: Sequence[ScaleMixture]) -> "Block":
        """Return a copy whose `mixtures` have other variances, and whose precision follows them."""
        raise NotImplementedError

    def flat_names(self) -> list[str]:
        """Return the names of the block's parts that have the vague prior, which stands for a flat one."""
        return [self.name] * bool(self.flat.size)

    @property
    def integrated_parameters(self) -> Sequence[Parameter]:
        """Return the hyperparameters with independent priors, whose product is the density to integrate over."""
        return self.parameters

    @property
    def prior_remark(self) -> str:
        """Return any words that the summary adds after the prior of each hyperparameter."""
        return ""

    def reported_thetas(self, thetas: Floats) -> Floats:
        """Return, for each row of `thetas` (k, m), the working values of the hyperparameters that users read."""
        return thetas

    def estimates(self, theta: Floats) -> list[Any]:
        """Return the hyperparameters `theta` (m,) on the scales that users read. For (k, m), each is a list."""
        reported = self.reported_thetas(np.atleast_2d(theta)).reshape(theta.shape).T
        return [np.asarray(p.scale.natural(value)).tolist() for p, value in zip(self.parameters, reported, strict=True)]

    def group_covariances(self, thetas: Floats) -> tuple[Floats, Floats] | None:
        """Return a group's prior covariance (k, w, w) at each θ (k, m), with its derivatives (k, m, w, w).

        It is None unless the groups are independent and alike, and θ holds nothing but log variances or entries of Σ.
        """
        return None

    def boundary_notes(self, at_boundary: Mask) -> list[str]:
        """Return notes on the hyperparameters that the mask `at_boundary` (m,) marks."""
        return [f"'{self.parameters[j].name}' is on the boundary of its range." for j in np.flatnonzero(at_boundary)]

    def score_sums(self, table: Table, scores: Floats) -> Floats:
        """Return the sums of the rows' `scores` (n,) that `larger` needs. Sums over parts of a table add up."""
        return np.zeros(0)

    def larger(self, edf: Floats, score_sums: Floats, theta: Floats) -> Term | None:
        """Return a term with a larger basis to try, or None if this basis is large enough.

        `edf` (p,) holds each coefficient's effective degrees of freedom. `score_sums` are those of all the
        training rows, and `theta` (m,) is the estimate.
        """
        return None

    def smaller(self, edf: Floats) -> Term | None:
        """Return a term with a smaller basis that still has room for `edf` (p,), or None if there is none."""
        return None

    def warnings(self, table: Table) -> list[str]:
        """Return the warnings to give when these rows are predicted, or raise an error for one that `is_undefined`."""
        return []

    def is_undefined(self, table: Table) -> Mask:
        """Return whether each row (n,) lies where the term has no value, as a field of the sea has none on land."""
        return np.zeros(len(table), dtype=bool)

    def new_groups(self, table: Table) -> dict[str, Mask]:
        """Return, by the name of each grouping, whether each row (n,) has a level that the fit never saw."""
        return {}

    def unsupported_levels(self, table: Table, lost: Mask) -> list[str]:
        """Return phrases that name the factor levels all of whose rows are marked in `lost` (n,)."""
        return []

    def dimensions(self, horizon: int | None) -> list[Dimension]:
        """Return the axes of a grid on which the block can be evaluated, if there is one.

        Time runs `horizon` steps past the data.
        """
        return []

    def views(self, horizon: int | None, rows: Table | None) -> list[View]:
        """Return a view of each component that is worth plotting. `rows` are some training rows, if any are held."""
        if dimensions := self.dimensions(horizon):
            return [View(self.name, dimensions)]
        return [View(self.name, [Dimension("label", "level", pd.Index(self.labels()))], np.arange(self.label_count))]

    @property
    def grouping(self) -> str:
        """Return the name under which `random_effects` finds the block."""
        return self.name

    @property
    def label_count(self) -> int:
        return self.size if self.report is None else int(self.report.shape[0])

    @property
    def level_count(self) -> int:
        return self.label_count

    def by_level(self, values: Floats) -> pd.DataFrame:
        """Arrange `values` (labels,) as a table with a row for each level."""
        return pd.DataFrame({"Intercept": values}, index=self.labels())


class WrappingBlock(Block):
    """The `original` block times something, or in another basis. It keeps that one's labels, levels and domain."""

    original: Block

    def labels(self) -> list[str]:
        return self.original.labels()

    def reported_thetas(self, thetas: Floats) -> Floats:
        return self.original.reported_thetas(thetas)

    def warnings(self, table: Table) -> list[str]:
        return self.original.warnings(table)

    def is_undefined(self, table: Table) -> Mask:
        return self.original.is_undefined(table)

    def new_groups(self, table: Table) -> dict[str, Mask]:
        return self.original.new_groups(table)

    def dimensions(self, horizon: int | None) -> list[Dimension]:
        return self.original.dimensions(horizon)
