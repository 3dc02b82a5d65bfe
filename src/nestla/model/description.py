"""The one description of a model, which every front door builds."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from nestla.errors import ModelValidationError
from nestla.families.base import Family
from nestla.model.imposed import Equation
from nestla.parameters.declared import ESTIMATE
from nestla.syntax.expressions import names_in
from nestla.syntax.tree import Node
from nestla.terms.base import Term


@dataclass(frozen=True)
class LinearPredictor:
    terms: tuple[Term, ...]
    offsets: tuple[Node, ...] = ()

    def pieces(self) -> dict[str, tuple[Node, ...]]:
        """All that a prediction can leave out, by name, with what each reads."""
        of_terms = {name: nodes for term in self.terms for name, nodes in term.pieces().items()}
        return of_terms | {offset_name(node): (node,) for node in self.offsets}


def offset_name(expression: Node) -> str:
    return f"offset({expression.text})"


@dataclass(frozen=True)
class Description:
    """The first predictor is that of the mean. A second one gives the family's first dispersion."""

    response: Node
    family: Family
    predictors: tuple[LinearPredictor, ...]
    weights: Node | None = None
    frequencies: Node | None = None
    priors: Mapping[str, object] = field(default_factory=dict)
    excluded: frozenset[str] = frozenset()  # the pieces that predictions leave out
    constraints: tuple[Equation, ...] = ()

    def __post_init__(self) -> None:
        if len(self.predictors) > 1 + len(self.family.dispersions):
            raise ModelValidationError(f"The {self.family.key} family has no dispersion for noise_formula to describe.")

    @property
    def covariate_names(self) -> list[str]:
        """The columns that prediction needs."""
        pieces = (piece for predictor in self.predictors for piece in predictor.pieces().items())
        return list(
            dict.fromkeys(names_in(*(node for name, nodes in pieces if name not in self.excluded for node in nodes)))
        )

    def with_constant_dispersion(self) -> "Description":
        family = replace(self.family, **{self.family.dispersions[0].name: ESTIMATE})  # type: ignore[arg-type]
        return replace(self, family=family, predictors=self.predictors[:1])

    def with_terms(self, replacements: Mapping[str, Term]) -> "Description":
        return replace(
            self,
            predictors=tuple(
                replace(predictor, terms=tuple(replacements.get(term.name, term) for term in predictor.terms))
                for predictor in self.predictors
            ),
        )
