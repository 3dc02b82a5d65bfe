"""This module gives a survival model its strata, its effects that change with time, and the baseline of a Cox model."""

from dataclasses import replace

from nestla.errors import ModelValidationError
from nestla.families.cox import CoxSurv
from nestla.families.frailty import Latent
from nestla.families.transformation import Transformation
from nestla.formula.expressions import names_in
from nestla.formula.tree import Node
from nestla.frontend.sides import RightSide
from nestla.frontend.splines import spline_at_events
from nestla.model.description import Description, LinearPredictor
from nestla.terms import Fixed, Smooth
from nestla.terms.base import Term
from nestla.terms.parametric.scalars import Scalar
from nestla.terms.smooths.free_baseline import FreeBaseline
from nestla.terms.smooths.time_varying import TimeVaryingEffect
from nestla.terms.training import Training


def with_free_baseline(description: Description) -> Description:
    """Return the description of a Cox model with the term of its baseline, and any other as it is."""
    family, terms = description.family, description.predictors[0].terms
    if not isinstance(family, CoxSurv):
        return description
    has_levels = not all(isinstance(term, Fixed | Smooth | TimeVaryingEffect) for term in terms)
    return _adding(description, 0, FreeBaseline(family.stratum, has_levels))


def with_time_varying(description: Description, main: RightSide, data: Training, notes: list[str]) -> Description:
    """Return the description with a term for each `tv()`, beside the spline baseline if there is one."""
    family = description.family
    if not main.varying:
        return description
    assert isinstance(family, Transformation | CoxSurv)
    for variable in (own for own in main.varying if main.strata and set(names_in(own)) <= set(names_in(main.strata))):
        raise variable.error(f"Each level of '{variable.text}' has a baseline of its own already, so leave out tv().")
    family = family.learned_from(description.response, data.observed, description.frequencies)
    spline = family.spline or spline_at_events(replace(description, family=family), data)[0]
    for variable in main.varying:
        term = TimeVaryingEffect(variable, spline, family, description.response)  # type: ignore[arg-type]
        description = _adding(description, int(bool(family.spline)), term)
        scale = "cumulative hazard" if family.spline else "hazard"
        notes.append(
            f"The effect of '{variable.text}' changes with time, which {term.name} tests. Its fixed effect is that on "
            f"the {scale}, averaged over the times of the events. For any one time use hazard_ratio()."
        )
    return description


def with_shapes_by(description: Description, strata: Node | None) -> Description:
    """Return the description in which the baseline of a latent class has a shape for each stratum."""
    family = description.family
    if not (strata and isinstance(family, Latent) and family.has_free_shape):
        return description
    shape = family.auxiliaries[0]
    differences = Fixed(((), (Node("call", (strata,), "C"),)), prefix=f"{shape.name}:").without_intercept()
    common = Scalar(shape.name, shape.prior_sd or Scalar.prior_sd, shape.unit)
    return replace(
        description, predictors=(*description.predictors, LinearPredictor((common, differences), (), shape.name))
    )


def _adding(description: Description, index: int, term: Term) -> Description:
    predictors = list(description.predictors)
    if term.name in (other.name for other in predictors[index].terms):
        raise ModelValidationError(f"Two terms are both named '{term.name}'. Rename or remove one.")
    predictors[index] = replace(predictors[index], terms=(*predictors[index].terms, term))
    return replace(description, predictors=tuple(predictors))
