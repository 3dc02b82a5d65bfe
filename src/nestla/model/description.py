"""The one description of a model, which every front door builds."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from nestla.errors import ModelValidationError
from nestla.families.base import Family
from nestla.syntax.expressions import names_in
from nestla.syntax.tree import Node
from nestla.terms.base import Term


@dataclass(frozen=True)
class LinearPredictor:
    terms: tuple[Term, ...]
    offsets: tuple[Node, ...] = ()

    @property
    def inputs(self) -> tuple[Node, ...]:
        return (*(node for term in self.terms for node in term.inputs), *self.offsets)


@dataclass(frozen=True)
class Description:
    """The first predictor is that of the mean. A second one gives the family's first dispersion."""

    response: Node
    family: Family
    predictors: tuple[LinearPredictor, ...]
    weights: Node | None = None
    frequencies: Node | None = None
    priors: Mapping[str, object] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if len(self.predictors) > 1 + len(self.family.dispersions):
            raise ModelValidationError(f"The {self.family.key} family has no dispersion for noise_formula to describe.")

    @property
    def covariate_names(self) -> list[str]:
        """The columns that prediction needs."""
        return list(dict.fromkeys(names_in(*(node for predictor in self.predictors for node in predictor.inputs))))

    def with_terms(self, replacements: Mapping[str, Term]) -> "Description":
        return replace(
            self,
            predictors=tuple(
                replace(predictor, terms=tuple(replacements.get(term.name, term) for term in predictor.terms))
                for predictor in self.predictors
            ),
        )
